"""A cast that may change what a checkpoint means says so, and names the tensors."""

import io
import os
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import streamblob as sb
from tests.support import TINY

ONES = np.ones(300, np.float32)


def saved(values, **options):
    sb.sync.save(file := io.BytesIO(), values, **options)
    return file.getvalue()


def said(call, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*arguments, **options)
    return " ".join(str(each.message) for each in caught if each.category is RuntimeWarning)


def load(data, dtype):
    sb.sync.load(data, dtype=dtype, tuning=TINY)


def from_a_pipe(data, dtype):
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with open(reading, "rb") as pipe:
        sb.sync.load(pipe, dtype=dtype)


def mapped(data, dtype):
    sb.sync.load(data, dtype=dtype, mapped=True)


def stream(data, dtype):
    list(sb.sync.stream(data, dtype=dtype, tuning=TINY))


def load_into(data, dtype):
    targets = {name: np.zeros_like(each, dtype) for name, each in sb.sync.load(data).items()}
    sb.sync.load_into(data, targets)


def convert(data, dtype):
    sb.sync.convert(data, io.BytesIO(), dtype=dtype)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("call", [load, from_a_pipe, mapped, stream, load_into, convert])
def test_every_call_names_the_tensors_that_leave_the_range(call, compress):
    values = {
        "big": np.append(ONES, np.float32(65520)),
        "small": ONES * 1e-9,
        "largest": ONES * 65519,
        "one_small": np.append(ONES, np.float32(1e-9)),
        "special": np.array([np.inf, -np.inf, np.nan, 0], np.float32),
    }
    message = said(call, saved(values, compress=compress), "float16")
    assert "became infinite in: 'big'" in message and "became zero in: 'small'" in message
    assert not any(f"'{name}'" in message for name in ("largest", "one_small", "special"))


@pytest.mark.parametrize(
    ("stored", "dtype", "value"),
    [
        ("f8", "float32", -1e39),
        ("f8", "bfloat16", 1e39),
        ("f4", "bfloat16", 3.4e38),
        (ml_dtypes.bfloat16, "float16", 7e4),
    ],
)
def test_every_narrowing_cast_knows_its_range(stored, dtype, value):
    assert "infinite in: 'w'" in said(load, saved({"w": np.array([1, value], stored)}), dtype)
    assert not said(load, saved({"w": np.array([1, 6e4], stored)}), dtype)


def test_the_step_of_adamw():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.AdamW([weight])
    weight.grad = torch.ones(3)
    optimizer.step()
    optimizer.state[weight]["step"] += 1000
    data = saved({"optimizer": optimizer.state_dict()})
    assert said(load, data, "bfloat16").endswith("'optimizer.state.0.step'. Keep their dtype to avoid that")
    assert not said(load, data, "float64")
    assert not said(load, data, lambda info: None if info.name.endswith("step") else "bfloat16")


@pytest.mark.parametrize(
    ("scale", "quantized"),
    [
        ("q.weight_scale_inv", ml_dtypes.float8_e4m3fn),
        ("q.scales", np.int32),
        ("q.weight.absmax", np.uint8),
        ("q.SCB", np.int8),
    ],
)
def test_the_scales_of_quantized_weights(scale, quantized):
    values = {"q.weight": np.ones(4, quantized), scale: ONES, "upscaler.weight": ONES}
    assert f"scales of quantized weights: '{scale}'. " in said(load, saved(values), "bfloat16")
    assert not said(load, saved(values | {"q.weight": ONES}), "bfloat16")
