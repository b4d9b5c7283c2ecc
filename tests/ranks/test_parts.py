"""Any index gives what NumPy's indexing of the whole gives, however the tensor is stored."""

import itertools
import math

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import streamblob as sb
from tests.support import TINY, assert_same, flip_bit, offset_of


def as_sblob(folder, whole, random):
    order = random.permutation(whole.ndim)
    shuffled = whole.transpose(order).copy().transpose(np.argsort(order))
    sb.sync.save(folder / "t.sblob", {"t": shuffled}, chunk_size=int(random.choice([16, 48, 400])))
    return folder / "t.sblob"


def as_safetensors(folder, whole, random):
    save_file({"before": np.ones(3, np.uint8), "t": whole}, folder / "t.safetensors")
    return folder / "t.safetensors"


def as_torch_view(folder, whole, random):
    order, steps = random.permutation(whole.ndim), random.integers(1, 3, whole.ndim)
    source = torch.from_numpy(whole)
    base = source.new_zeros([1 + whole.shape[dim] * steps[dim] for dim in order])
    view = base.permute(np.argsort(order).tolist())[tuple(slice(1, None, int(step)) for step in steps)]
    torch.save({"t": view.copy_(source)}, folder / "t.pt")
    return folder / "t.pt"


def as_npy(folder, whole, random):
    np.save(folder / "t.npy", whole.astype(whole.dtype.newbyteorder(random.choice(["<", ">"])), order="F"))
    return folder / "t.npy"


def as_deflated_npz(folder, whole, random):
    np.savez_compressed(folder / "t.npz", t=whole)
    return folder / "t.npz"


def as_files_of_ranks(folder, whole, random):
    grid = random.integers(1, 3, whole.ndim).tolist()
    layout = {"grid": grid, "split": range(whole.ndim), "layout": str(random.choice(["block", "cyclic"]))}
    files = []
    for coordinate in itertools.product(*map(range, grid)):
        view = sb.DistTensorView(whole.shape, coordinate=coordinate, **layout)
        view.local_data = whole[(*view.index, ...)].copy(order=random.choice(["C", "F"]))
        files.append(folder / f"{len(files)}.sblob")
        sb.sync.save(files[-1], {"t": view}, chunk_size=32)
    return files


def random_tensor(random):
    shape = random.choice([0, 1, 2, 5, 8, 13], random.integers(4), p=[0.04, 0.16, 0.1, 0.2, 0.2, 0.3])
    dtype = random.choice(["float16", "float32", "float64", "int8", "int64", "complex64"])
    return random.permutation(math.prod(shape)).reshape(shape).astype(dtype)


def random_index(random, shape):
    def item(size):
        if size and random.random() < 0.2:
            return random.integers(-size, size)
        start, stop = (None if random.random() < 0.6 else random.integers(-size - 2, size + 3) for _ in "ab")
        return slice(start, stop, random.choice([None, 1, 2, 3, 7, -1, -2, -5]))

    items = [item(size) for size in shape]
    first, last = sorted(random.integers(len(shape) + 1, size=2))
    items = [items, items[:first], [*items[:first], ..., *items[last:]]][random.integers(3)]
    if random.random() < 0.3:
        items.insert(random.integers(len(items) + 1), None)
    return items[0] if len(items) == 1 else tuple(items)


def random_target(random, shape, dtype):
    """A view with gaps, in any order and direction, and the array that it lies in."""
    order, steps = random.permutation(len(shape)), random.choice([1, 1, 2, -1], len(shape))
    base = np.full([shape[dim] * abs(steps[dim]) for dim in order], -7, dtype)
    return base, base.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


