"""Saved by three ranks through DCP, and loaded by any number."""

import json
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import streamblob as sb
from streamblob.torch import StorageReader, StorageWriter
from tests.support import TINY, assert_same

from . import world
from .world import assert_same_shares, failures_of, spread

pytestmark = pytest.mark.slow


def tensors():
    generator = torch.Generator().manual_seed(7)
    shapes = {"even": (12, 12), "uneven": (7, 5), "row": (1, 9), "column": (4, 1), "cube": (5, 6, 7)}
    whole = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    others = {"half": whole["uneven"].bfloat16(), "flags": whole["cube"] > 0, "none": torch.zeros(4, 0)}
    return whole | others


PLAIN = {"scalar": torch.tensor(2.5), "buffer": torch.arange(11)}
VALUES = {"step": 100, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, {"lr": 0.2, "params": ["a", "b"]}]}


def save_on_three(rank, folder):
    mesh = init_device_mesh("cpu", (3,))
    state = {"model": {name: spread(whole, mesh, [Shard(0)]) for name, whole in tensors().items()} | PLAIN}
    state |= VALUES | {"seeds": {f"rank{rank}": rank}}
    dcp.save(state, storage_writer=StorageWriter(folder, chunk_size=64, metadata={"run": "a"}))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "step.100"
    world.run(3, save_on_three, folder)
    return folder


def load_on_any(rank, folder):
    ranks = dist.get_world_size()
    layouts = [(init_device_mesh("cpu", (ranks,)), [each]) for each in (Shard(1), Shard(0), Replicate())]
    if ranks == 4:
        square = init_device_mesh("cpu", (2, 2))
        layouts += [(square, [Shard(1), Shard(0)]), (square, [_StridedShard(0, split_factor=2), Shard(0)])]
        layouts += [(DeviceMesh("cpu", [1, 2]), [Shard(1)])]
    reader = StorageReader(folder, verify="require", tuning=TINY)
    for mesh, placements in layouts:
        expected = {name: spread(whole, mesh, placements) for name, whole in tensors().items()} | PLAIN

        def blank(mesh=mesh, placements=placements):
            shares = {n: spread(torch.zeros_like(whole), mesh, placements) for n, whole in tensors().items()}
            return shares | {name: torch.zeros_like(each) for name, each in PLAIN.items()}

        state = {"model": blank(), "step": 0, "groups": [{"lr": 0, "betas": ()}, {"lr": 0, "params": []}]}
        dcp.load(state, storage_reader=reader)
        assert_same_shares(state.pop("model"), expected)
        assert state == VALUES
        if rank == ranks - 1:
            sb.sync.load_into(folder, {"model": (alone := blank())})
            assert_same_shares(alone, expected)
            dcp.load({"model": (alone := blank())}, storage_reader=reader, no_dist=True)
            assert_same_shares(alone, expected)
        dist.barrier()


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_any_number_of_ranks_load_it_together_or_one_alone(saved, ranks):
    world.run(ranks, load_on_any, saved)


def test_the_folder_is_an_ordinary_source(saved, tmp_path):
    whole = {f"model.{name}": each for name, each in (tensors() | PLAIN).items()}
    weights = sb.sync.load(saved, framework="torch", verify="require")
    assert_same(weights, whole)
    assert list(weights) == list(whole)
    assert weights.metadata == {"run": "a"}
    assert weights.extras["groups.1.lr"] == 0.2
    tree = weights.tree()
    assert_same(tree.pop("model"), tensors() | PLAIN)
    assert tree == VALUES | {"seeds": {"rank0": 0, "rank1": 1, "rank2": 2}}

    with sb.sync.open(saved) as checkpoint:
        assert {name: info.shape for name, info in checkpoint.tensors.items()} == {
            name: tuple(each.shape) for name, each in whole.items()
        }
    assert sb.sync.verify(saved).verified
    sb.sync.convert(saved, tmp_path / "one.sblob")
    assert sb.sync.load(tmp_path / "one.sblob", framework="torch").extras == weights.extras
    sb.sync.convert(saved, tmp_path / "one.safetensors", select=lambda name: name.startswith("model."))
    assert_same(load_file(tmp_path / "one.safetensors"), whole)


