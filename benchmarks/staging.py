"""The staging path to a GPU with its copies switched off. It needs no GPU, and times none.

The real pipeline and device code run over the do-nothing CuPy and file of idle.py. With reads and
checksums off too, what is left holds the GIL: it is the cap that no number of cores can lift.
"""

from unittest import mock

import idle
import trio
from harness import MIB, arguments, interleaved, scratch, verdict

import streamblob as sb
from streamblob._tuning import Sizes, usable_cores
from streamblob.bench.limits import read_files
from streamblob.bench.model import llama_shapes, write_model

WORKERS = 12


def without_copies(folder, options):
    nbytes = write_model(folder, int(2048 * MIB * options.scale)).bytes_delivered
    files = sorted(map(str, folder.glob("*.safetensors")))
    bare = {
        f"bare preadv and CRC32, {n} threads": lambda n=n: read_files(files, n, checksum=True)
        for n in sorted({usable_cores(), Sizes.of(None).workers})
    }
    print(f"Staging with copies off (no GPU), warm, {nbytes / 1e9:.2f} GB:")
    seconds = interleaved(
        {"streamblob": lambda: sb.sync.load(folder, device="cuda:0", verify="require"), **bare},
        options.rounds,
    )
    print(f"streamblob: {nbytes / seconds['streamblob'] / 1e9:.2f} GB/s, verified")
    rival = min(bare, key=seconds.get)
    verdict(f"against {rival}", seconds[rival] / seconds["streamblob"], at_least=0.85)


async def hop_for_each_buffer(nbytes):
    buffers = iter(range(0, nbytes, 4 * MIB))

    async def produce():
        for _ in buffers:
            await trio.to_thread.run_sync(idle.nothing)

    async with trio.open_nursery() as nursery:
        for _ in range(WORKERS):
            nursery.start_soon(produce)


def without_any_io(path, nbytes, options):
    tuning = sb.Tuning(workers=WORKERS)
    print(f"Staging with reads, checksums and copies off (no GPU), {WORKERS} workers, {nbytes / 1e9:.2f} GB:")
    ours, hops = interleaved(
        {
            "streamblob": lambda: sb.sync.load(path, device="cuda:0", verify="off", tuning=tuning),
            "one thread hop for each 4 MiB": lambda: trio.run(hop_for_each_buffer, nbytes),
        },
        options.rounds,
    ).values()
    print(f"caps: streamblob {nbytes / ours / 1e9:.0f} GB/s, the hops {nbytes / hops / 1e9:.0f} GB/s")
    verdict("against one thread hop for each 4 MiB", hops / ours, at_least=5)


def staging_bytes(path, pinned):
    # The worst case: a large machine, and copies so slow that every buffer allowed is made.
    with (
        mock.patch("streamblob._tuning.usable_cores", lambda: 256),
        mock.patch.object(idle.Event, "done", False),
    ):
        sb.sync.load(path, device="cuda:0")
    assert pinned.peak, "nothing was pinned, so the count is broken"
    verdict("pinned for staging, by default on 256 cores", pinned.peak / MIB, at_most=128, unit=" MiB")


def main():
    options = arguments(__doc__)
    pinned = idle.install_cupy()
    with scratch(options) as folder:
        without_copies(folder / "real", options)
        path = folder / "unread.safetensors"
        with idle.unread_model(path, llama_shapes(int(8e9 * options.scale))) as nbytes:
            without_any_io(path, nbytes, options)
            staging_bytes(path, pinned)


if __name__ == "__main__":
    main()
