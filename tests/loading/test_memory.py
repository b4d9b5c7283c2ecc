"""Large host tensors share huge pages, and each is still the caller's alone."""

import gc
import os
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamblob as sb
from tests.support import assert_same, raw_bytes

MIB = 1 << 20


@pytest.fixture
def model(tmp_path):
    """Sizes that end inside a page, with small tensors between the large."""
    generator = np.random.default_rng(0)
    sizes = [3 * MIB + 1, 100, 70_001, 5 * MIB + 4095, 0, 65_536, MIB] * 4
    tensors = {f"t{n:02}": np.frombuffer(generator.bytes(size), np.uint8) for n, size in enumerate(sizes)}
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors", tensors


def resident_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("first", [0, 1])
def test_writing_to_and_dropping_a_tensor_spares_its_neighbours(model, framework, first):
    path, tensors = model
    weights = sb.sync.load(path, framework=framework)
    for name in list(tensors)[first::2]:
        weights.pop(name)[:] = 0
        del tensors[name]
    gc.collect()
    assert_same(weights, tensors)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
@pytest.mark.parametrize("hold", [lambda t: t[5:][:], np.from_dlpack, lambda t: np.asarray(t).data])
def test_a_view_keeps_its_tensor(model, framework, hold):
    path, tensors = model
    held = hold(sb.sync.load(path, framework=framework)["t03"])
    gc.collect()
    assert raw_bytes(np.asarray(held))[-5 * MIB :] == tensors["t03"].tobytes()[-5 * MIB :]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_one_tensor_does_not_keep_the_others_memory(model, framework):
    path, tensors = model
    weights = sb.sync.load(path, framework=framework)
    kept = weights["t02"]
    gc.collect()
    before = resident_bytes()
    weights.clear()
    assert before - resident_bytes() > 0.9 * path.stat().st_size
    assert raw_bytes(kept) == tensors["t02"].tobytes()


def test_a_torch_storage_is_no_larger_than_its_tensor(model):
    path, tensors = model
    weights = sb.sync.load(path, framework="torch")
    assert [weights[name].untyped_storage().nbytes() for name in tensors] == list(map(len, tensors.values()))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_that_drops_tensors_leaves_the_parents(model):
    path, tensors = model
    weights = sb.sync.load(path)
    if not (child := os.fork()):
        same = weights["t00"].tobytes() == tensors["t00"].tobytes()
        weights.clear()
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(weights, tensors)
