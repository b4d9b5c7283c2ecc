"""The PyTorch files that we write, held against `torch.load`."""

import argparse
import collections
import datetime
import io
import pathlib
import zipfile

import numpy as np
import pytest
import torch

import streamblob as sb
from tests.support import assert_same

from .test_pytorch import load, plain_values, resolved, saved, small_model, views
from .test_rebuild import Reduced, described, odd_tensors


@pytest.mark.parametrize("mmap", [False, True])
def test_there_is_a_way_back(tmp_path, mmap):
    tensors, model = resolved(views()), small_model().state_dict()
    others = {"step": 7, "betas": (0.9, None), 3: [{"é"}, b"\xff", torch.bfloat16, torch.Size([2])]}
    sb.sync.save(tmp_path / "a.sblob", {"views": tensors, "model": model, **others}, metadata={"a": [1]})
    sb.sync.convert(tmp_path / "a.sblob", path := tmp_path / "b.pt", chunk_size=48)
    assert zipfile.ZipFile(path).testzip() is None
    for found in (torch.load(path, mmap=mmap, weights_only=True), load(path, verify="require").tree()):
        assert_same(found["views"], tensors)
        assert found["views"]["tied"].data_ptr() == found["views"]["base"].data_ptr()
        assert found["views"]["channels_last"].stride() == tensors["channels_last"].stride()
        assert_same(found["model"], model)
        assert found["model"]._metadata == model._metadata
        assert {key: found[key] for key in others} == others
    assert load(path).metadata == {"a": [1]}


def test_plain_and_standard_values():
    values = plain_values() | {
        "args": argparse.Namespace(out=pathlib.Path("a"), every=datetime.timedelta(1), steps=range(3)),
        "recent": collections.deque([1], 3),
        "default": collections.defaultdict(list, a=[1]),
    }
    sb.sync.convert(saved(values), file := io.BytesIO(), format="torch", rebuild=True)
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False) == values


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors(tmp_path):
    tensors = {name: each for name, each in odd_tensors().items() if not each.is_nested}
    sb.sync.save(tmp_path / "a.pt", tensors)
    found = torch.load(tmp_path / "a.pt", weights_only=True)
    assert list(map(described, found.values())) == list(map(described, tensors.values()))


def test_an_inert_call_is_not_armed_again(tmp_path):
    with pytest.raises(sb.FormatError, match=r"'hook' \(builtins.print\)"):
        sb.sync.convert(saved({"hook": Reduced(print, "hello")}), tmp_path / "a.pt")
    assert not list(tmp_path.iterdir())


def test_a_stream_of_that_name_still_takes_a_sblob(tmp_path):
    with open(tmp_path / "a.pt", "wb") as file:
        sb.sync.save(file, {"w": np.ones(2)})
    with sb.sync.open(tmp_path / "a.pt") as checkpoint:
        assert checkpoint.format == "sblob"


@pytest.mark.slow
def test_beyond_four_gigabytes(tmp_path):
    large = np.broadcast_to(np.arange(1 << 16, dtype=np.uint8), ((1 << 16) + 1, 1 << 16))
    try:
        sb.sync.save(path := tmp_path / "a.pt", {"large": large, "after": np.arange(3)})
        found = torch.load(path, mmap=True)
        assert (found["large"][-1, -2:].tolist(), found["after"].tolist()) == ([254, 255], [0, 1, 2])
        assert load(path, select=["after"], verify="require")["after"].tolist() == [0, 1, 2]
    finally:
        path.unlink(missing_ok=True)
