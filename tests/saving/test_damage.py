"""Any flipped bit and any cut gives our error or the original tensors, whichever call meets it."""

import io
import json
import os
import zlib
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy

import streamblob as sb
from streamblob._formats import sblob
from tests.formats.fuzzing import with_sblob_index
from tests.support import assert_same, flip_bit, offset_of, random_tensors

TENSORS = {"a": np.arange(10, dtype=np.float32) + 0.5, "b": np.arange(7, dtype=np.uint8) + 200}
TENSORS["empty"] = np.zeros(0, np.int8)


class Sample(NamedTuple):
    path: object
    victim: object


@pytest.fixture(params=["sblob", "safetensors", "sealed", "table"])
def sample(request, tmp_path):
    path = tmp_path / ("a.sblob" if request.param == "sblob" else "a.safetensors")
    if request.param in ("sblob", "safetensors"):
        sb.sync.save(path, TENSORS, metadata={"k": "v"}, chunk_size=32)
    else:
        safetensors.numpy.save_file(TENSORS, path, metadata={"k": "v"})
        sb.sync.seal(path)
    return Sample(path, tmp_path / "a.safetensors.crc32" if request.param == "table" else path)


def opened(path):
    with sb.sync.open(path) as checkpoint:
        return checkpoint


def tensor_at(data):
    """The tensor that each of the file's bytes belongs to."""
    owners = {}
    for name, array in TENSORS.items():
        for start in range(0, array.nbytes, 32):
            piece = array.tobytes()[start : start + 32]
            at = data.find(piece)
            owners.update(dict.fromkeys(range(at, at + len(piece)) if at >= 0 else (), name))
    return owners


@pytest.mark.slow
def test_a_flipped_bit_at_every_byte(sample):
    data = sample.victim.read_bytes()
    owners = tensor_at(data)
    assert len(owners) == (47 if sample.victim == sample.path else 0)
    for at in range(len(data)):
        flip_bit(sample.victim, at, at % 8)
        try:
            loaded = sb.sync.load(sample.path)
        except sb.ChecksumError as error:
            assert error.file == str(sample.victim) and error.file in str(error), at
            assert error.byte_range[0] <= at < error.byte_range[1], (at, error)
            assert at not in owners or (error.tensors == (owners[at],) and repr(owners[at]) in str(error)), at
            if at % 4 == 0:
                # `open` reads no tensor's bytes, and finds all other damage.
                for call in (sb.sync.verify,) if error.tensors else (sb.sync.verify, opened):
                    with pytest.raises(sb.ChecksumError) as other:
                        call(sample.path)
                    assert str(other.value) == str(error), at
        else:
            assert sample.victim != sample.path and at == len(data) - 1, "only a table's newline is free"
            assert_same(loaded, TENSORS)
        flip_bit(sample.victim, at, at % 8)


@pytest.mark.slow
def test_every_cut_fails_at_open(sample):
    data = sample.victim.read_bytes()
    if sample.victim != sample.path:
        for size in reversed(range(len(data) - 1)):
            os.truncate(sample.victim, size)
            with pytest.raises(sb.ChecksumError, match="table is damaged"):
                opened(sample.path)
        return
    # A file cut before the place that has its size can only say how much its header needs.
    size_known = 40 if sample.path.suffix == ".sblob" else data.find(b'","k"') + 1
    for size in reversed(range(1, len(data))):
        os.truncate(sample.path, size)
        needed = len(data) if size >= size_known else r"\d+"
        with pytest.raises(sb.TruncatedError, match=rf"has {size} bytes and needs {needed}\."):
            opened(sample.path)


def test_bytes_added_to_a_file_are_refused(sample):
    with open(sample.victim, "ab") as file:
        file.write(b"\0")
    with pytest.raises((sb.ChecksumError, sb.FormatError)):
        opened(sample.path)


def test_the_forward_reader_misses_no_flip_and_no_cut(tmp_path):
    sb.sync.save(tmp_path / "a.sblob", TENSORS, chunk_size=32)
    data = (tmp_path / "a.sblob").read_bytes()

    def read(data):
        for segment in sblob.segments(io.BytesIO(data), "pipe", True):
            for offset, length, crc in segment.manifest.checks:
                if zlib.crc32(segment.data[offset - segment.start :][:length]) != crc:
                    raise sb.ChecksumError("the pipeline would refuse this")

    read(data)
    for at in range(len(data)):
        with pytest.raises((sb.ChecksumError, sb.TruncatedError)):
            read(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(
            sb.TruncatedError, match=f"has {at} bytes and needs {len(data) if at >= 40 else 40}"
        ):
            read(data[:at])


def test_whole_records_that_change_places_are_caught(tmp_path):
    path, array = tmp_path / "a.sblob", np.arange(16, dtype=np.float32) + 1
    sb.sync.save(path, {"a": array}, chunk_size=32)
    data, at = path.read_bytes(), offset_of(path, array) - 24
    path.write_bytes(data[:at] + data[at + 56 : at + 112] + data[at : at + 56] + data[at + 112 :])
    with pytest.raises(sb.ChecksumError, match="'a'"):
        sb.sync.load(path)


@pytest.mark.parametrize("name", ["a.sblob", "a.safetensors", "shards"])
def test_verify_lists_every_damaged_tensor_and_the_rest_can_be_saved(tmp_path, name):
    tensors, path = random_tensors(), tmp_path / name
    files = sb.sync.save(path, tensors, max_shard_size=5000 if name == "shards" else None).written
    damaged = ("layer.0", "layer.1", "layer.5")
    for tensor in damaged:
        file = tmp_path / files[-2 if name == "shards" and tensor == "layer.5" else 0]
        flip_bit(file, offset_of(file, tensors[tensor]) + 100)
    with pytest.raises(sb.ChecksumError) as raised:
        sb.sync.verify(path)
    assert raised.value.tensors == damaged == tuple(each.tensor for each in raised.value.damaged)
    assert all(repr(tensor) in str(raised.value) for tensor in damaged)
    for tensor in damaged:
        with pytest.raises(sb.ChecksumError, match=tensor):
            sb.sync.load(path, select=[tensor])
    sb.sync.convert(path, tmp_path / "rest.sblob", select=lambda tensor: tensor not in damaged)
    assert_same(sb.sync.load(tmp_path / "rest.sblob"), {n: tensors[n] for n in tensors if n not in damaged})


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("number", [-1, 1 << 32, 1 << 63, 1 << 80])
def test_an_index_with_an_impossible_length_or_checksum(position, number):
    def change(text):
        index = json.loads(text)
        index["tensors"][0]["records"][position] = number
        return json.dumps(index).encode()

    sb.sync.save(file := io.BytesIO(), {"w": np.ones(3)})
    with pytest.raises(sb.FormatError, match="malformed"):
        sb.sync.load(with_sblob_index(file.getvalue(), change))
