"""Calls and types pickle by their public names, and what release 0.1.0 pickled still opens."""

import copy
import inspect
import pickle
import typing
from pathlib import Path

import numpy as np
import pytest

import streamblob as sb

GOLDEN = Path(__file__).parent / "saving" / "golden"
CALLS = [getattr(module, name) for module in (sb, sb.sync) for name in module.__all__ if name != "sync"]
# As release 0.1.0 pickled a `TensorView` of a bytearray, and a `StorageWriter`.
RELEASED_VIEW = (
    b"\x80\x02cstreamblob.tensors.view\nTensorView\n)\x81}(X\x05\x00\x00\x00_infocstreamblob.tensors.in"
    b"fo\nTensorInfo\n)\x81}(X\x05\x00\x00\x00dtypeX\x05\x00\x00\x00uint8q\x00X\x05\x00\x00\x00shapeK"
    b"\x02\x85X\t\x00\x00\x00dim_orderK\x00\x85X\x06\x00\x00\x00nbytesK\x02X\x04\x00\x00\x00nameX\x01"
    b"\x00\x00\x00wX\x06\x00\x00\x00deviceX\x03\x00\x00\x00cpuX\x0c\x00\x00\x00quantizationNubX\t\x00"
    b"\x00\x00_dynamismX\x06\x00\x00\x00staticX\x06\x00\x00\x00_boundK\x02X\x05\x00\x00\x00_datac__buil"
    b"tin__\nbytearray\nc_codecs\nencode\nq\x01X\x02\x00\x00\x00\x00\x00X\x06\x00\x00\x00latin1q\x02"
    b"\x86R\x85RX\x06\x00\x00\x00_bytescstreamblob.tensors.memory\nMemory\n(cnumpy._core.multiarray\n_r"
    b"econstruct\ncnumpy\nndarray\nK\x00\x85h\x01X\x01\x00\x00\x00bh\x02\x86R\x87R(K\x01K\x02\x85cnumpy"
    b"\ndtype\nX\x02\x00\x00\x00u1\x89\x88\x87R(K\x03X\x01\x00\x00\x00|NNNJ\xff\xff\xff\xffJ\xff\xff"
    b"\xff\xffK\x00tb\x89h\x01X\x02\x00\x00\x00\x00\x00h\x02\x86Rtb\x8a\x06`\xea\x9e}x\x7fh\x00K\x02"
    b"\x85K\x01\x85N\x88\x89t\x81ub."
)
RELEASED_WRITER = (
    b"\x80\x02cstreamblob.torch.distributed_writer\nStorageWriter\n)\x81}(X\x07\x00\x00\x00_foldercstre"
    b"amblob.api.ranks\nFolder\n)\x81}(X\x06\x00\x00\x00targetX\x04\x00\x00\x00/runX\n\x00\x00\x00chunk"
    b"_sizeNX\x06\x00\x00\x00tuningNX\x0f\x00\x00\x00storage_optionsNubX\t\x00\x00\x00_metadata}X\x03"
    b"\x00\x00\x00runK\x07sX\x05\x00\x00\x00_saveNub."
)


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


@pytest.mark.parametrize(
    ("home", "name", "present"),
    [
        ("api.checkpoint", "Checkpoint", sb.Checkpoint),
        ("api.checkpoint", "BlockingCheckpoint", sb.sync.Checkpoint),
        ("api.creating", "Writer", sb.create),
        ("api.creating", "BlockingWriter", sb.sync.create),
        ("api.weights", "Weights", sb.Weights),
        ("tensors.blob", "TensorBlob", sb.TensorBlob),
    ],
)
def test_released_pickles_of_classes_open(home, name, present):
    assert pickle.loads(f"cstreamblob.{home}\n{name}\n.".encode()) is present


@pytest.mark.parametrize(
    "copied",
    [lambda view: pickle.loads(RELEASED_VIEW), lambda view: pickle.loads(pickle.dumps(view)), copy.deepcopy],
)
def test_a_copied_view_is_bound_to_its_own_memory(tmp_path, copied):
    sb.sync.save(tmp_path / "a.sblob", {"w": np.array([1, 2], np.uint8)})
    original = sb.TensorView(sb.TensorInfo("w", "uint8", (2,)), bytearray(2))
    view = copied(original)
    sb.sync.load_into(tmp_path / "a.sblob", {"w": view})
    assert (view.data, original.data) == (b"\1\2", b"\0\0")


@pytest.mark.slow
def test_a_released_storage_writer_saves(tmp_path):
    torch, dcp = pytest.importorskip("torch"), pytest.importorskip("torch.distributed.checkpoint")
    writer = pickle.loads(RELEASED_WRITER)
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path, storage_writer=writer, no_dist=True)
    loaded = sb.sync.load(tmp_path)
    assert (loaded["w"].tolist(), loaded.metadata["run"]) == ([1, 1], 7)


def test_released_dataclasses_in_a_file_are_rebuilt():
    assert sb.sync.load(GOLDEN / "public_types.sblob").tree() == released_values()


@pytest.mark.parametrize("module", [sb, sb.sync])
def test_signatures_show_what_the_caller_gets(module):
    calls = (module.load, module.save, module.stream, module.Checkpoint.load, module.Checkpoint.read_beside)
    shown = [inspect.signature(call).return_annotation for call in calls]
    assert shown == ["Weights", "Report", "Stream", "Weights", "bytes"]
    assert typing.get_type_hints(module.load)["return"] is sb.Weights
    assert isinstance(module.stream("unopened"), typing.get_type_hints(module.stream)["return"])
