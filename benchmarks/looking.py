"""`stats`, `diff` and `fingerprint` against `verify`, for each byte read, and their memory."""

from functools import partial

import ml_dtypes
import numpy as np
from cases import MIB, arguments, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import growth_mib, in_fresh_process, interleaved, set_cache

COLUMNS = 4096


def write_pair(folder, nbytes, dtype):
    """Two models in which every tensor differs. Half of each is one tensor, too large to hold."""
    rows = int(nbytes) // 2 // COLUMNS // np.dtype(dtype).itemsize
    for seed, name in enumerate("ab"):
        block = np.random.default_rng(seed).standard_normal((2048, COLUMNS), np.float32).astype(dtype)
        with sb.sync.create(folder / f"{name}.sblob") as writer:
            writer.write("embedding", np.resize(block, (rows, COLUMNS)))
            for number in range(rows // len(block)):
                writer.write(f"layers.{number}.weight", block.copy())


def stats(a, b):
    with sb.sync.open(a) as checkpoint:
        return checkpoint.stats()


def fingerprint(a, b):
    with sb.sync.open(a) as checkpoint:
        return checkpoint.fingerprint()


def diff(a, b):
    assert not sb.sync.diff(a, b).unchanged


def growth(name, a, b):
    return growth_mib(partial({"stats": stats, "diff": diff}[name], a, b))


def compare(a, b, rounds, cache):
    rivals = {
        "verify": lambda a, b: sb.sync.verify(a),
        "stats": stats,
        "diff": diff,
        "fingerprint": fingerprint,
    }
    seconds = interleaved(
        {name: partial(call, a, b) for name, call in rivals.items()},
        rounds,
        partial(set_cache, [str(a), str(b)], cache),
    )
    verdict(f"{cache}, stats against verify", seconds["verify"] / seconds["stats"], at_least=0.5)
    verdict(f"{cache}, diff against verify of both", 2 * seconds["verify"] / seconds["diff"], at_least=0.5)
    print(f"       fingerprint against verify: {seconds['verify'] / seconds['fingerprint']:.2f}x (no target)")


def main():
    options = arguments(__doc__)
    with scratch(options) as folder:
        in_fresh_process(write_pair, folder, options.scale * 1024 * MIB, ml_dtypes.bfloat16)
        a, b = folder / "a.sblob", folder / "b.sblob"
        print(f"bfloat16, {a.stat().st_size / MIB:.0f} MiB each")
        for cache in ("warm", "cold"):
            compare(a, b, options.rounds, cache)
        for name in ("stats", "diff"):
            verdict(f"memory of {name}", in_fresh_process(growth, name, a, b), at_most=400, unit=" MiB")


if __name__ == "__main__":
    main()
