import argparse
import io
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import streamblob as sb
import streamblob.torch as sbt
from tests.support import assert_same, flip_bit, offset_of


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def train(model, optimizer, schedule):
    for _ in range(2):
        model(torch.rand(3, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@pytest.mark.parametrize("save", [sbt.save, torch.save])
def test_training_resumes_bit_for_bit(tmp_path, save):
    train(*(parts := training()))
    states = {"parts": [part.state_dict() for part in parts], "torch": torch.get_rng_state()}
    save({**states, "python": random.getstate(), "numpy": np.random.get_state()}, tmp_path / "ckpt.pt")
    train(*parts)

    resumed, state = training(), sbt.load(tmp_path / "ckpt.pt", "cpu", weights_only=True, mmap=True)
    for part, its_state in zip(resumed, state["parts"], strict=True):
        part.load_state_dict(its_state)
    torch.set_rng_state(state["torch"])
    train(*resumed)
    assert_same(resumed[0].state_dict(), parts[0].state_dict())
    assert state["python"] == random.getstate()
    (twin := np.random.RandomState()).set_state(state["numpy"])
    assert twin.rand() == np.random.rand()


@pytest.mark.parametrize("name", ["ckpt.pt", "ckpt.pth.tar", "pytorch_model.bin", "step-1.5", "latest"])
def test_any_name_gives_one_sblob_file(tmp_path, name):
    sbt.save({"w": torch.arange(3), "step": 1}, tmp_path / name)
    assert [file.name for file in tmp_path.iterdir() if file.is_file()] == [name]
    with sb.sync.open(tmp_path / name) as checkpoint:
        assert checkpoint.format == "sblob"
    assert sbt.load(tmp_path / name)["w"].tolist() == [0, 1, 2]


def test_a_safetensors_name_gives_safetensors(tmp_path):
    sbt.save(weights := nn.Linear(2, 2).state_dict(), tmp_path / "a.safetensors")
    with open(tmp_path / "b.safetensors", "wb") as file:
        sbt.save(weights, file)
    for name in "ab":
        assert_same(safetensors.torch.load_file(tmp_path / f"{name}.safetensors"), weights)


@pytest.mark.parametrize("save", [sbt.save, torch.save])
def test_a_bare_tensor_through_a_file_object(save):
    save(torch.arange(5), buffer := io.BytesIO())
    buffer.seek(0)
    assert sbt.load(buffer).tolist() == [0, 1, 2, 3, 4]


@pytest.fixture
def from_a_gpu(tmp_path, monkeypatch):
    """What torch.save writes for tensors on cuda:1."""
    shared = torch.arange(6.0).reshape(2, 3).T
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        torch.save({"a": shared, "b": shared, "step": 3}, tmp_path / "gpu.pt")
    return tmp_path / "gpu.pt"


@pytest.mark.parametrize(
    "where",
    ["cpu", torch.device("cpu"), {"cuda:1": "cpu"}, lambda storage, _: storage, "meta", {"cuda:1": "meta"}],
)
def test_map_location_as_in_torch(from_a_gpu, where):
    actual, expected = sbt.load(from_a_gpu, map_location=where), torch.load(from_a_gpu, map_location=where)
    assert repr(actual) == repr(expected)
    assert actual["a"].stride() == expected["a"].stride()
    assert where == "meta" or actual["a"] is actual["b"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("where", [None, {"cuda:0": "cpu"}, lambda *_: None])
def test_a_tensor_that_is_not_mapped_goes_where_it_was_saved(from_a_gpu, where):
    with pytest.raises(sb.DeviceError, match='map_location="cpu"'):
        sbt.load(from_a_gpu, where)


def test_an_unknown_device_is_refused(from_a_gpu):
    with pytest.raises(sb.DeviceError, match="no device 'gpu'"):
        sbt.load(from_a_gpu, "gpu")


def test_damage_that_torch_load_accepts_is_refused(tmp_path):
    torch.save(weights := {"w": torch.rand(100)}, path := tmp_path / "model.pt")
    flip_bit(path, offset_of(path, weights["w"]))
    assert not torch.equal(torch.load(path)["w"], weights["w"])
    with pytest.raises(sb.ChecksumError):
        sbt.load(path)


def test_what_cannot_be_saved_is_explained_and_the_old_file_stays(tmp_path):
    sbt.save({"step": 1}, path := tmp_path / "ckpt.pt")
    with pytest.raises(TypeError, match="state_dict"):
        sbt.save(nn.Linear(1, 1), path)
    with pytest.raises(sb.FormatError, match="ArgumentParser"):
        sbt.save({"args": argparse.ArgumentParser()}, path)
    assert sbt.load(path) == {"step": 1}
