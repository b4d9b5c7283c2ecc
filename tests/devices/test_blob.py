import copy
import pickle
import sys

import numpy as np
import pytest
import torch

import streamblob as sb

from .rig import address_of, assert_holds, layout_of

IMAGE = np.arange(120, dtype=np.float32).reshape(2, 4, 5, 3).transpose(0, 3, 1, 2)


@pytest.fixture
def blob_of(saved):
    def load(values, **options):
        (blob,) = sb.sync.stream(saved({"x": values}), **options)
        return blob

    return load


@pytest.mark.parametrize("values", [IMAGE, np.array(2.5), np.zeros((0, 3))], ids=["image", "scalar", "empty"])
def test_to_every_kind_of_memory_and_back(gpu_rig, blob_of, values):
    blob = blob_of(values, **gpu_rig.options)
    for device in ("pinned", gpu_rig.device, "cpu", "pinned", "cpu", gpu_rig.device):
        blob = blob.to(device)
        assert (blob.name, blob.device, blob.nbytes) == ("x", device, values.nbytes)
        assert isinstance(blob.array, torch.Tensor) == (gpu_rig.framework == "torch")
        assert not values.size or layout_of(blob.array)[1] == values.strides
        assert_holds(blob.array, values)
    assert gpu_rig.owns(blob.array)


def test_to_where_it_is_copies_nothing(rig, blob_of):
    blob = blob_of(IMAGE, **rig.options)
    assert blob.to(rig.device) is blob


def test_to_another_framework_is_a_copy(torch_rig, blob_of):
    blob = blob_of(IMAGE, **torch_rig.options)
    other = blob.to(torch_rig.device, framework="cupy" if torch_rig.on_gpu else "numpy")
    assert not isinstance(other.array, torch.Tensor)
    assert other.data_ptr != blob.data_ptr
    assert_holds(other.array, IMAGE)


def test_from_pinned_memory_is_one_direct_copy(machine, blob_of):
    blob = blob_of(IMAGE, device="pinned")
    moved = blob.to("cuda:1")
    ((_, arguments),) = [call for call in machine.calls if call[0].startswith("memcpy")]
    assert arguments[:3] == (moved.data_ptr, blob.data_ptr, IMAGE.nbytes)
    assert machine.copies == [(IMAGE.nbytes, True)]
    assert machine.copies_in_flight == 0


def test_dlpack_shares_the_memory(rig, blob_of):
    blob = blob_of(IMAGE, **rig.options)
    assert tuple(blob.__dlpack_device__()) == ((2, int(rig.device[5:])) if rig.on_gpu else (1, 0))
    if not rig.machine:
        with rig.current():
            shared = (sys.modules["cupy"] if rig.on_gpu else torch).from_dlpack(blob)
        assert address_of(shared) == blob.data_ptr
        del blob
        assert_holds(shared, IMAGE)


def test_no_accidental_copy(rig, blob_of):
    blob = blob_of(IMAGE, **rig.options)
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(blob)
