"""Any mix of dtypes, shapes, layouts, nesting and chunk sizes comes back equal."""

import math

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import streamblob as sb
from tests.saving.spec_reader import read_sblob
from tests.saving.support import assert_equal_trees
from tests.support import TINY, assert_same, raw_bytes

BUILTIN = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
EXOTIC = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu]
SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def arrays(draw, dtypes):
    """Random bits, NaNs among them, seen through any order, steps, broadcast, byte order and alignment."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(st.lists(st.sampled_from([3, 1, 2, 5, 11, 0]), max_size=4))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    sizes = [size * abs(step) for size, step in zip(shape, steps, strict=True)]
    skew = draw(st.integers(0, 1))
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    data = generator.integers(2 if dtype.kind == "b" else 256, size=skew + math.prod(sizes) * dtype.itemsize)
    if dtype.isbuiltin == 1 and draw(st.booleans()):
        dtype = dtype.newbyteorder(">")
    array = data.astype(np.uint8)[skew:].view(dtype).reshape(sizes)
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    array = array.transpose(draw(st.permutations(range(len(shape)))))
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.integers(0, 5)) == 5 else array


def little_endian(tree):
    if isinstance(tree, np.ndarray):
        return tree.byteswap().view(tree.dtype.newbyteorder()) if tree.dtype.byteorder == ">" else tree
    if isinstance(tree, dict):
        return {key: little_endian(value) for key, value in tree.items()}
    return type(tree)(map(little_endian, tree)) if isinstance(tree, list | tuple) else tree


text = st.text('ab.#"\\é\n', max_size=3)
keys = text | st.integers() | st.tuples(st.integers(0, 2), text)
plain = st.none() | st.booleans() | st.integers() | st.floats() | text | st.binary(max_size=4)
trees = st.recursive(
    arrays([*BUILTIN, *EXOTIC, "c16"]) | plain,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=6,
)
chunk_sizes = st.none() | st.integers(1, 600)
tunings = st.sampled_from([None, TINY])


@SEEDED
@given(
    trees, arrays(BUILTIN), chunk_sizes, tunings, st.sampled_from(["file", "folder", "create", "snapshot"])
)
def test_sblob(tmp_path_factory, tree, tied, chunk_size, tuning, way):
    path = tmp_path_factory.mktemp("case") / ("shards" if way == "folder" else "a.sblob")
    values = {"first": tied, "tree": tree, "last": tied}
    options = {"chunk_size": chunk_size, "tuning": tuning, "format": "sblob"}
    if way == "create":
        with sb.sync.create(path, **options) as writer:
            for name, value in values.items():
                writer.write(name, value)
    else:
        taken = sb.sync.snapshot(values, tuning=tuning) if way == "snapshot" else values
        sb.sync.save(path, taken, max_shard_size=100 if way == "folder" else None, **options)
    loaded = sb.sync.load(path, verify="require", tuning=tuning)
    assert_equal_trees(loaded.tree(), little_endian(values))
    if way != "folder":
        by_the_page = read_sblob(path.read_bytes())["tensors"]
        assert {name: each["data"] for name, each in by_the_page.items()} == {
            name: raw_bytes(array) for name, array in loaded.items()
        }


@SEEDED
@given(st.dictionaries(text, arrays(BUILTIN + EXOTIC), max_size=4), chunk_sizes, tunings, st.booleans())
def test_safetensors(tmp_path_factory, values, chunk_size, tuning, sharded):
    path = tmp_path_factory.mktemp("case") / ("shards" if sharded else "a.safetensors")
    report = sb.sync.save(
        path, values, chunk_size=chunk_size, tuning=tuning, max_shard_size=100 if sharded else None
    )
    expected = little_endian(values)
    assert_equal_trees(dict(sb.sync.load(path, verify="require", tuning=tuning)), expected)
    theirs = {}
    for name in report.written[: -1 if sharded else None]:
        theirs.update(safetensors.torch.load_file(name))
    assert_same(theirs, expected)


@pytest.mark.parametrize("name", ["a.sblob", "a.safetensors"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_dtype(tmp_path, name):
    dtypes = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu uint16 uint64"
    dtypes += " float4_e2m1fn_x2 complex64" + (" complex32 complex128" if "sblob" in name else "")
    bits = torch.arange(96, dtype=torch.uint8).reshape(3, 32)
    values = {dtype: bits.view(getattr(torch, dtype)) for dtype in dtypes.split()}
    sb.sync.save(tmp_path / name, values)
    assert_same(sb.sync.load(tmp_path / name, framework="torch"), values)
    if name == "a.safetensors":
        assert_same(safetensors.torch.load_file(tmp_path / name), values)