def test_it_holds_only_an_index_and_its_shards(saved):
    index = json.loads((saved / "model.sblob.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in (tensors() | PLAIN).values())
    shards = sorted(path.name for path in saved.iterdir() if path.name != "model.sblob.index.json")
    assert shards == index["metadata"]["streamblob_shards"]
    assert len(shards) == 4
    for name in shards:
        assert b"data.pkl" not in (saved / name).read_bytes()
    with pytest.raises(sb.FormatError, match="all the ranks that saved it"):
        sb.sync.load(saved / shards[0])


def load_from_hugging_face(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    state = {name: spread(torch.zeros_like(whole), mesh, [Shard(1)]) for name, whole in tensors().items()}
    dcp.load(state, storage_reader=StorageReader(folder))
    assert_same_shares(state, {name: spread(whole, mesh, [Shard(1)]) for name, whole in tensors().items()})

    for split_factor in (2, 6):
        strided = {"even": spread(tensors()["even"], mesh, [_StridedShard(0, split_factor=split_factor)])}
        errors = failures_of(dcp.load, strided, storage_reader=StorageReader(folder))
        assert isinstance(errors[rank], sb.MismatchError)


def test_the_reader_takes_a_hugging_face_folder(tmp_path):
    homes = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(tensors())}
    for shard in set(homes.values()):
        save_file({name: each for name, each in tensors().items() if homes[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    world.run(2, load_from_hugging_face, tmp_path)


def save_interleaved(rank, folder):
    warnings.simplefilter("ignore", FutureWarning)
    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(tensors()["even"][at : at + 2], [at, 0], rank)
        for at in range(2 * rank, 12, 4)
    ]
    state = {"even": sharded_tensor.init_from_local_shards(shards, 12, 12)}
    dcp.save(state, storage_writer=StorageWriter(folder))
    for shard in shards:
        shard.tensor.zero_()
    dcp.load(state, storage_reader=StorageReader(folder))
    assert torch.equal(shards[1].tensor, tensors()["even"][4 + 2 * rank :][:2])


def test_a_rank_may_hold_several_blocks_of_one_tensor(tmp_path):
    world.run(2, save_interleaved, tmp_path)
    assert torch.equal(sb.sync.load(tmp_path, framework="torch")["even"], tensors()["even"])


class Trainer:
    """Every rank sees the same batch, so that a step does not depend on how many there are."""

    def __init__(self, seed, dim):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 10), nn.Tanh(), nn.Linear(10, 1)).double()
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(self.model, mesh=mesh, shard_placement_fn=lambda each: Shard(min(dim, each.ndim - 1)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1 + seed)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1 + seed, 0.5)

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.arange(12.0).reshape(3, 4).double().cos()).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()
        return {name: each.full_tensor() for name, each in self.model.state_dict().items()}

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        self.scheduler.load_state_dict(state["scheduler"])


def train_and_save(rank, folder):
    trainer = Trainer(seed=0, dim=0)
    trainer.step(), trainer.step()
    saving = dcp.async_save(
        {"trainer": trainer},
        storage_writer=StorageWriter(folder / "state"),
        process_group=dist.new_group(backend="gloo"),
    )
    following = [trainer.step(), trainer.step()]
    saving.result()
    if rank == 0:
        torch.save(following, folder / "following.pt")


def resume(rank, folder):
    trainer = Trainer(seed=1, dim=1)
    dcp.load({"trainer": trainer}, storage_reader=StorageReader(folder / "state"))
    for expected in torch.load(folder / "following.pt"):
        torch.testing.assert_close(trainer.step(), expected, rtol=1e-12, atol=1e-12)
    dist.barrier()


def test_model_and_optimizer_resume_to_the_same_next_steps(tmp_path):
    world.run(3, train_and_save, tmp_path)
    world.run(2, resume, tmp_path)


def save_with_cached_plans(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    seen = set()
    for step in range(3):
        state = {"w": spread(torch.full((5,), step), mesh, [Shard(0)]), "step": step}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=StorageWriter(folder), planner=planner)
        weights = sb.sync.load(folder)
        assert (weights["w"].tolist(), weights.extras) == ([step] * 5, {"step": step})
        shards = {path.name for path in folder.glob("*.sblob")}
        assert len(shards) == 3
        assert not shards & seen
        seen |= shards
        dist.barrier()


def test_cached_plans_do_not_reuse_an_earlier_save_id(tmp_path):
    world.run(2, save_with_cached_plans, tmp_path)
