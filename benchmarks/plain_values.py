"""Saving and loading a million plain values, beside pickle; and how soon what passes a limit is refused."""

import contextlib
import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
from cases import arguments, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import interleaved

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.formats import past_limits


def compare(folder, values, rounds):
    rivals = {"pickle": lambda: pickle.loads(pickle.dumps(values))}
    for path in (folder / "values.sblob", folder / "values.pt"):
        sb.sync.save(path, values)
        rivals[f"save {path.suffix}"] = partial(sb.sync.save, path, values)
        rivals[f"load {path.suffix}"] = lambda path=path: sb.sync.load(path).tree()
    interleaved(rivals, rounds)


def speed(folder, options):
    for kind, (item, each, _, _) in past_limits.ITEMS.items():
        count = int(options.scale * 1_000_000) // each
        print(f"{count} {kind}:")
        compare(folder, list(map(item, range(count))), options.rounds)


def time_refusal(what, rounds, call, *args):
    def refused():
        with contextlib.suppress(sb.FormatError):
            call(*args)
            raise AssertionError(f"{what} was not refused")

    verdict(f"{what} is refused in", interleaved({what: refused}, rounds)[what], at_most=2, unit=" s")


def refused_files(folder, options):
    for name, (parts, _) in (past_limits.PAST | past_limits.LARGE).items():
        time_refusal(name, options.rounds, sb.sync.load, past_limits.holed(folder / name, *parts()))
        (folder / name).unlink()
    last = past_limits.chain_of(folder, past_limits.CHAIN + 1)
    time_refusal("a long chain of deltas", options.rounds, sb.sync.load, last)


def refused_saves(folder, options):
    for kind, (item, *counts, _) in past_limits.ITEMS.items():
        for suffix, each in zip((".sblob", ".pt"), counts, strict=True):
            values = list(map(item, range(past_limits.TOO_MANY // each)))
            time_refusal(
                f"a save of {kind} as {suffix}", options.rounds, sb.sync.save, folder / f"a{suffix}", values
            )

    def save_step():
        with sb.sync.series(folder / "run") as run:
            run.save(1, {"w": np.ones(2)}, metrics={"note": "x" * past_limits.STEP_LIST})

    time_refusal("a long list of steps", options.rounds, save_step)


def main():
    options = arguments(__doc__, [speed, refused_files, refused_saves])
    with scratch(options) as folder:
        for case in options.cases:
            case(folder, options)


if __name__ == "__main__":
    main()
