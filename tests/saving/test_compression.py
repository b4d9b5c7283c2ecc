"""`compress=True`: bit for bit, in fewer bytes, through every call."""

import hashlib
import io
import json
import os
import struct
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import streamblob as sb
from streamblob.cli import app
from tests.support import TINY, assert_same

from .packing_support import file_of, malformed, weights_of_every_kind
from .spec_reader import read_sblob

GOLDEN = Path(__file__).parent / "golden" / "packed.sblob"
# Of the arrays that were saved in it, one after the other.
GOLDEN_SHA256 = "1fc069e650352b0d1d50729b37d69151a525841c8f72b31ee5d1af61bc9d7ee5"
MIB = 1 << 20


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    tensors = weights_of_every_kind()
    sb.sync.save(path := tmp_path_factory.mktemp("packed") / "m.sblob", tensors, compress=True)
    return path, tensors


def compressed(tensors, **options):
    sb.sync.save(stream := io.BytesIO(), tensors, compress=True, **options)
    return stream.getvalue()


def test_the_golden_file_loads_and_the_specification_is_enough_to_read_it():
    loaded, read = sb.sync.load(GOLDEN, verify="require"), read_sblob(GOLDEN.read_bytes())
    assert hashlib.sha256(b"".join(each.tobytes() for each in loaded.values())).hexdigest() == GOLDEN_SHA256
    assert (
        hashlib.sha256(b"".join(each["data"] for each in read["tensors"].values())).hexdigest()
        == GOLDEN_SHA256
    )
    assert loaded.metadata == read["metadata"] == {"note": "golden"}


@pytest.mark.parametrize("chunk_size", [None, 1008])
def test_what_is_written_follows_the_specification(chunk_size):
    tensors = weights_of_every_kind(rows=9)
    read = read_sblob(compressed(tensors, chunk_size=chunk_size))["tensors"]
    assert {name: each["data"] for name, each in read.items()} == {n: t.tobytes() for n, t in tensors.items()}


def test_a_file_is_known_by_its_contents():
    ids = [read_sblob(compressed({"x": np.full(99, value)}))["id"] for value in (1, 1, 2)]
    assert ids[0] == ids[1] != ids[2] and len(bytes.fromhex(ids[0])) == 16


def test_an_uncompressed_save_stays_version_1(tmp_path):
    sb.sync.save(tmp_path / "m.sblob", {"x": np.zeros(999)})
    assert (tmp_path / "m.sblob").read_bytes()[8] == 1


@pytest.mark.parametrize(
    ("dtype", "share"),
    [(ml_dtypes.bfloat16, 0.675), (np.float32, 0.84), (np.float16, 0.88), (ml_dtypes.float8_e4m3fn, 0.9)],
)
def test_normal_weights_shrink_to_near_their_entropy(dtype, share):
    values = (np.random.default_rng(0).standard_normal(MIB) * 16).astype(dtype)
    assert len(compressed({"x": values})) < share * values.nbytes


def test_noise_is_stored_raw_and_aligned_and_zeros_take_next_to_nothing():
    noise = np.frombuffer(np.random.default_rng(0).bytes(8 * MIB), ml_dtypes.bfloat16)
    file = compressed({"x": noise})
    assert len(file) < 1.002 * noise.nbytes
    assert [file.index(noise.tobytes()[at : at + 4 * MIB]) % 4096 for at in (0, 4 * MIB)] == [0, 0]
    zeros = np.zeros(4 * MIB, np.float32)
    file = compressed({"x": zeros})
    assert len(file) < 0.002 * zeros.nbytes
    assert_same(sb.sync.load(file), {"x": zeros})


