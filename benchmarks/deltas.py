"""Deltas of real AdamW steps of SmolLM2-135M-Instruct: their size, and making, applying and loading them.

Training the steps takes minutes, so they are kept under --dir, or the temporary folder, for the next run.
"""

import itertools
import os
import random
import tempfile
from pathlib import Path

import numpy as np
from cases import arguments, scratch, verdict
from server import serving

import streamblob as sb
from streamblob.bench.harness import interleaved, set_cache

MOST_BYTES = {1e-6: 2.0, 2e-5: 1.3}
CHAIN = 10
LINK = 200e6


def steps_at(rate, options):
    kept = Path(options.dir or tempfile.gettempdir()) / "adamw"
    paths = [kept / f"{rate:g}-{number}.safetensors" for number in range(CHAIN + 1)]
    if not paths[-1].exists():
        from adamw_steps import snapshots

        kept.mkdir(exist_ok=True)
        for path, weights in zip(paths, snapshots(rate, len(paths)), strict=True):
            sb.sync.save(path, weights)
    return paths


def bits(weights):
    return [array.reshape(-1).view(np.uint16) for array in weights.values()]


def changed(old, new):
    return sum(map(np.count_nonzero, map(np.not_equal, bits(old), bits(new))))


class Run:
    """Step 0 whole, a delta for each later one, and the last whole as well."""

    def __init__(self, rate, folder, options):
        self.rate, self.folder, self.rounds = rate, folder, options.rounds
        self.deltas = [folder / f"{number}.sblob" for number in range(CHAIN + 1)]
        self.paths, self.full, self.changes = steps_at(rate, options), folder / "full.sblob", 0
        self.new = sb.sync.load(self.paths[0])
        sb.sync.save(self.deltas[0], self.new)
        for path, (base, delta) in zip(self.paths[1:], itertools.pairwise(self.deltas), strict=True):
            self.old, self.new = self.new, sb.sync.load(path)
            sb.sync.save(delta, self.new, base=self.old, base_name=base.name)
            self.changes += changed(self.old, self.new)
        sb.sync.save(self.full, self.new)

    def warm(self):
        set_cache([str(path) for path in (*self.deltas, self.full)], "warm")


def size(run):
    print(f"  {run.changes / CHAIN / sum(map(len, bits(run.new))):.2%} of the values change in a step")
    nbytes = sum(path.stat().st_size for path in run.deltas[1:])
    verdict("bytes for each changed value", nbytes / run.changes, at_most=MOST_BYTES[run.rate], unit="")


def making(run):
    path = run.folder / "timed.sblob"
    rivals = {
        "a full save": lambda: sb.sync.save(path, run.new),
        "a delta": lambda: sb.sync.save(path, run.new, base=run.old),
    }
    seconds = interleaved(rivals, run.rounds, before=lambda: (path.unlink(missing_ok=True), os.sync()))
    verdict("making a delta", seconds["a full save"] / seconds["a delta"], at_least=3)


def updating(run):
    memory = sb.sync.snapshot(dict(run.old))
    with serving(run.folder, LINK) as served:
        for where, root, least in (("warm", run.folder, 1), ("from HTTP", f"{served.url}/fast", 10)):
            rivals = {
                "load_into": lambda root=root: sb.sync.load_into(f"{root}/{run.full.name}", memory),
                "update": lambda root=root: sb.sync.update(f"{root}/{run.deltas[-1].name}", memory),
            }
            seconds = interleaved(
                rivals, run.rounds, lambda: (run.warm(), sb.sync.load_into(run.old, memory))
            )
            verdict(f"update, {where}", seconds["load_into"] / seconds["update"], at_least=least)


def loading(run):
    assert not changed(sb.sync.load(run.deltas[-1]), run.new)
    rivals = {"a full file": lambda: sb.sync.load(run.full), "a chain": lambda: sb.sync.load(run.deltas[-1])}
    seconds = interleaved(rivals, run.rounds, run.warm)
    verdict(f"loading a chain of {CHAIN}", seconds["a full file"] / seconds["a chain"], at_least=0.5)


def following(run):
    """Through the steps and back again and again. Before every third delta comes one that must do nothing."""
    ring = [path.read_bytes() for path in run.deltas[1:]]
    for base, path in itertools.pairwise(reversed(run.paths)):
        sb.sync.convert(path, run.folder / "back.sblob", base=base)
        ring.append((run.folder / "back.sblob").read_bytes())
    memory, chance, harmless = sb.sync.load(run.paths[0]), random.Random(0), 0
    for number in range(1000):
        due = ring[number % len(ring)]
        (damaged := bytearray(due))[chance.randrange(len(due))] ^= 1
        # An even number ahead, past a turn, lies a delta that does fit the memory.
        mishaps = {3: damaged, 6: ring[(number - 1) % len(ring)], 8: ring[(number + 3) % len(ring)]}
        if mishap := mishaps.get(number % 9):
            try:
                harmless += sb.sync.update(mishap, memory).already_applied
            except (sb.ChecksumError, sb.FormatError):
                harmless += 1
        sb.sync.update(due, memory)
    wrong = changed(memory, sb.sync.load(run.paths[0]))
    verdict(f"wrong values after 1,000 updates and {harmless} that did nothing", wrong, at_most=0, unit="")


if __name__ == "__main__":
    options = arguments(__doc__, [size, making, updating, loading, following])
    for rate in MOST_BYTES:
        print(f"At the rate {rate:g}")
        with scratch(options) as folder:
            run = Run(rate, folder, options)
            for case in options.cases:
                case(run)
