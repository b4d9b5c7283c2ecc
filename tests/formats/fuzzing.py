"""Mutations of valid files. Some mend the checksums afterwards, so that the parser behind them is reached."""

import argparse
import collections
import io
import json
import random
import re
import struct
import warnings
import zipfile
import zlib
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import torch

import streamblob as sb
from tests.deltas import crafting, steps
from tests.formats.test_conformance import CASES
from tests.formats.test_numpy import written
from tests.formats.test_odd_parts import Net, records, scripted, tar_of
from tests.formats.test_pytorch import saved
from tests.formats.test_rebuild import odd_tensors
from tests.saving.packing_support import file_of, packed_payload, weights_of_every_kind
from tests.support import assert_same

EDGES = [0, 1, 2, 127, 255, 2**15, 2**16 - 1, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
JSON_VALUES = [
    b"null",
    b"true",
    b"-1",
    b"1.5",
    b"1e400",
    b'""',
    b'"x"',
    b"[]",
    b"{}",
    b"[[]]",
    b"[0]",
    b'{"a":1}',
]
JSON_VALUES += [str(edge).encode() for edge in EDGES]
JSON_TOKEN = re.compile(rb'"[^"]*"|-?\d+|\[[^\[\]]*\]|\{[^{}]*\}')
RECORD = struct.Struct("<IHHIIQ")
PREAMBLE_BYTES = 40
INDEX, END = 3, 4


def corpus(folder):
    """Valid files as (name, format, bytes)."""
    for case in CASES:
        case.write(folder / case.file, case.tensors)
        yield case.file, case.named, (folder / case.file).read_bytes()
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2), torch.nn.BatchNorm2d(2))
    base = torch.arange(12.0)
    state = {
        "model": model.to(memory_format=torch.channels_last).state_dict(),
        "views": [base, base, base[2:9:3], base[:1].expand(3, 2)],
        7: (None, 2**70, float("inf"), b"x", {1}, np.float32(2), torch.bfloat16, collections.Counter("ab")),
    }
    torch.save(state, folder / "state.pt")
    share = sb.DistTensorView((2, 3), np.zeros((2, 3)), grid=(1,), coordinate=(0,), split=(0,))
    sb.sync.save(folder / "state.sblob", state | {"share": share}, metadata={"a": [1]})
    sb.sync.save(folder / "packed.sblob", weights_of_every_kind(rows=5), compress=True)
    for name in ("state.pt", "state.sblob", "packed.sblob"):
        yield name, None, (folder / name).read_bytes()
    with warnings.catch_warnings(action="ignore"):
        objects = [argparse.Namespace(out=Path("a"), at=datetime.now(UTC)), np.random.default_rng(0), model]
        yield "objects.pt", None, saved([objects, odd_tensors()])
        yield "script.pt", None, scripted(torch.jit.trace(Net().eval(), torch.ones(3, 2)))
        yield "records.npz", None, written(np.savez, t=records("C"), none=None)
    yield (
        "model.nemo",
        None,
        tar_of({"./config.yaml": b"a: 1", "./model_weights.ckpt": saved(state["views"])}),
    )


def mutate_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        # Headers are at the ends.
        near = int(chance.expovariate(1 / 100))
        at = chance.choice([near, -1 - near, chance.getrandbits(30)]) % (len(data) or 1)
        width = chance.choice([1, 2, 4, 8])
        other = chance.randrange(len(data) + 1)
        data[at : at + chance.choice([width] * 6 + [0, 50])] = chance.choice(
            [
                (chance.choice(EDGES) % 256**width).to_bytes(width, "little"),
                bytes(byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1])
                + data[at + 1 : at + width],
                chance.randbytes(width),
                data[other : other + width],
            ]
        )
    return bytes(data)


def mutate_json(text, chance):
    start = chance.randrange(len(text))
    token = JSON_TOKEN.search(text, start) or JSON_TOKEN.search(text)
    value = chance.choice([chance.choice(JSON_VALUES), chance.choice(JSON_TOKEN.findall(text))])
    mutated = text[: token.start()] + value + text[token.end() :]
    try:
        json.loads(mutated)
    except ValueError:
        return mutate_json(text, chance) if chance.random() < 0.9 else mutated
    return mutated


def mutate_safetensors(data, chance):
    end = 8 + int.from_bytes(data[:8], "little")
    header = mutate_json(data[8:end], chance)
    return len(header).to_bytes(8, "little") + header + data[end:]


def mutate_zip(data, chance):
    rezipped = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(rezipped, "w") as target:
        chosen = chance.choice([source.infolist()[0], chance.choice(source.infolist())])
        for member in source.infolist():
            content = source.read(member)
            if member is chosen:
                content = (mutate_json if member.filename.endswith(".json") else mutate_bytes)(
                    content, chance
                )
            target.writestr(member.filename, content, member.compress_type)
    return rezipped.getvalue()


