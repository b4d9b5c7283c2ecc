"""Four ranks on gloo load one model from an HTTP server that is held to 200 MB/s in all."""

import contextlib
import os

import cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from server import serving
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

import streamblob as sb
from streamblob.bench.harness import growth_mib, interleaved
from streamblob.torch import StorageReader, stream

RANKS = 4
SIDE = 2048


def measure(options, url, sent, size):
    def streaming(group):
        with stream(url, group=group, verify="require") as blobs:
            assert sum(blob.nbytes for blob in blobs) == size
        dist.barrier()

    mesh = init_device_mesh("cpu", (RANKS,))
    with sb.sync.open(url) as checkpoint:
        columns = {
            name: empty(SIDE, SIDE, device_mesh=mesh, placements=[Shard(1)]) for name in checkpoint.tensors
        }

    def slicing(share):
        dcp.load(columns, storage_reader=StorageReader(url, share=share, verify="require"))

    for title, shared, alone in [
        ("whole tensors", lambda: streaming(dist.group.WORLD), lambda: streaming(None)),
        ("column slices", lambda: slicing(True), lambda: slicing(False)),
    ]:
        print(f"{size / cases.MIB:.0f} MiB as {title}")
        seconds = interleaved({"shared": shared, "each alone": alone}, options.rounds, dist.barrier)
        before = sent.value
        dist.barrier()
        print(f"  rank 0 grows by {growth_mib(shared):.0f} MiB")
        cases.verdict("bytes served over the model's size", (sent.value - before) / size, at_most=1.1)
        cases.verdict("speed over each reading alone", seconds["each alone"] / seconds["shared"], at_least=3)


def rank_main(rank, options, folder, *served):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # As torchrun does.
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    with contextlib.redirect_stdout(None) if rank else contextlib.nullcontext():
        measure(options, *served)
    dist.destroy_process_group()


def main():
    options = cases.arguments(__doc__)
    model = cases.random_model(1024 * cases.MIB * options.scale)
    size = sum(each.nbytes for each in model.values())
    with cases.scratch(options) as folder, serving(folder, 200e6) as served:
        sb.sync.save(
            folder / "model.safetensors", {name: each.reshape(SIDE, SIDE) for name, each in model.items()}
        )
        del model
        url, sent = f"{served.url}/fast/model.safetensors", served.sent_bytes
        torch.multiprocessing.spawn(rank_main, (options, folder.resolve(), url, sent, size), RANKS)


if __name__ == "__main__":
    main()
