"""What an open checkpoint tells of where its tensors lie."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamblob as sb
from tests.support import offset_of, random_tensors

MATRIX = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)


def test_without_checksums_a_part_has_its_own_span(tmp_path):
    save_file({"w": MATRIX, "none": MATRIX[:0]}, path := tmp_path / "m.safetensors")
    start = offset_of(path, MATRIX)
    with sb.sync.open(path) as checkpoint:
        assert checkpoint.byte_ranges("w") == [(0, start, start + MATRIX.nbytes)]
        assert checkpoint.byte_ranges(sb.Part("w", np.s_[5:2:-1, 1])) == [(0, start + 3076, start + 5128)]
        assert checkpoint.byte_ranges("none") == checkpoint.byte_ranges(sb.Part("w", np.s_[:0])) == []
        with pytest.raises(sb.MismatchError, match="no tensor 'v'"):
            checkpoint.byte_ranges("v")


@pytest.mark.parametrize("name", ["m.sblob", "m.safetensors"])
@pytest.mark.parametrize("rows", [np.s_[:], np.s_[3:5], np.s_[4:8], np.s_[63]])
def test_ranges_are_what_a_load_reads(tmp_path, name, rows):
    sb.sync.save(tmp_path / name, {"w": MATRIX}, chunk_size=4096)
    with sb.sync.open(tmp_path / name) as checkpoint:
        ((_, start, end),) = checkpoint.byte_ranges(part := sb.Part("w", rows))
        assert end - start == pytest.approx(checkpoint.load(select=[part]).report.bytes_read, rel=0.02)
    assert start <= offset_of(tmp_path / name, MATRIX[rows]) < end


def test_ties(tmp_path):
    sb.sync.save(tmp_path / "m.sblob", {"a": MATRIX, "copy": MATRIX.copy(), "b": MATRIX})
    with sb.sync.open(tmp_path / "m.sblob") as checkpoint:
        assert checkpoint.ties == {"b": "a"}


@pytest.mark.parametrize("save", [sb.sync.save, lambda path, tensors: save_file(tensors, path)])
def test_identity_is_equal_for_copies_only(tmp_path, save):
    def identity(source):
        with sb.sync.open(source) as checkpoint:
            return checkpoint.identity()

    for seed in (0, 1):
        save(tmp_path / f"{seed}.safetensors", random_tensors(seed=seed))
    first = tmp_path / "0.safetensors"
    assert identity(first) == identity(first.read_bytes()) != identity(tmp_path / "1.safetensors")
