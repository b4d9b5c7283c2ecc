"""What DCP hands over besides tensors, and planners of the user's own. One process is enough."""

import io
import os
import pickle
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

import streamblob as sb
from streamblob.torch import StorageReader, StorageWriter

from .world import failures_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@dataclass
class Cursor:
    epoch: int


sb.register_serializer(Cursor, name="tests.ranks.Cursor", encode=lambda each: each.epoch, decode=Cursor)


def round_trip(folder, state, blank):
    dcp.save(state, storage_writer=StorageWriter(folder))
    dcp.load(blank, storage_reader=StorageReader(folder))
    return blank


def test_plain_values_come_back_as_they_were(tmp_path):
    state = {
        "numbers": [1, 2**70, -0.5, float("inf"), 1j, True, None],
        "text": "é",
        "bytes": b"\x00\xff",
        "set": {1, 2},
        "empty": [],
        "torch": (torch.bfloat16, torch.Size([2, 3]), torch.device("cpu")),
        "python_rng": random.Random(1).getstate(),
        "scalar": np.float32(1.5),
        "cursor": Cursor(3),
    }
    assert round_trip(tmp_path, state, dict.fromkeys(state)) == state
    assert sb.sync.load(tmp_path).tree() == state


def test_arrays_and_buffers_inside_values_keep_their_kind(tmp_path):
    state = {
        "numpy_rng": np.random.RandomState(1).get_state(),
        "pair": (torch.arange(3), {"a": 1}),
        "array": np.arange(4.0),
        "arrays": [np.ones(2)],
        "buffer": io.BytesIO(b"opaque"),
    }
    loaded = round_trip(tmp_path, state, dict.fromkeys(state))
    assert loaded.pop("buffer").read() == b"opaque"
    assert repr(loaded) == repr({name: state[name] for name in loaded})


def test_bytes_that_are_a_pickle_stay_bytes(tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"blob": pickle.dumps(Marks())}
    assert round_trip(tmp_path / "state", state, {"blob": None}) == state
    assert not (tmp_path / "ran").exists()


def test_the_nesting_is_that_of_torchs_own_storage(tmp_path):
    state = {"a": {"b.c": torch.ones(2), 3: [torch.zeros(1), 5, {"d": [1, [2]]}]}, "z": (1, 2), "nothing": {}}
    dcp.save(state, storage_writer=StorageWriter(tmp_path / "ours"))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path / "theirs"))
    theirs = repr(_load_state_dict_from_keys(storage_reader=dcp.FileSystemReader(tmp_path / "theirs")))
    assert repr(_load_state_dict_from_keys(storage_reader=StorageReader(tmp_path / "ours"))) == theirs
    assert repr(sb.sync.load(tmp_path / "ours", framework="torch").tree()) == theirs


def test_planners_that_do_not_flatten(tmp_path):
    state = {"w": torch.ones(2), "optimizer": {0: {"m": torch.arange(2)}, "lr": 0.1}}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.save(state, storage_writer=StorageWriter(tmp_path), planner=planner)
    loaded = {"w": torch.zeros(2), "optimizer": None}
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(loaded, storage_reader=StorageReader(tmp_path), planner=planner)
    assert repr(loaded) == repr(state)


def test_planners_that_transform_through_one_buffer(tmp_path):
    class Halving(dcp.DefaultSavePlanner):
        def transform_object(self, write_item, tensor):
            return tensor.half()

    class Doubling(dcp.DefaultLoadPlanner):
        buffer = torch.empty(3)

        def resolve_tensor(self, read_item):
            return self.buffer

        def commit_tensor(self, read_item, tensor):
            self.lookup_tensor(read_item.dest_index).copy_(2 * tensor)

    state = {"a": torch.ones(3), "b": torch.arange(3.0)}
    dcp.save(state, storage_writer=StorageWriter(tmp_path), planner=Halving())
    assert sb.sync.load(tmp_path)["a"].dtype == np.float16
    dcp.load(state, storage_reader=StorageReader(tmp_path), planner=Doubling())
    assert (state["a"].tolist(), state["b"].tolist()) == ([2, 2, 2], [0, 2, 4])


def test_ties_layouts_and_parameters(tmp_path):
    kernel = torch.arange(24.0).reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    blank = {"a": torch.nn.Parameter(torch.zeros(1, 2, 3, 4)), "b": torch.zeros_like(kernel).bfloat16()}
    loaded = round_trip(tmp_path, {"a": kernel, "b": kernel}, blank)
    assert torch.equal(loaded["a"], kernel)
    assert torch.equal(loaded["b"], kernel.bfloat16())
    weights = sb.sync.load(tmp_path)
    assert np.shares_memory(weights["a"], weights["b"])


def test_the_reader_takes_a_nested_file_of_save(tmp_path):
    sb.sync.save(tmp_path / "a.sblob", {"optimizer": {"state": {0: {"m": np.ones(2)}}}, "step": 4})
    state = {"optimizer": {"state": {0: {"m": torch.zeros(2)}}}, "step": 0}
    dcp.load(state, storage_reader=StorageReader(tmp_path / "a.sblob"))
    assert (state["optimizer"]["state"][0]["m"].tolist(), state["step"]) == ([1, 1], 4)


def test_checkpoint_id_moves_a_writer_and_a_reader(tmp_path):
    writer, reader = pickle.loads(pickle.dumps(StorageWriter(tmp_path / "unused"))), StorageReader("unused")
    for step in (1, 2):
        dcp.save({"step": step}, storage_writer=writer, checkpoint_id=tmp_path / str(step))
    for step in (1, 2):
        dcp.load(state := {"step": 0}, storage_reader=reader, checkpoint_id=tmp_path / str(step))
        assert state == {"step": step}
    assert not (tmp_path / "unused").exists()


def test_a_save_that_broke_off_is_cleared_by_the_next(tmp_path):
    class Interrupted(StorageWriter):
        def finish(self, metadata, results):
            raise KeyboardInterrupt

    writer = Interrupted(tmp_path)
    failures_of(dcp.save, {"w": torch.ones(1)}, storage_writer=writer)
    assert len(list(tmp_path.glob("*.sblob"))) == 1
    dcp.save({"w": torch.ones(1)}, storage_writer=StorageWriter(tmp_path))
    assert len(list(tmp_path.iterdir())) == 3


def test_bad_options_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="chunk_size"):
        StorageWriter(tmp_path, chunk_size="large")
    with pytest.raises(ValueError, match="verify"):
        StorageReader(tmp_path, verify=True)
    writer = StorageWriter(tmp_path, metadata={"when": object()})
    assert "'when'" in str(failures_of(dcp.save, {"w": torch.ones(1)}, storage_writer=writer)[0])
    assert not list(tmp_path.iterdir())


def test_a_type_that_cannot_be_rebuilt_is_refused_before_a_tensor_is_written(tmp_path):
    sb.sync.save(tmp_path / "a.sblob", {"w": np.ones(2), "loader": (sb.Placeholder("gone.Cursor", state=1),)})
    state = {"w": torch.zeros(2), "loader": None}
    error = failures_of(dcp.load, state, storage_reader=StorageReader(tmp_path / "a.sblob"))[0]
    assert isinstance(error, sb.MismatchError)
    assert "'loader' holds a 'gone.Cursor'" in str(error)
    assert not state["w"].any()
