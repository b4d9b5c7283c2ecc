"""`DistTensorView`: blocks by torch's rule, and Elemental's cyclic layouts."""

import hashlib
import json

import numpy as np
import pytest
import torch

import streamblob as sb
from tests.support import TINY

MATRIX = np.add.outer(10 * np.arange(5), np.arange(7)).astype(np.float32)


@pytest.fixture
def path(tmp_path):
    sb.sync.save(tmp_path / "a.sblob", {"a": MATRIX}, chunk_size=16)
    return tmp_path / "a.sblob"


def filled(source, view, name="a", **options):
    view.local_data = np.full(view.local_shape, -1, np.float32, order="F")
    sb.sync.load_into(source, {name: view}, tuning=TINY, **options)
    return view.local_data


def test_blocks_are_torchs_chunks():
    for size in range(14):
        for ranks in range(1, 7):
            chunks = [each.tolist() for each in torch.arange(size).chunk(ranks)] + [[]] * ranks
            for rank in range(ranks):
                view = sb.DistTensorView([size], grid=[ranks], coordinate=[rank], split=[0])
                assert np.arange(size)[view.index].tolist() == chunks[rank]
                assert view.local_shape == (len(chunks[rank]),)


@pytest.mark.parametrize(
    ("distribution", "rank", "expected"),
    [
        (("MC", "MR"), 3, [[11, 14], [31, 34]]),
        (("MR", "MC"), 4, [[20, 22, 24, 26]]),
        (("MC", "STAR"), 5, MATRIX[[1, 3]]),
        (("STAR", "VC"), 0, MATRIX[:, [0, 6]]),
        (("STAR", "VC"), 3, MATRIX[:, [3]]),
        (("STAR", "VR"), 1, MATRIX[:, [3]]),
        (("STAR", "VR"), 4, MATRIX[:, [2]]),
        (("VC", "STAR"), 5, MATRIX[:0]),
        (("STAR", "STAR"), 2, MATRIX),
    ],
)
def test_cyclic_layouts_on_a_grid_of_two_by_three(path, distribution, rank, expected):
    view = sb.DistTensorView.elemental((5, 7), distribution=distribution, grid=(2, 3), rank=rank)
    assert np.array_equal(filled(path, view), expected)


def test_the_lbann_files_agree_with_the_cyclic_layout(fixtures, path):
    for rank in range(6):
        file = fixtures / "lbann" / f"mcmr_rank{rank}.bin"
        expected = json.loads(file.with_suffix(".bin.expected.json").read_text())
        assert hashlib.sha256(MATRIX).hexdigest() == expected["assembled"]["mcmr"]["sha256"]
        view = sb.DistTensorView.elemental(
            (5, 7), distribution=expected["distribution"].split(","), grid=expected["grid"], rank=rank
        )
        header = np.array(view.local_shape, "<i8").tobytes()
        assert header + filled(path, view).tobytes(order="F") == file.read_bytes()


def test_one_layout_is_saved_and_another_loaded(tmp_path):
    files = [tmp_path / f"{rank}.sblob" for rank in range(6)]
    for rank, file in enumerate(files):
        view = sb.DistTensorView.elemental((5, 7), distribution=("MC", "MR"), grid=(2, 3), rank=rank)
        view.local_data = MATRIX[view.index]
        sb.sync.save(file, {"a": view})
    assert np.array_equal(sb.sync.load(files)["a"], MATRIX)
    for rank in range(4):
        view = sb.DistTensorView((5, 7), grid=[4], coordinate=[rank], split=[None, 0], layout="cyclic")
        assert np.array_equal(filled(files, view), MATRIX[:, rank::4])
        view = sb.DistTensorView((5, 7), grid=[4], coordinate=[rank], split=[0])
        assert np.array_equal(filled(files, view), MATRIX[2 * rank : 2 * rank + 2])
    with pytest.raises(sb.FormatError, match="do not make up its shape"):
        sb.sync.load(files[1:])
    with pytest.raises(sb.FormatError):
        sb.sync.save(tmp_path / "part.safetensors", {"a": view})


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_a_share_of_a_part(path, step):
    part = MATRIX[::step, None, ::step]
    for rank in range(8):
        view = sb.DistTensorView(
            part.shape, grid=[8], coordinate=[rank], split=[None, None, 0], layout="cyclic"
        )
        select = [sb.Part("a", np.s_[::step, None, ::step])]
        assert np.array_equal(filled(path, view, select=select), part[..., rank::8])


def test_local_data_may_be_a_tensor_view_over_a_buffer(path):
    memory = bytearray(2 * 7 * 4)
    local = sb.TensorView(sb.TensorInfo("a", "float32", (2, 7)), memory)
    sb.sync.load_into(path, {"a": sb.DistTensorView((5, 7), local, grid=[2], coordinate=[1], split=[0])})
    assert memory == MATRIX[3:].tobytes()


@pytest.mark.parametrize(
    ("shape", "local", "words"),
    [
        ((5, 7), None, "set its local_data"),
        ((5, 7), np.zeros((2, 7), np.float32), r"this rank's share is \(3, 7\)"),
        ((6, 7), np.zeros((3, 7), np.float32), r"the checkpoint's is \(5, 7\)"),
    ],
)
def test_a_view_that_does_not_fit_is_refused(path, shape, local, words):
    with pytest.raises(sb.MismatchError, match=words):
        sb.sync.load_into(path, {"a": sb.DistTensorView(shape, local, grid=[2], coordinate=[0], split=[0])})


@pytest.mark.parametrize(
    "wrong",
    [
        {"coordinate": [2, 0]},
        {"coordinate": [0]},
        {"split": [0, 0]},
        {"split": [2]},
        {"split": [0, 1, None]},
        {"layout": "striped"},
        {"shape": (-1, 2)},
    ],
)
def test_an_impossible_layout_is_refused(wrong):
    with pytest.raises(ValueError):
        sb.DistTensorView(**{"shape": (5, 7), "grid": [2, 3], "coordinate": [0, 0], "split": [0, 1]} | wrong)


@pytest.mark.parametrize(
    "wrong", [{"rank": 6}, {"grid": (0, 3)}, {"distribution": ("MC", "VC")}, {"distribution": ("MD", "STAR")}]
)
def test_an_impossible_distribution_is_refused(wrong):
    with pytest.raises(ValueError):
        sb.DistTensorView.elemental(
            (5, 7), **{"distribution": ("MC", "MR"), "grid": (2, 3), "rank": 0} | wrong
        )