@pytest.mark.parametrize(
    "store", [as_sblob, as_safetensors, as_torch_view, as_npy, as_deflated_npz, as_files_of_ranks]
)
@pytest.mark.slow
def test_any_index_gives_what_numpy_gives(tmp_path, store):
    for seed in range(40):
        random = np.random.default_rng(seed)
        whole = random_tensor(random)
        source = store(tmp_path, whole, random)
        indexes = {f"seed {seed}: {(index := random_index(random, whole.shape))}": index for _ in range(8)}
        cast = random.choice([None, "float16", "float32", "float64"])
        dtype = cast if cast and whole.dtype.kind == "f" else whole.dtype
        expected = {key: np.asarray(whole[index]).astype(dtype) for key, index in indexes.items()}
        options = {
            "select": {key: sb.Part("t", index) for key, index in indexes.items()},
            "tuning": TINY if seed % 4 else None,
        }
        with sb.sync.open(source) as checkpoint:
            assert_same(checkpoint.load(dtype=cast, **options), expected)
            with checkpoint.stream(dtype=cast, **options) as blobs:
                assert_same({blob.name: blob.array for blob in blobs}, expected)
            targets = {key: random_target(random, each.shape, dtype) for key, each in expected.items()}
            checkpoint.load_into({key: view for key, (_, view) in targets.items()}, **options)
        assert_same({key: view for key, (_, view) in targets.items()}, expected)
        for base, view in targets.values():
            view[...] = -7
            assert (base == -7).all()


MATRIX = np.arange(256 * 1024, dtype=np.float32).reshape(256, 1024)
ROW = MATRIX[0].nbytes


@pytest.fixture
def matrix(tmp_path):
    sb.sync.save(tmp_path / "m.sblob", {"m": MATRIX}, chunk_size=2 * ROW)
    return tmp_path / "m.sblob"


def test_only_the_checks_that_cover_a_slice_are_read(matrix):
    flip_bit(matrix, offset_of(matrix, MATRIX[31]))
    flip_bit(matrix, offset_of(matrix, MATRIX[64]))
    weights = sb.sync.load(matrix, select=[sb.Part("m", np.s_[33:63])])
    assert np.array_equal(weights["m"], MATRIX[33:63])
    assert weights.report.verified
    assert weights.report.bytes_delivered == 30 * ROW
    assert 32 * ROW <= weights.report.bytes_read < 33 * ROW
    assert sb.sync.load(matrix, select=[sb.Part("m", np.s_[31:31])]).report.bytes_read == 0
    # Rows 30 and 65 are whole, but each shares a checksum with a damaged one.
    for row in (30, 65):
        with pytest.raises(sb.ChecksumError):
            sb.sync.load(matrix, select=[sb.Part("m", row)])


def test_parts_of_a_fused_tensor_are_read_once_and_own_their_memory(matrix):
    columns = {"q": np.s_[:, :512], "k": np.s_[:, 512:768], "v": np.s_[:, 768:]}
    weights = sb.sync.load(matrix, select={key: sb.Part("m", index) for key, index in columns.items()})
    assert_same(weights, {key: MATRIX[index] for key, index in columns.items()})
    assert weights.report.bytes_read < 1.01 * MATRIX.nbytes
    assert all(each.flags.c_contiguous for each in weights.values())


def test_rows_that_lie_far_apart_are_read_apart(tmp_path):
    wide = np.arange(3 << 19, dtype=np.float32).reshape(3, -1)
    sb.sync.save(tmp_path / "w.sblob", {"w": wide}, chunk_size=4096)
    weights = sb.sync.load(tmp_path / "w.sblob", select=[sb.Part("w", np.s_[::-1, 5000:5010])])
    assert np.array_equal(weights["w"], wide[::-1, 5000:5010])
    assert weights.report.bytes_read < 4 * 4096


@pytest.mark.parametrize("index", [256, -257, np.s_[0, 0, 0], np.s_[..., 0, ...]])
def test_an_index_that_does_not_fit_names_the_tensor(matrix, index):
    with pytest.raises(sb.MismatchError, match=r"'m' of shape \(256, 1024\)"):
        sb.sync.load(matrix, select=[sb.Part("m", index)])


@pytest.mark.parametrize("index", [[0, 1], np.arange(2), True, 1.0, "a", np.s_[:1.5], np.s_[0, "a":]])
def test_only_basic_indexes_are_taken(index):
    with pytest.raises(TypeError, match="a Part takes"):
        sb.Part("m", index)


def test_a_step_of_zero_is_refused():
    with pytest.raises(ValueError, match="step"):
        sb.Part("m", np.s_[::0])
