"""Many loads and saves at once, a third cancelled and a third failing. Nothing may be left behind.

Runs under trio and then asyncio. With --device cuda, pinned bytes are watched too.
"""

import argparse
import ctypes
import gc
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import anyio
import numpy as np

import streamblob as sb
from streamblob._devices.staging import KEPT

MEMORY_SLACK_MIB = 32
# trio keeps an idle worker thread for ten seconds.
IDLE_SECONDS = 12


class Soak:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        generator = np.random.default_rng(0)
        self.tensors = {f"w{n}": generator.integers(0, 255, 1 << (10 + n), np.uint8) for n in range(13)}
        self.outcomes = Counter()
        sb.sync.save(folder / "good", self.tensors, max_shard_size="2MB")
        sb.sync.save(folder / "bad.sblob", self.tensors)
        damaged = bytearray((folder / "bad.sblob").read_bytes())
        damaged[len(damaged) // 2] ^= 1
        (folder / "bad.sblob").write_bytes(damaged)

    def compare(self, name, array):
        assert (array.get() if hasattr(array, "get") else array).tobytes() == self.tensors[name].tobytes()

    async def load(self, source, slot):
        for name, array in (await sb.load(source, device=self.device)).items():
            self.compare(name, array)

    async def stream(self, source, slot):
        async with sb.stream(source, device=self.device) as blobs:
            async for blob in blobs:
                self.compare(blob.name, blob.array)

    async def load_into(self, source, slot):
        targets = {name: np.empty_like(tensor) for name, tensor in self.tensors.items()}
        await sb.load_into(source, targets)
        for name, array in targets.items():
            self.compare(name, array)

    async def convert(self, source, slot):
        await sb.convert(source, self.folder / f"converted{slot % 4}", max_shard_size="3MB")

    async def save(self, source, slot):
        refused = {"lock": threading.Lock()} if source.suffix else {}
        await sb.save(self.folder / f"saved{slot % 4}.sblob", self.tensors | refused)

    async def worker(self, slot, numbers):
        for number in numbers:
            chance = random.Random(number)
            call = chance.choice([self.load, self.stream, self.load_into, self.convert, self.save])
            fate = ("succeeds", "is cancelled", "fails")[number % 3]
            outcome = "cancelled"
            with anyio.move_on_after(chance.random() ** 2 * 0.05 if fate == "is cancelled" else None):
                try:
                    await call(self.folder / ("bad.sblob" if fate == "fails" else "good"), slot)
                    outcome = "succeeded"
                except (sb.ChecksumError, sb.FormatError):
                    outcome = "failed"
            assert (outcome == "failed") == (fate == "fails"), (call.__name__, fate, outcome)
            self.outcomes[outcome] += 1

    async def run(self, calls, at_once):
        numbers = iter(range(calls))
        async with anyio.create_task_group() as group:
            for slot in range(at_once):
                group.start_soon(self.worker, slot, numbers)


def at_rest():
    time.sleep(IDLE_SECONDS)
    gc.collect()
    # Memory that malloc keeps for reuse is not a leak.
    ctypes.CDLL(None).malloc_trim(0)
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "memory MiB": pages * os.sysconf("SC_PAGE_SIZE") >> 20,
        "pinned MiB": sum(len(buffer.view) for buffer in KEPT.buffers) >> 20,
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000, help="under each event loop")
    parser.add_argument("--at-once", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        soak = Soak(folder := Path(name), options.device)
        for backend in ("trio", "asyncio"):
            anyio.run(soak.run, 3 * options.at_once, options.at_once, backend=backend)
        print("before:", before := at_rest())
        for backend in ("trio", "asyncio"):
            soak.outcomes.clear()
            anyio.run(soak.run, options.calls, options.at_once, backend=backend)
            print(f"{backend}: {dict(soak.outcomes)}")
        for written in [*folder.glob("converted*/*.json"), *folder.glob("saved*")]:
            anyio.run(soak.load, written, 0)
        leavings = list(folder.rglob(".streamblob-*"))
        print("after: ", after := at_rest(), "temporary files:", len(leavings))
    before["memory MiB"] += MEMORY_SLACK_MIB
    before["pinned MiB"] = 128
    sys.exit(bool(leavings) or any(after[key] > before[key] for key in before))


if __name__ == "__main__":
    main()
