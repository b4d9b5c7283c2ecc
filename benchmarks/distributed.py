"""Two ranks save and load 1 GiB through DCP: streamblob's storage, verified, beside torch's own."""

import contextlib
import os
import warnings
from functools import partial

import cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from streamblob.bench.harness import interleaved
from streamblob.bench.machine import warm_memory
from streamblob.torch import StorageReader, StorageWriter

RANKS = 2
SIDE = 2048


def model(options, dim):
    mesh = init_device_mesh("cpu", (RANKS,))
    block = torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(0))
    count = max(1, int(1024 * cases.MIB * options.scale) // block.nbytes)
    return {
        f"layers.{n}.weight": distribute_tensor(block + n, mesh, [Shard(dim)], src_data_rank=None)
        for n in range(count)
    }


def compare(title, ours, theirs, options):
    # DCP's calls end in a collective, so one rank's time is that of the slowest.
    print(title)

    def settle():
        warm_memory(int(1024 * cases.MIB * options.scale) // RANKS)
        dist.barrier()

    seconds = interleaved({"streamblob": ours, "torch": theirs}, options.rounds, before=settle)
    cases.verdict("speed beside torch's", seconds["torch"] / seconds["streamblob"], at_least=1)


def measure(options, folder):
    ours, theirs = folder / "streamblob", folder / "torch"
    state = model(options, 0)
    size = f"{sum(each.numel() for each in state.values()) * 4 / cases.MIB:.0f} MiB on {RANKS} ranks"
    compare(
        f"Save {size} over the save before, synced to disk",
        partial(dcp.save, state, storage_writer=StorageWriter(ours)),
        partial(dcp.save, state, storage_writer=dcp.FileSystemWriter(theirs)),
        options,
    )
    for path in folder.glob("*/*"):
        path.read_bytes()  # A save need not leave its files in the page cache.
    for dim, how in enumerate(["split as it was saved", "split along the other dimension"]):
        state = model(options, dim)
        load = partial(dcp.load, state, storage_reader=StorageReader(ours, verify="require"))
        compare(
            f"Load {size} from the page cache, {how}",
            load,
            partial(dcp.load, state, storage_reader=dcp.FileSystemReader(theirs)),
            options,
        )
        last = list(state.values())[-1].to_local()
        expected = last.clone()
        last.zero_()
        load()
        assert torch.equal(last, expected)


def rank_main(rank, options, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    with contextlib.redirect_stdout(None) if rank else contextlib.nullcontext():
        measure(options, folder)
    dist.destroy_process_group()


def main():
    options = cases.arguments(__doc__)
    with cases.scratch(options) as folder:
        torch.multiprocessing.spawn(rank_main, (options, folder.resolve()), RANKS)


if __name__ == "__main__":
    main()
