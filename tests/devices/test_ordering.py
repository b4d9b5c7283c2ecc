"""The caller's GPU, stream and mode, which the workers must honour though their threads have others."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import streamblob as sb

from .rig import Rig, address_of, assert_all_hold, assert_holds, cuda, layout_of

VALUES = np.arange(4096, dtype=np.int32)
ONES = np.full(4096, 0x01010101, np.int32)
ONE_AT_A_TIME = sb.Tuning(workers=1, run_size=1, read_ahead=1)


@pytest.fixture(
    params=[
        "default stream",
        "side stream",
        pytest.param("per-thread stream", marks=pytest.mark.not_for_torch),
    ]
)
def on_stream(request, gpu_rig):
    stream = {
        "default stream": nullcontext,
        "side stream": gpu_rig.side_stream,
        "per-thread stream": lambda: cuda().Stream.ptds,
    }
    with gpu_rig.current(), stream[request.param]():
        yield gpu_rig


def test_a_load_waits_for_kernels_that_still_use_a_recycled_block(on_stream, saved):
    rig, path = on_stream, saved({"x": VALUES})
    dropped = rig.put(VALUES)
    address = address_of(dropped)
    rig.fill_later(dropped, 0xFF)
    del dropped
    loaded = rig.load(path)["x"]
    rig.synchronize()
    assert not rig.machine or address_of(loaded) == address
    assert_holds(loaded, VALUES)


def test_a_stream_waits_after_every_allocation(on_stream, saved):
    rig, tensors = on_stream, {str(n): VALUES + n for n in range(6)}
    addresses = []
    for blob in sb.sync.stream(saved(tensors, chunk_size=None), **rig.options, tuning=ONE_AT_A_TIME):
        assert_holds(blob.array, tensors[blob.name])
        addresses.append(blob.data_ptr)
        rig.fill_later(blob.array, 0xFF)
        del blob
    assert not rig.machine or len(set(addresses)) < len(addresses)


def test_load_into_follows_queued_work_on_its_targets(on_stream, saved):
    path, target = saved({"x": VALUES}), on_stream.put(ONES)
    on_stream.fill_later(target, 0xFF)
    sb.sync.load_into(path, {"x": target})
    on_stream.synchronize()
    assert_holds(target, VALUES)


def _by_save(path, array):
    sb.sync.save(path, {"x": array})


def _by_create(path, array):
    with sb.sync.create(path) as writer:
        writer.write("x", array)


def _by_snapshot(path, array):
    sb.sync.save(path, sb.sync.snapshot({"x": array}))


@pytest.mark.parametrize("save", [_by_save, _by_create, _by_snapshot])
def test_saving_waits_for_the_producing_stream(on_stream, tmp_path, save):
    array = on_stream.put(VALUES)
    on_stream.fill_later(array, 1)
    save(tmp_path / "x.sblob", array)
    assert_holds(sb.sync.load(tmp_path / "x.sblob")["x"], ONES)


def test_to_waits_for_the_producing_stream(on_stream, saved):
    (blob,) = sb.sync.stream(saved({"x": VALUES}), **on_stream.options)
    on_stream.fill_later(blob.array, 1)
    assert_holds(blob.to("pinned").array, ONES)


def test_to_another_gpu_waits_on_both(standin, saved):
    (blob,) = sb.sync.stream(saved({"x": VALUES}), **standin.options)
    other = Rig("cuda:2", standin.framework, standin.machine)
    standin.fill_later(blob.array, 1)
    other.fill_later(other.put(VALUES), 0xFF)
    moved = blob.to("cuda:2")
    other.synchronize()
    assert other.owns(moved.array)
    assert_holds(moved.array, ONES)


def test_tensors_are_allocated_on_the_stream_of_the_caller(standin, path):
    with standin.side_stream() as stream:
        standin.load(path)
    assert {(gpu, on) for gpu, _, on in standin.machine.allocations} == {(1, stream)}


async def test_cuda_means_the_current_gpu_of_the_caller(gpu_rig, path, tensors):
    with gpu_rig.current():
        weights = await sb.load(path, device="cuda", framework=gpu_rig.framework)
        assert f"cuda:{cuda().runtime.getDevice()}" == gpu_rig.device
    assert all(map(gpu_rig.owns, weights.values()))
    assert_all_hold(weights, tensors)


def test_where_torch_and_cupy_differ_the_framework_decides(machine, path, monkeypatch):
    machine.thread.gpu = 2
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for framework, gpu in (("torch", 0), ("cupy", 2)):
        assert layout_of(sb.sync.load(path, device="cuda", framework=framework)["layer.0"])[2] == gpu


def test_device_objects_name_a_gpu(machine, path):
    for device in (torch.device("cuda", 2), cuda().Device(2)):
        assert layout_of(sb.sync.load(path, device=device)["layer.0"])[2] == 2


def test_no_other_gpu_is_touched(standin, path, saved):
    weights = standin.load(path)
    sb.sync.load_into(path, weights)
    saved(weights, "again.sblob")
    for blob in sb.sync.stream(path, framework="torch" if standin.framework == "torch" else None):
        blob.to(standin.device).to("cpu")
    assert standin.machine.contexts == {1}
    assert standin.machine.thread.gpu == 0


def test_work_on_the_host_leaves_cuda_alone(machine, path, saved):
    weights = sb.sync.load(path, framework="torch")
    sb.sync.load_into(path, weights)
    saved(sb.sync.snapshot(weights), "again.sblob")
    assert not machine.calls


@pytest.mark.parametrize("inference", [False, True])
def test_inference_mode_is_that_of_the_caller(torch_rig, path, tensors, inference):
    with torch.inference_mode(inference):
        weights = torch_rig.load(path)
        sb.sync.load_into(path, weights)
    assert {tensor.is_inference() for tensor in weights.values()} == {inference}
    assert_all_hold(weights, tensors)
