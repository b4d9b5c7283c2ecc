import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch

import streamblob as sb


def test_info_agrees_with_torch_on_a_channels_last_tensor():
    tensor = torch.empty(4, 3, 5, 2, dtype=torch.bfloat16, memory_format=torch.channels_last)
    info = sb.TensorInfo("w", tensor.dtype, tensor.shape, dim_order=tensor.dim_order())
    assert (info.dtype, info.shape, info.strides) == ("bfloat16", (4, 3, 5, 2), tensor.stride())
    assert (info.ndim, info.numel, info.element_size, info.nbytes) == (4, 120, 2, tensor.nbytes)
    assert dataclasses.replace(info, dtype="float32").nbytes == tensor.float().nbytes


def test_info_is_a_frozen_value():
    info = sb.TensorInfo("w", np.float32, [2, 3], device="cuda:1")
    assert {info} == {pickle.loads(pickle.dumps(info))} == {eval(repr(info), {"TensorInfo": sb.TensorInfo})}
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "other"


@pytest.mark.parametrize(
    ("dtype", "shape", "dim_order"), [("float", (1,), None), ("int8", (-1,), None), ("int8", (2, 2), (0, 0))]
)
def test_info_refuses_nonsense(dtype, shape, dim_order):
    with pytest.raises(ValueError):
        sb.TensorInfo("w", dtype, shape, dim_order=dim_order)


def test_a_view_lays_the_files_values_out_in_its_own_dim_order(tmp_path):
    values = np.arange(6, dtype="i2").reshape(2, 3)
    sb.sync.save(tmp_path / "m.sblob", {"w": values})
    first, second = bytearray(12), np.zeros(6, "i2")
    view = sb.TensorView(sb.TensorInfo("w", "int16", (2, 3), dim_order=(1, 0)), first)
    sb.sync.load_into(tmp_path / "m.sblob", {"w": view})
    view.set_data(second.ctypes.data)
    sb.sync.load_into(tmp_path / "m.sblob", {"w": view})
    assert bytes(first) == second.tobytes() == values.tobytes(order="F")


@pytest.mark.parametrize(
    ("dynamism", "allowed"), [("static", []), ("bounded", [(1, 5)]), ("unbounded", [(1, 5), (3, 3)])]
)
def test_dynamism_decides_which_shapes_a_view_takes(dynamism, allowed):
    for shape in [(1, 5), (3, 3), (4, 4), (6,)]:
        view = sb.TensorView(sb.TensorInfo("w", "uint8", (2, 3)), bytearray(10), dynamism=dynamism)
        if shape in allowed:
            view.resize(shape)
            assert view.shape == shape
        else:
            with pytest.raises(sb.MismatchError, match="cannot become"):
                view.resize(shape)


@pytest.mark.parametrize(("memory", "cause"), [(bytearray(5), "needs 6 bytes"), (np.zeros(20)[::2], "gaps")])
def test_a_view_refuses_memory_that_does_not_fit(memory, cause):
    with pytest.raises(sb.MismatchError, match=cause):
        sb.TensorView(sb.TensorInfo("w", "uint8", (2, 3)), memory)


def test_a_blob_shares_by_dlpack_and_is_never_copied_by_accident(tmp_path):
    sb.sync.save(tmp_path / "m.sblob", {"w": np.arange(4.0)})
    (blob,) = sb.sync.stream(tmp_path / "m.sblob")
    assert torch.from_dlpack(blob).data_ptr() == blob.data_ptr == blob.array.ctypes.data
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be copied"):
            duplicate(blob)


def test_errors_cross_processes_and_print_as_text():
    error = sb.ChecksumError("bad \x1b[31m\n", file="f", byte_range=(1, 2), tensors=["w"])
    again = pickle.loads(pickle.dumps(error))
    assert (again.file, again.byte_range, again.tensor, str(again)) == ("f", (1, 2), "w", r"bad \x1b[31m\n")
