"""The longest that the caller's event loop goes without a turn during a 2 GiB load."""

import asyncio
import statistics
import time

import trio
from harness import MIB, arguments, scratch, verdict

import streamblob as sb
from streamblob.bench.machine import warm_memory
from streamblob.bench.model import write_model

TICK = 0.001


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


async def under_trio(folder):
    heart = Heartbeat()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(heart.run, trio.sleep)
        weights = await sb.load(folder, verify="require")
        heart.beat()
        nursery.cancel_scope.cancel()
        # Taken now, because freeing the weights is no part of the load.
        return heart.longest, len(weights)


async def under_asyncio(folder):
    heart = Heartbeat()
    beating = asyncio.create_task(heart.run(asyncio.sleep))
    weights = await sb.load(folder, verify="require")
    heart.beat()
    beating.cancel()
    return heart.longest, len(weights)


def main():
    options = arguments(__doc__)
    gaps = {"trio": [], "asyncio": []}
    with scratch(options) as folder:
        nbytes = write_model(folder, int(2048 * MIB * options.scale)).bytes_delivered
        for _ in range(options.rounds):
            warm_memory(nbytes)
            gaps["trio"].append(trio.run(under_trio, folder)[0] * 1000)
            gaps["asyncio"].append(asyncio.run(under_asyncio(folder))[0] * 1000)
    print(f"A task that wakes every millisecond, during a verified load of {nbytes / 1e9:.2f} GB:")
    for loop, longest in gaps.items():
        print(f"  {loop}: the median load's longest gap is {statistics.median(longest):.1f} ms")
        verdict(f"{loop}, the longest gap in {options.rounds} loads", max(longest), at_most=50, unit=" ms")


if __name__ == "__main__":
    main()
