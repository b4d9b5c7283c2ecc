"""The specification is enough to read a delta and to write one, and a stored delta opens for ever."""

from pathlib import Path

import numpy as np
import pytest

import streamblob as sb
from tests.formats.fuzzing import Pipe
from tests.saving.spec_reader import read_delta
from tests.support import assert_same

from .crafting import sparse, with_payload
from .steps import copied, stepped, weights

GOLDEN = Path(__file__).parents[1] / "saving" / "golden" / "delta"


def stored(values):
    return {name: array.tobytes("A") for name, array in values.items()}


def golden_steps():
    """Sparse blocks of each width with every list, an unchanged tensor, and whole ones of each encoding."""
    counts = np.arange(600)
    old = {kind: (counts * 7919).astype(kind) for kind in ("uint8", "int16", "int32", "int64")}
    old |= {"same": counts.astype("float16"), "raw": counts[:9], "removed": counts[:2]}
    new = copied(old)
    for kind in ("uint8", "int16", "int32", "int64"):
        new[kind][3::25] += ((-2) ** np.arange(24) + np.arange(24) % 2).astype(kind)
    del new["removed"]
    return old, new | {
        "raw": counts[:9] * 5,
        "zeros": np.zeros(500),
        "tiered": (counts % 50 + 1).astype("f4"),
    }


def test_the_golden_delta():
    old, new = golden_steps()
    assert_same(loaded := sb.sync.load(GOLDEN / "delta.sblob"), new)
    read = read_delta((GOLDEN / "delta.sblob").read_bytes(), stored(old))
    assert (read["tensors"], read["base"]) == (stored(new), ["base.sblob"])
    assert read["metadata"] == loaded.metadata == {"step": 2}


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.4])
def test_the_specification_is_enough_to_read_what_is_written(share):
    old = weights(rows=330 if share < 0.01 else 5)
    sb.sync.save(file := Pipe(), new := stepped(old, 1, share), base=old)
    assert read_delta(file.getvalue(), stored(old))["tensors"] == stored(new)


def test_lists_that_another_writer_chose_are_read():
    old, new = ({"w": np.zeros(999, np.int16)} for _ in range(2))
    new["w"][[0, 5, 998]], new["w"][100:140] = [4, -1, -9], 2**14
    lists = [
        (0, 3, [(0, 6), (5, 1)]),
        (9, 1, []),
        (19, 6, [(998, 7)]),
        (2, 23, [(at, 2 * (2**14 - 38)) for at in range(100, 140)]),
    ]
    sb.sync.save(file := Pipe(), new, base=old)
    sb.sync.update(with_payload(file.getvalue(), sparse(lists, 999)), old)
    assert_same(old, new)
