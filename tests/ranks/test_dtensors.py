"""DTensors as targets of a plain load. The expected shares are torch's own."""

import itertools

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import streamblob as sb
from streamblob.torch import load_module
from tests.support import TINY, assert_same

from . import world
from .world import assert_same_shares, spread

pytestmark = pytest.mark.slow

SHAPES = [(8, 8), (7, 5), (1, 3), (3, 1), (13, 2, 3), (0, 4)]
WHOLE = {str(shape): torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape) for shape in SHAPES}


@pytest.fixture
def path(tmp_path):
    sb.sync.save(tmp_path / "whole.sblob", WHOLE, chunk_size=32)
    return tmp_path / "whole.sblob"


def every_placement(rank, path):
    square, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
    shuffled = DeviceMesh("cpu", [[2, 0], [3, 1]])
    simple = [Shard(0), Shard(1), Replicate()]
    layouts = [(line, [each]) for each in simple] + [(shuffled, [Shard(0), Shard(1)])]
    layouts += [(square, list(pair)) for pair in itertools.product(simple, repeat=2)]
    layouts += [(square, [_StridedShard(0, split_factor=2), Shard(0)])]
    for mesh, placements in layouts:
        targets = {name: spread(-whole, mesh, placements) for name, whole in WHOLE.items()}
        report = sb.sync.load_into(path, targets, tuning=TINY)
        expected = {name: spread(whole, mesh, placements) for name, whole in WHOLE.items()}
        assert_same_shares(targets, expected)
        assert report.verified
        assert report.bytes_delivered == sum(each.to_local().nbytes for each in expected.values())
    dist.barrier()


def test_every_placement_gets_what_distribute_tensor_gives(path):
    world.run(4, every_placement, path)


def odd_targets(rank, path):
    mesh, without_last = init_device_mesh("cpu", (3,)), DeviceMesh("cpu", [0, 1])
    whole = WHOLE["(8, 8)"]

    def load(target, name="(8, 8)"):
        return sb.sync.load_into(path, {name: target}, unexpected="ignore")

    for placement in (Shard(1), Replicate()):
        target = spread(-whole, without_last, [placement])
        report = load(target)
        assert torch.equal(target.to_local(), spread(whole, without_last, [placement]).to_local())
        assert (report.bytes_read == 0) == (rank == 2)

    dealt = [_StridedShard(0, split_factor=4)]
    load(target := spread(-whole, without_last, dealt))
    assert torch.equal(target.to_local(), spread(whole, without_last, dealt).to_local())

    if rank < 2:
        target = spread(-whole, without_last, [_StridedShard(0, split_factor=2)])
        with pytest.raises(sb.MismatchError, match="several separate blocks"):
            load(target)
        assert (target.to_local() < 0).all()
    with pytest.raises(sb.MismatchError, match="Partial"):
        load(DTensor.from_local(whole.clone(), mesh, [Partial()]))
    with pytest.raises(sb.MismatchError, match=r"\(8, 8\) and the checkpoint's is \(7, 5\)"):
        load(spread(whole, mesh, [Shard(0)]), "(7, 5)")
    with pytest.raises(sb.MismatchError, match="this rank's share is"):
        load(DTensor.from_local(torch.zeros(5, 8), mesh, [Shard(0)], shape=whole.shape, stride=(8, 1)))

    target = spread(torch.zeros(8, 3, dtype=torch.bfloat16), mesh, [Shard(0)])
    sb.sync.load_into(
        path, {"k": target}, select={"k": sb.Part("(8, 8)", (slice(None, None, -1), slice(5, 8)))}
    )
    assert torch.equal(target.full_tensor(), whole.flip(0)[:, 5:].bfloat16())

    gathered = spread(-whole, mesh, [Shard(0)]).redistribute(mesh, [Replicate()], async_op=True)
    load(gathered)
    assert torch.equal(gathered.to_local(), whole)

    parameter = nn.Parameter(spread(-whole, mesh, [Shard(0)]))
    square = parameter * parameter
    load(parameter)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        square.to_local().sum().backward()
    dist.barrier()


def test_ranks_outside_the_mesh_strided_shares_parts_and_refusals(path):
    world.run(3, odd_targets, path)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 14), nn.ReLU(), nn.Linear(14, 5), nn.Linear(5, 1))


def sharded_models(rank, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for data_mesh, plan in [
        (init_device_mesh("cpu", (4,)), None),
        (mesh, None),
        (mesh["dp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}),
    ]:
        with torch.device("meta"):
            sharded = model()
        if plan:
            parallelize_module(sharded, mesh["tp"], plan)
        fully_shard(sharded, mesh=data_mesh)
        assert isinstance(sharded[0].weight.placements[0], _StridedShard) == bool(plan)
        # One rank at a time, so that a hidden collective would hang.
        for turn in range(4):
            if turn == rank:
                load_module(sharded, folder)
            dist.barrier()
        assert_same({n: each.full_tensor() for n, each in sharded.state_dict().items()}, model().state_dict())
        inputs = torch.ones(2, 6)
        torch.testing.assert_close(sharded(inputs), model()(inputs))
    dist.barrier()


def test_meta_models_under_fsdp_and_tensor_parallelism_fill_themselves_alone(tmp_path):
    save_file(model().state_dict(), tmp_path / "model.safetensors")
    world.run(4, sharded_models, tmp_path)
