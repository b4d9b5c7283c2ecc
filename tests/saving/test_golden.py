"""Files of version 1, which must open for ever. Add files for what is new; never write these again."""

import argparse
import collections
import dataclasses
import datetime
import enum
import struct
import types
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import streamblob as sb
from tests.saving.spec_reader import check_safetensors, check_table, read_sblob
from tests.saving.support import assert_equal_trees
from tests.support import assert_same

GOLDEN = Path(__file__).parent / "golden"
MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6)
IMAGE = np.arange(24, dtype=np.int16).reshape(1, 3, 4, 2).transpose(0, 3, 1, 2)
FLAT = {"matrix": MATRIX, "bytes": np.arange(5, dtype=np.uint8), "none": np.zeros((0, 2), np.int64)}
METADATA = {"note": "golden", "step": 7}
PLAIN = [None, True, "é😀", 3, -0.5, -(2**70), float("-inf"), 1 - 2j, b"\0\xff", bytearray(b"ab")]
PLAIN += [(1, [2]), {3}, frozenset({4}), {5: "int", (6, "7"): "tuple"}, collections.Counter(a=2)]
PLAIN += [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])]
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int


def everything():
    model = collections.OrderedDict(embed=MATRIX, image=IMAGE, head=MATRIX)
    model._metadata = {"": {"version": 1}}
    return {
        "model": model,
        "tensors": [np.array(1.5, ml_dtypes.bfloat16), FLAT["none"]],
        "plain": PLAIN,
        "scalar": np.float16(2),
        "unknown": sb.Placeholder("golden.Unknown", (1,), {"a": 2}),
        "classes": [Colour.RED, Pair(1, 2), Point(3)],
        "python": [
            *(Path("a/b"), range(1, 9, 2), slice(None, 2), collections.deque([1], 2)),
            *(argparse.Namespace(a=1), types.SimpleNamespace(b=2)),
            *(datetime.date(2000, 1, 2), datetime.datetime(2000, 1, 2, 3), datetime.timedelta(1, 2, 3)),
        ],
        "frameworks": [np.dtype("int8"), torch.float16, torch.device("cuda:1"), torch.Size([2])],
    }


def share(rank):
    view = sb.DistTensorView((4, 6), grid=(2,), coordinate=(rank,), split=(None, 0), layout="cyclic")
    view.local_data = MATRIX[view.index]
    return {"matrix": view}


@pytest.mark.parametrize("name", ["everything.sblob", "piped.sblob"])
def test_every_kind_of_value(name):
    loaded = sb.sync.load(GOLDEN / name, verify="require")
    assert_equal_trees(loaded.tree(), everything())
    assert loaded.metadata == METADATA and loaded.tree()["model"]._metadata == {"": {"version": 1}}
    assert loaded["model.embed"] is loaded["model.head"]
    assert loaded["model.image"].strides[1:] == IMAGE.strides[1:]
    assert sb.sync.verify(GOLDEN / name).verified


def test_the_parts_of_two_ranks():
    assert_same(sb.sync.load([GOLDEN / "rank-0.sblob", GOLDEN / "rank-1.sblob"]), {"matrix": MATRIX})
    with pytest.raises(sb.FormatError, match="all the ranks"):
        sb.sync.load(GOLDEN / "rank-1.sblob")


@pytest.mark.parametrize("name", ["inside.safetensors", "beside.safetensors", "shards"])
def test_tables_and_shards(name):
    loaded = sb.sync.load(GOLDEN / name, verify="require")
    assert_same(loaded, FLAT)
    assert loaded.metadata == {"note": "golden"}
    assert sb.sync.verify(GOLDEN / name).verified


def test_the_same_values_still_give_the_same_bytes(tmp_path):
    sb.sync.save(tmp_path / "everything.sblob", everything(), metadata=METADATA, chunk_size=32)
    sb.sync.save(tmp_path / "rank-1.sblob", share(1))
    sb.sync.save(tmp_path / "inside.safetensors", FLAT, metadata={"note": "golden"}, chunk_size=32)
    (tmp_path / "beside.safetensors").write_bytes((GOLDEN / "beside.safetensors").read_bytes())
    sb.sync.seal(tmp_path / "beside.safetensors")
    assert len(list(tmp_path.iterdir())) == 5
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (GOLDEN / path.name).read_bytes(), path.name


@pytest.mark.parametrize("name", ["everything.sblob", "piped.sblob"])
def test_the_specification_is_enough_to_read_a_file(name):
    read = read_sblob((GOLDEN / name).read_bytes())
    tensors, tree = read["tensors"], read["tree"]
    assert (read["metadata"], read["save_id"], tree["plain"]) == (METADATA, bytes(16), PLAIN)
    assert tree["model"] == {key: ("tensor", f"model.{key}") for key in ("embed", "image", "head")}
    assert tree["scalar"] == ("scalar", "float16", struct.pack("<e", 2))
    assert tree["unknown"] == ("object", "golden.Unknown", [1], {"a": 2})
    assert tree["python"][1] == ("object", "python.range", [], [1, 9, 2])
    assert tree["classes"][0] == ("object", f"enum:{__name__}:Colour", [], "RED")
    assert tensors["model.head"]["data"] == MATRIX.tobytes()
    assert (tensors["model.image"]["data"], tensors["model.image"]["shape"]) == (
        IMAGE.tobytes(),
        [1, 2, 3, 4],
    )


def test_the_specification_is_enough_to_place_a_part():
    part = read_sblob((GOLDEN / "rank-1.sblob").read_bytes())["tensors"]["matrix"]
    assert part["part_of"] == {"shape": [4, 6], "start": [0, 1], "step": [1, 2]}
    assert part["data"] == MATRIX[:, 1::2].tobytes()


def test_the_specification_is_enough_to_check_a_table():
    inside = check_safetensors((GOLDEN / "inside.safetensors").read_bytes())
    assert inside[0][1] and inside[1:] == [(32, False)] * 3 + [(5, False)]
    text = (GOLDEN / "beside.safetensors.crc32").read_text().strip()
    beside = check_table(text, (GOLDEN / "beside.safetensors").read_bytes())
    assert beside[0][1] and beside[1:] == [(96, False), (5, False)]
    assert_same(safetensors.numpy.load_file(GOLDEN / "inside.safetensors"), FLAT)


def test_later_versions_ask_for_a_newer_streamblob(tmp_path):
    file = bytearray((GOLDEN / "everything.sblob").read_bytes())
    file[8] = 3
    file[36:40] = struct.pack("<I", zlib.crc32(file[:36]))
    with pytest.raises(sb.FormatError, match="version 3 needs a newer"):
        sb.sync.load(bytes(file))
    (tmp_path / "a.safetensors").write_bytes((GOLDEN / "beside.safetensors").read_bytes())
    body = "streamblob-crc32 2 AAAA"
    (tmp_path / "a.safetensors.crc32").write_text(f"{body} {zlib.crc32(body.encode()):08x}\n")
    with pytest.raises(sb.FormatError, match="version 2 needs a newer"):
        sb.sync.load(tmp_path / "a.safetensors")