def with_sblob_index(data, change):
    """The file with another index, and checksums that pass."""

    def record(kind, payload, position):
        rest = RECORD.pack(0, kind, 0, len(payload), len(payload), position)[4:] + payload
        return zlib.crc32(rest).to_bytes(4, "little") + rest

    index_at = int.from_bytes(data[-8:], "little")
    index = change(data[index_at + RECORD.size : -RECORD.size - 8])
    body = data[PREAMBLE_BYTES:index_at] + record(INDEX, index, index_at)
    body += record(END, data[-8:], PREAMBLE_BYTES + len(body))
    preamble = data[:12] + bytes(8) + data[20:36]
    return preamble + zlib.crc32(preamble).to_bytes(4, "little") + body


def altered_record(chance):
    """A file of one packed record, which is malformed or not what its tensor needs, under valid checksums."""
    dtype = chance.choice(["float32", "float16", "uint8"])
    values = np.random.default_rng(chance.randrange(9)).exponential(3, 1500).round().astype(dtype)
    payload = mutate_bytes(packed_payload(values), chance)
    count = chance.choice([1500] * 5 + [1499, 1501, 750, 3000])
    described = {"names": ["x"], "dtype": dtype, "shape": [count]}
    return file_of(described, chance.choice([1, 1, 1, 2]), count * values.itemsize, payload)


def mutate(name, data, seed):
    chance = random.Random(f"{name} {seed}")
    if name == "packed.sblob" and chance.random() < 0.5:
        return altered_record(chance)
    if chance.random() < 0.5:
        if name.endswith(".sblob"):
            return with_sblob_index(data, lambda index: mutate_json(index, chance))
        if name.endswith(".safetensors"):
            return mutate_safetensors(data, chance)
        if data.startswith(b"PK"):
            with suppress(zipfile.BadZipFile):  # Saved with its CRCs off.
                return mutate_zip(data, chance)
    return mutate_bytes(data, chance)


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def exercise(path, format_name, seed):
    """Anything but a result or a `StreamBlobError` escapes."""
    rebuild = seed % 3 > 0
    with suppress(sb.StreamBlobError), warnings.catch_warnings(action="ignore"):
        if seed % 4 == 0:
            target = "torch" if seed % 8 else "sblob"
            sb.sync.convert(path, io.BytesIO(), format=target, source_format=format_name, rebuild=rebuild)
        source = Pipe(path.read_bytes()) if seed % 4 == 1 else path
        weights = sb.sync.load(
            source, format=format_name, framework="torch" if seed % 4 == 2 else None, rebuild=rebuild
        )
        weights.tree(keep_numpy=rebuild), weights.extras
        if seed % 4 == 3:
            sb.sync.verify(path, format=format_name, finite=rebuild)


def altered_delta(data, chance):
    """Under valid checksums."""
    parts, text, what = crafting.Parts(data), None, chance.randrange(5)
    if what == 0:
        text = mutate_json(json.dumps(parts.index).encode(), chance)
    elif what == 1:
        chance.choice(parts.rows)[chance.randrange(5)] = chance.choice(EDGES) % 2**32
    elif what == 2:
        parts.base = json.loads(chance.choice(JSON_VALUES))
    else:
        record = chance.choice([record for record in parts.records if record])
        record[0] = mutate_bytes(record[0], chance)
    return parts.file(text)


def delta_trial(folder):
    """An update gives the new values or keeps the old, and writes nothing beside its targets."""
    old, path = steps.weights(rows=3), folder / "delta.sblob"
    new = steps.stepped(old, 1, 0.1) | {"long": old["long"] * 0}
    sb.sync.save(folder / "base.sblob", old)
    sb.sync.save(path, new, base=folder / "base.sblob", compress=True)
    data = path.read_bytes()

    def attempt(seed):
        path.write_bytes((altered_delta if seed % 5 else mutate_bytes)(data, random.Random(seed)))
        exercise(path, None, seed)
        memory, guarded = steps.copied(old), np.zeros((3, *old["large"].shape), old["large"].dtype)
        guarded[1], memory["large"] = old["large"], guarded[1]
        try:
            sb.sync.update(path, memory)
        except sb.StreamBlobError:
            assert_same(memory, old)
        else:
            assert_same(memory, new)
        assert not guarded[::2].view(np.uint8).any()

    return attempt


def trials(folder, samples=()):
    """For each valid file, by its name, a function that tries the mutation with some seed."""

    def attempt(name, format_name, data, seed):
        (folder / name).write_bytes(mutate(name, data, seed))
        exercise(folder / name, format_name, seed)

    files = [*corpus(folder), *((path.name, None, path.read_bytes()) for path in samples)]
    whole = {name: partial(attempt, name, format_name, data) for name, format_name, data in files}
    return whole | {"delta.sblob": delta_trial(folder)}
