"""Readers that follow docs/specification.md, and share nothing with streamblob."""

import json
import struct
import zlib

SIZES = {"bool": 1, "bfloat16": 2, "float4_e2m1fn_x2": 1}
ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"


def element_size(dtype):
    return SIZES.get(dtype) or int(dtype.split("_")[0].lstrip("abcdefghijklmnopqrstuvwxyz")) // 8


def from_base64(text):
    bits = "".join(f"{ALPHABET.index(letter):06b}" for letter in text.rstrip("="))
    return bytes(int(bits[at : at + 8], 2) for at in range(0, len(bits) - 7, 8))


def record_at(file, position, expected_kind, version=1, old=None):
    """The decoded payload, the head's fields that an index lists, and the end of a record."""
    crc, kind, encoding, length, size, own_position = struct.unpack_from("<IHHIIQ", file, position)
    start = position + 24
    if (version, kind) == (2, 2):
        start += -start % (4096 if encoding == 0 and length >= 1 << 20 else 64)
        assert not any(file[position + 24 : start])
    payload = file[start : start + length]
    assert zlib.crc32(file[position + 4 : start + length]) == crc
    assert (kind, own_position) == (expected_kind, position)
    if encoding == 3:
        assert kind == 6 and length < size
        payload = patched(old, payload)
    elif encoding:
        assert version == 2 and kind in (2, 6) and length < size <= 1 << 20
        payload = {1: from_tiers, 2: lambda payload, size: (payload * (size // length + 1))[:size]}[encoding](
            payload, size
        )
    assert len(payload) == size
    return payload, (length, crc, encoding, size), start + length


def from_tiers(payload, size):
    width, tiers, *fields = struct.unpack_from("<BB4B2x4I", payload)
    bits, escapes, count, at = fields[:tiers], fields[4 : 4 + tiers], size // width, 24

    def take(length, aligned=False):
        nonlocal at
        part, at = payload[at : at + length], at + length
        at += -at % 8 * aligned
        return part

    tables = [take(2**b - 1, aligned=tier == tiers - 1) for tier, b in enumerate(bits)]
    lows, signs = take(2 * count * (width == 4)), take(count * (width > 1), aligned=True)
    codes = []
    for b, length in zip(bits, [count, *escapes], strict=False):
        groups = list(struct.iter_unpack(f"<{b}Q", take(-(-length // 64) * 8 * b)))
        codes.append(
            [sum((word >> i % 64 & 1) << j for j, word in enumerate(groups[i // 64])) for i in range(length)]
        )
    symbols = take(escapes[-1])
    assert at == len(payload)
    for table, tier in zip(reversed(tables), reversed(codes), strict=True):
        escaped = iter(symbols)
        symbols = [table[code] if code < len(table) else next(escaped) for code in tier]
        assert next(escaped, None) is None
    if width == 1:
        return bytes(symbols)
    uppers = [
        struct.pack("<H", (sign & 1) << 15 | symbol << 7 | sign >> 1)
        for symbol, sign in zip(symbols, signs, strict=True)
    ]
    return b"".join(lows[2 * i : 2 * i + 2] + upper for i, upper in enumerate(uppers))


def in_c_order(data, described):
    shape, size = described["shape"], element_size(described["dtype"])
    strides, step = {}, size
    for dim in reversed(described.get("dim_order", range(len(shape)))):
        strides[dim], step = step, step * shape[dim]
    assert len(data) == step
    offsets = [0]
    for dim, count in enumerate(shape):
        offsets = [offset + at * strides[dim] for offset in offsets for at in range(count)]
    return b"".join(data[offset : offset + size] for offset in offsets)


def value_of(node):
    """Kinds that stand for one of Python's own types come back as a tuple of the tag and the body."""
    if isinstance(node, list):
        return [value_of(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag in ("dict", "ordered_dict", "counter", "state_dict", "default_dict"):
        pairs = body[0] if tag in ("state_dict", "default_dict") else body
        return {value_of(key): value_of(item) for key, item in pairs}
    return {
        "int": lambda: int(body, 16),
        "float": lambda: float(body),
        "complex": lambda: complex(*value_of(body)),
        "bytes": lambda: from_base64(body),
        "bytearray": lambda: from_base64(body),
        "tuple": lambda: tuple(value_of(body)),
        "set": lambda: set(value_of(body)),
        "frozenset": lambda: frozenset(value_of(body)),
        "tensor": lambda: ("tensor", body),
        "scalar": lambda: ("scalar", body[0], from_base64(body[1])),
        "object": lambda: ("object", *value_of(body)),
    }[tag]()


def read_sblob(file):
    magic, version, size, save_id, crc = struct.unpack_from("<8sIQ16sI", file)
    assert (magic, crc) == (b"\x89SBLOB\r\n", zlib.crc32(file[:36])) and version in (1, 2)
    assert size in (0, len(file))
    (index_at,) = struct.unpack("<Q", record_at(file, len(file) - 32, 4)[0])
    text, _, end = record_at(file, index_at, 3)
    assert end == len(file) - 32
    index = json.loads(text)
    tensors, at = {}, 40
    for described in index["tensors"]:
        listed, packing = described.pop("records"), described.pop("packing") if version == 2 else None
        payloads, heads = [], []
        for _ in listed[::2]:
            payload, head, at = record_at(file, at, 2 if payloads else 1, version)
            payloads.append(payload)
            heads.append(head)
        assert listed == [field for head in heads for field in head[:2]]
        assert packing in (None, [field for head in heads[1:] for field in head[2:]])
        assert json.loads(payloads[0]) == described
        data = in_c_order(b"".join(payloads[1:]), described)
        tensors.update({name: {**described, "data": data} for name in described["names"]})
    assert at == index_at
    values = {key: value_of(index[key]) for key in ("metadata", "tree") if key in index}
    return {"tensors": tensors, "save_id": save_id, "id": index.get("id"), **values}


def patched(block, payload):
    width = int.from_bytes(payload[-8:], "little")
    values = [int.from_bytes(block[at : at + width], "little") for at in range(0, len(block), width)]
    at, least = 0, 1

    def take(bits):
        nonlocal at
        start, at = at, at + -(-bits // 8)
        return int.from_bytes(payload[start:at], "little")

    while at < len(payload) - 8:
        header = take(32)
        k, low, b = header % 2**20, header >> 20 & 31, header >> 25
        fields, marks = take(k * (low + b)), take(k and k + (len(values) - 1 >> low))
        marked = [bit for bit, digit in enumerate(reversed(f"{marks:b}")) if digit == "1"]
        assert len(marked) == k
        for i, mark in enumerate(marked):
            value, position = divmod((fields >> i * (low + b)) % 2 ** (low + b), 2**low)
            values[position + (mark - i << low)] += (-1) ** (value & 1) * (least + (value >> 1))
        least += 2 ** (b - 1)
    assert at == len(payload) - 8
    return b"".join((value % 256**width).to_bytes(width, "little") for value in values)


def read_delta(file, base):
    """`base` has each tensor's bytes in the delta's `dim_order`, and so has the result's `tensors`."""
    assert struct.unpack_from("<8sI", file) == (b"\x89SBLOB\r\n", 2)
    paths, _, at = record_at(file, 40, 5)
    (index_at,) = struct.unpack("<Q", record_at(file, len(file) - 32, 4)[0])
    text, rows = zlib.decompress(record_at(file, index_at, 7)[0]).split(b"\n", 1)
    index, rows, tensors = json.loads(text), struct.iter_unpack("<5I", rows), {}
    for described in index["tensors"]:
        size = element_size(described["dtype"])
        for count in described["shape"]:
            size *= count
        old, blocks = None if described.get("new") else base[described["names"][0]], []
        for start in range(0, size, 512 << 10):
            length, encoding, crc, before, after = next(rows)
            block = old[start : start + (512 << 10)] if old else b""
            assert zlib.crc32(block) == before
            if length:
                block, head, at = record_at(file, at, 6, 2, block)
                assert head[:3] == (length, crc, encoding)
            assert zlib.crc32(block) == after
            blocks.append(block)
        tensors.update(dict.fromkeys(described["names"], b"".join(blocks)))
    assert (at, next(rows, None)) == (index_at, None)
    values = {key: value_of(index[key]) for key in ("metadata", "tree") if key in index}
    return {"tensors": tensors, "base": json.loads(paths), **values}


def check_table(text, file):
    """Check a file against a table, and return each block's length and whether it is outside the tensors."""
    word, version, packed, crc = text.split(" ")
    assert (word, version, crc) == ("streamblob-crc32", "1", f"{zlib.crc32(text[:-9].encode()):08x}")
    blocks, at = [], 0
    for first, crc in struct.iter_unpack("<II", from_base64(packed)):
        length = first & 0x7FFFFFFF
        assert zlib.crc32(file[at : at + length]) == crc
        blocks.append((length, bool(first >> 31)))
        at += length
    assert at == len(file)
    return blocks


def check_safetensors(file):
    (length,) = struct.unpack_from("<Q", file)
    text = json.loads(file[8 : 8 + length])["__metadata__"]["streamblob.crc32"]
    return check_table(text, file.replace(text.encode(), b" " * len(text), 1))