def test_a_chunk_may_be_part_packed_and_part_raw():
    generator = np.random.default_rng(0)
    noise, weights = (
        np.frombuffer(generator.bytes(MIB), np.float32),
        generator.standard_normal(MIB // 4, np.float32),
    )
    tensors = {"x": np.concatenate([noise, noise, weights, noise, np.zeros_like(noise), noise[:9]])}
    assert_same(sb.sync.load(compressed(tensors)), tensors)


def test_a_sample_that_misleads_costs_no_bit():
    """The tiers are chosen from a few places, and the rest may be anything."""
    generator = np.random.default_rng(0)
    for share in (0.001, 0.3, 0.7):
        values = np.where(generator.random(300_000) < share, generator.integers(0, 256, 300_000), 5).astype(
            np.uint8
        )
        assert_same(sb.sync.load(compressed({"x": values})), {"x": values})


def test_every_call_reads_it(packed):
    path, tensors = packed
    report = sb.sync.load(path).report
    assert report.verified and sb.sync.verify(path).verified
    assert report.bytes_read < path.stat().st_size < 0.6 * report.bytes_delivered
    assert_same({blob.name: blob.array for blob in sb.sync.stream(path, tuning=TINY)}, tensors)
    targets = {name: np.zeros_like(each, order="F") for name, each in tensors.items()}
    sb.sync.load_into(path, targets)
    assert_same(targets, tensors)
    assert_same(sb.sync.load(path, verify="off"), tensors)


def test_a_slice_reads_only_its_records():
    values = np.random.default_rng(0).standard_normal((8, MIB // 4), np.float32)
    loaded = sb.sync.load(compressed({"x": values}), select=[sb.Part("x", 5)])
    assert_same(loaded, {"x": values[5]})
    assert loaded.report.bytes_read < MIB


def test_through_a_pipe_one_after_another(packed):
    reading, writing = os.pipe()

    def send():
        with open(writing, "wb") as pipe:
            for _ in range(2):
                sb.sync.save(pipe, packed[1], compress=True)

    threading.Thread(target=send).start()
    with open(reading, "rb") as pipe:
        assert_same(sb.sync.load(pipe, select=list(packed[1])), packed[1])
        assert_same(sb.sync.load(pipe), packed[1])


@pytest.mark.parametrize("target", ["m.sblob", "folder/"])
def test_every_call_writes_it(packed, tmp_path, target):
    path, tensors = packed

    def by_create(target):
        with sb.sync.create(target, compress=True) as writer:
            for name, values in tensors.items():
                writer.write(name, values)

    for number, write in enumerate(
        (
            by_create,
            lambda target: sb.sync.convert(path, target, compress=True),
            lambda target: sb.sync.start_save(target, tensors, compress=True).result(),
        )
    ):
        write(f"{tmp_path}/{number}/{target}")
        assert_same(sb.sync.load(f"{tmp_path}/{number}/{target}", verify="require"), tensors)
        assert (
            sum(file.stat().st_size for file in tmp_path.glob(f"{number}/**/*.sblob"))
            < 1.01 * path.stat().st_size
        )


def test_a_series_compresses(packed, tmp_path):
    tensors = {"w": packed[1]["bfloat16"]}
    with sb.sync.series(tmp_path, compress=True) as run:
        run.save(1, tensors)
        run.wait()
        assert_same(run.load(), tensors)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.sblob")) < 0.7 * tensors["w"].nbytes


def test_another_format_is_refused(tmp_path):
    with pytest.raises(sb.FormatError, match="safetensors cannot be compressed"):
        sb.sync.save(tmp_path / "m.safetensors", {"x": np.ones(3)}, compress=True)
    assert not list(tmp_path.iterdir())


def test_no_flipped_bit_passes_and_each_is_called_damage():
    tensors = {
        "x": np.random.default_rng(0).standard_normal(200).astype(ml_dtypes.bfloat16),
        "z": np.zeros(20),
    }
    file = compressed(tensors)
    for at in range(40, len(file) - 32, 13):
        with pytest.raises(sb.ChecksumError):
            sb.sync.load(file[:at] + bytes([file[at] ^ 1 << at % 8]) + file[at + 1 :])


def _set(at, *data):
    return lambda payload: payload.__setitem__(slice(at, at + len(data)), data)


@pytest.mark.parametrize(
    "alter",
    [
        *(_set(0, width) for width in (0, 2, 3, 8)),
        *(_set(1, tiers) for tiers in (0, 5, 255)),
        *(_set(2, bits) for bits in (0, 7, 255)),
        _set(8, *struct.pack("<I", 3001)),
        _set(8, 255, 255, 255, 255),
        _set(9600, *[255] * 16),
        lambda payload: payload.pop(),
        lambda payload: payload.append(0),
        lambda payload: payload.__delitem__(slice(9, None)),
    ],
)
def test_a_malformed_record_under_a_valid_checksum(alter):
    with pytest.raises(sb.FormatError, match="cannot be decoded: the packed record is malformed"):
        sb.sync.load(malformed(alter))


@pytest.mark.parametrize(
    ("encoding", "size", "payload"), [(3, 64, b"a"), (2, 64, b""), (2, MIB + 1, bytes(2000)), (0, 64, b"a")]
)
def test_an_impossible_packing(encoding, size, payload):
    with pytest.raises(sb.FormatError, match="packing that it lists is malformed"):
        sb.sync.load(file_of({"names": ["x"], "dtype": "uint8", "shape": [size]}, encoding, size, payload))


def test_a_small_file_that_claims_much_is_refused_by_a_limit_that_can_be_raised(monkeypatch):
    file = file_of({"names": ["x"], "dtype": "uint8", "shape": [MIB]}, 2, MIB, b"abc")
    with pytest.raises(sb.FormatError, match=r"limit of 1032 times.*STREAMBLOB_MAX_EXPANSION"):
        sb.sync.load(file)
    monkeypatch.setenv("STREAMBLOB_MAX_EXPANSION", "10000")
    assert sb.sync.load(file)["x"].tobytes() == (b"abc" * MIB)[:MIB]


def test_the_commands_compress_a_folder_and_show_the_ratio(tmp_path):
    values = np.random.default_rng(0).standard_normal(200_000).astype(ml_dtypes.bfloat16)
    sb.sync.save(tmp_path / "m" / "model.sblob", {"a": values, "tied": values, "b": values[::-1]})
    (tmp_path / "m" / "config.json").write_text("{}")

    def output(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.output

    assert "Only streamblob reads" in output("convert", tmp_path / "m", f"{tmp_path}/small/", "--compress")
    ratio = json.loads(output("inspect", tmp_path / "small", "--json"))["compression_ratio"]
    stored = sum(file.stat().st_size for file in (tmp_path / "small").glob("*.sblob"))
    assert ratio == pytest.approx(stored / (2 * values.nbytes), abs=0.005)
    assert f"Compressed to {ratio:.1%}" in output("inspect", tmp_path / "small")
    assert "Compressed" not in output("inspect", tmp_path / "m")
