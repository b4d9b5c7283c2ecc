"""Calls and types pickle by their public names, and what release 0.1.0 pickled still opens."""

import inspect
import pickle
import typing
from pathlib import Path

import pytest

import streamblob as sb

GOLDEN = Path(__file__).parent / "saving" / "golden"
CALLS = [getattr(module, name) for module in (sb, sb.sync) for name in module.__all__ if name != "sync"]


def released_values():
    info = sb.TensorInfo("w", "bfloat16", (2, 3), dim_order=(1, 0))
    return [sb.Report(verified=True, bytes_read=5), sb.Tuning(workers=3), sb.Part("w", slice(2)), info]


def test_every_public_name_pickles_as_itself():
    assert [each for each in CALLS if pickle.loads(pickle.dumps(each)) is not each] == []


def test_pickles_name_no_private_module():
    assert b"streamblob._" not in pickle.dumps([*released_values(), sb.Placeholder("a"), sb.sync.load])


def test_released_pickles_open():
    *values, placeholder, view, error, call = pickle.loads((GOLDEN / "public_types.pickle").read_bytes())
    assert values == released_values()
    assert placeholder == sb.Placeholder("a", (1,), {"b": 2})
    assert (type(view), view.shape) == (sb.DistTensorView, (4, 6))
    assert (type(error), error.tensors) == (sb.ChecksumError, ("w",))
    assert call is sb.sync.start_save


def test_released_dataclasses_in_a_file_are_rebuilt():
    assert sb.sync.load(GOLDEN / "public_types.sblob").tree() == released_values()


@pytest.mark.parametrize("module", [sb, sb.sync])
def test_signatures_show_what_the_caller_gets(module):
    calls = (module.load, module.save, module.stream, module.Checkpoint.load, module.Checkpoint.read_beside)
    shown = [inspect.signature(call).return_annotation for call in calls]
    assert shown == ["Weights", "Report", "Stream", "Weights", "bytes"]
    assert typing.get_type_hints(module.load)["return"] is sb.Weights
    assert isinstance(module.stream("unopened"), typing.get_type_hints(module.stream)["return"])
