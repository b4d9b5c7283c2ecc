import numpy as np
import pytest
import safetensors.numpy
import torch

import streamblob as sb
from tests.support import TINY, assert_same

from .rig import Rig, assert_all_hold, assert_holds, layout_of
from .test_load_into import SHAPE, VIEWS, cases_of

SOURCES = VIEWS | {
    "broadcast": lambda a: np.broadcast_to(a[:, :1, :, 2:3], (4, 9, 5, 30)),
    "reversed broadcast": lambda a: np.broadcast_to(a[::-1, :1, 0], (4, 40, 8)),
    "windows": lambda a: np.lib.stride_tricks.sliding_window_view(a[0, 0], 3, axis=1),
}


@pytest.mark.parametrize("tuning", [None, TINY], ids=["default", "tiny"])
async def test_save(rig, tmp_path, tensors, tuning):
    tensors |= {"scalar": np.array(2.5), "empty": np.zeros((0, 2), np.int8)}
    values = {**rig.put_all(tensors), "on the host": np.arange(90)[::3]}
    await sb.save(path := tmp_path / "model.safetensors", values, chunk_size=128, tuning=tuning)
    assert_same(safetensors.numpy.load_file(path), {**tensors, "on the host": np.arange(0, 90, 3)})
    assert sb.sync.load(path).report.verified


@pytest.mark.parametrize("take", cases_of(SOURCES))
def test_any_view_is_saved_and_snapshotted(rig, tmp_path, take):
    whole = np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32)
    view = rig.view(rig.put(whole), take)
    sb.sync.save(tmp_path / "x.safetensors", {"x": view}, chunk_size=112, tuning=TINY)
    assert_holds(safetensors.numpy.load_file(tmp_path / "x.safetensors")["x"], take(whole))
    sb.sync.save(tmp_path / "x.sblob", {"x": view})
    assert_holds(sb.sync.load(tmp_path / "x.sblob")["x"], take(whole))
    assert_holds(sb.sync.snapshot({"x": view}, tuning=TINY)["x"], take(whole))


@pytest.mark.parametrize(
    "take", [lambda a: a[::-1], lambda a: a[::2], lambda a: np.broadcast_to(a[:1], 5000)]
)
def test_a_view_is_not_fetched_element_by_element(machine, saved, take):
    rig = Rig("cuda:0", "cupy", machine)
    view = rig.view(rig.put(whole := np.arange(5000)), take)
    machine.copies.clear()
    path = saved({"x": view}, chunk_size=None)
    assert len(machine.copies) == 1
    assert_holds(sb.sync.load(path)["x"], take(whole))


@pytest.mark.parametrize("name", ["model.sblob", "model.safetensors"])
async def test_create_is_done_with_each_value_when_write_returns(rig, tmp_path, path, tensors, name):
    reused = rig.put(np.zeros(500, np.float32))
    async with sb.create(tmp_path / f"new-{name}", chunk_size=128, tuning=TINY) as writer:
        for key, values in tensors.items():
            await sb.load_into({"x": values[:500]}, {"x": reused})
            await writer.write(key, reused)
    assert_all_hold(sb.sync.load(tmp_path / f"new-{name}"), {k: v[:500] for k, v in tensors.items()})


def test_a_snapshot_is_on_the_host_and_remembers_the_device(rig, saved, tensors):
    values = rig.put_all(tensors)
    copies = sb.sync.snapshot(values, tuning=TINY)
    sb.sync.load_into({name: np.zeros_like(array) for name, array in tensors.items()}, values)
    assert isinstance(copies["layer.0"], torch.Tensor if rig.framework == "torch" else np.ndarray)
    assert layout_of(copies["layer.0"])[2] is None
    assert_all_hold(copies, tensors)
    with sb.sync.open(saved(copies)) as checkpoint:
        assert checkpoint.tensors["layer.0"].device == rig.device


def test_one_save_from_several_gpus(standin, saved, tensors):
    rigs = [Rig(f"cuda:{gpu}", standin.framework, standin.machine) for gpu in range(3)]
    values = {name: rigs[n % 3].put(array) for n, (name, array) in enumerate(tensors.items())}
    weights = sb.sync.load(saved(values), device="saved", framework=standin.framework)
    assert [layout_of(array)[2] for array in weights.values()] == [0, 1, 2] * 2
    assert_all_hold(weights, tensors)


def test_a_save_stages_a_few_buffers_and_never_the_whole(standin, tmp_path):
    values = {"x": standin.put(np.arange(1 << 20))}
    sb.sync.save(tmp_path / "x.sblob", values, chunk_size=1 << 16, tuning=sb.Tuning(buffer_size=1 << 16))
    assert 0 < standin.machine.peak_pinned < 2 << 20
    assert_holds(sb.sync.load(tmp_path / "x.sblob")["x"], np.arange(1 << 20))
