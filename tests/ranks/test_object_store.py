import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from streamblob.torch import StorageReader, StorageWriter
from tests.sources.conftest import bucket, minio_address, own_cache  # noqa: F401

from . import world
from .test_failures import state_at, weight

pytestmark = pytest.mark.slow


def save_twice_and_load(rank, url, options):
    for step in (1, 2):
        dcp.save(state_at(step), storage_writer=StorageWriter(url, storage_options=options))
    dcp.load(state := state_at(0), storage_reader=StorageReader(url, storage_options=options))
    assert torch.equal(state["w"].full_tensor(), weight(2))
    assert state["step"] == 2
    dist.barrier()


def test_ranks_save_to_a_prefix_and_load_from_it(bucket):  # noqa: F811
    world.run(2, save_twice_and_load, f"{bucket.url}/run/step.2", bucket.options)
    assert len(bucket.names()) == 4
