"""Weights that change as a trainer's do, and chains of deltas made of them."""

import ml_dtypes
import numpy as np

import streamblob as sb

BLOCK = 512 << 10


def weights(seed=0, rows=700):
    """With the default `rows`, "large" has two blocks and a part of a third."""
    chance = np.random.default_rng(seed)
    return {
        "large": (chance.standard_normal((rows, 801)) * 0.02).astype(ml_dtypes.bfloat16),
        "wide": chance.standard_normal((30, 17)).astype(np.float32),
        "columns": np.asfortranarray(chance.standard_normal((40, 9)).astype(np.float16)),
        "bytes": chance.integers(0, 256, 333, np.uint8),
        "long": chance.integers(0, 1 << 60, 99),
        "frozen": chance.standard_normal(64).astype(np.float32),
        "scalar": np.array(3, np.int16),
        "empty": np.zeros((0, 3), np.float32),
    }


def words(array):
    """A view of its memory as unsigned integers."""
    return array.reshape(-1, order="A").view(f"u{array.itemsize}")


def stepped(values, seed, share=0.03):
    """Most changes are of one unit in the last place, and a few are of any size."""
    chance, stepped = np.random.default_rng(seed), {name: each.copy("K") for name, each in values.items()}
    for name, array in stepped.items():
        if name != "frozen" and array.size:
            at = chance.integers(0, array.size, max(1, int(share * array.size)))
            steps = np.minimum(chance.random(len(at)) ** -chance.choice([1, 1, 1, 9], len(at)), 2.0**62)
            bits = words(array)
            bits[at] += (steps.astype(np.int64) * chance.choice([-1, 1], len(at))).astype(bits.dtype)
    return stepped


def copied(values):
    return {name: each.copy("K") for name, each in values.items()}


def save_chain(folder, count, first=None, root="0.sblob", **options):
    """The path and the values of each step, the whole one first."""
    steps = [(folder / root, weights() if first is None else first)]
    sb.sync.save(*steps[0])
    for number in range(1, count + 1):
        steps.append((folder / f"{number}.sblob", stepped(steps[-1][1], number)))
        sb.sync.save(*steps[-1], base=steps[-2][0], **options)
    return steps
