"""The longest that the caller's event loop goes without a turn during a 2 GiB load.

Bare threads doing the same reads show the gaps that the machine causes whenever its cores are busy.
"""

import asyncio
import statistics
import time
from functools import partial

import trio
from cases import MIB, arguments, scratch, verdict

import streamblob as sb
from streamblob._tuning import Sizes
from streamblob.bench.limits import read_files
from streamblob.bench.machine import warm_memory
from streamblob.bench.model import write_model

TICK = 0.001
BARE = "asyncio, beside bare threads"


class Heartbeat:
    def __init__(self):
        self.longest = 0.0
        self._last = time.perf_counter()

    def beat(self):
        now = time.perf_counter()
        self.longest, self._last = max(self.longest, now - self._last), now

    async def run(self, sleep):
        while True:
            await sleep(TICK)
            self.beat()


async def under_trio(load):
    heart = Heartbeat()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(heart.run, trio.sleep)
        weights = await load()
        heart.beat()
        nursery.cancel_scope.cancel()
        # Taken now, because freeing the weights is no part of the load.
        return heart.longest, len(weights)


async def under_asyncio(load):
    heart = Heartbeat()
    beating = asyncio.create_task(heart.run(asyncio.sleep))
    weights = await load()
    heart.beat()
    beating.cancel()
    return heart.longest, len(weights)


def main():
    options = arguments(__doc__)
    gaps = {"trio": [], "asyncio": [], BARE: []}
    with scratch(options) as folder:
        nbytes = write_model(folder, int(2048 * MIB * options.scale)).bytes_delivered
        files = sorted(map(str, folder.glob("*.safetensors")))
        load = partial(sb.load, folder, verify="require")
        bare = partial(asyncio.to_thread, read_files, files, Sizes.of(None).workers, checksum=True, keep=True)
        for _ in range(options.rounds):
            warm_memory(nbytes)
            gaps["trio"].append(trio.run(under_trio, load)[0] * 1000)
            gaps["asyncio"].append(asyncio.run(under_asyncio(load))[0] * 1000)
            gaps[BARE].append(asyncio.run(under_asyncio(bare))[0] * 1000)
    print(f"A task that wakes every millisecond, during a verified load of {nbytes / 1e9:.2f} GB:")
    for loop, longest in gaps.items():
        print(f"  {loop}: longest gap {statistics.median(longest):.1f} ms, at worst {max(longest):.1f}")
    for loop in ("trio", "asyncio"):
        verdict(f"{loop}, the longest gap in {options.rounds} loads", max(gaps[loop]), at_most=50, unit=" ms")


if __name__ == "__main__":
    main()
