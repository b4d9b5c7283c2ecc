"""Tensors that take every way of packing, and files whose packed record is altered under a valid checksum."""

import io
import json
import struct
import zlib

import ml_dtypes
import numpy as np

import streamblob as sb


def weights_of_every_kind(fp8=True, rows=300):
    generator = np.random.default_rng(0)
    normal = generator.standard_normal((rows, 1001)) * 0.02
    odd = normal.astype(np.float32).ravel()[:5000].copy()
    # NaNs with payloads, infinities, denormals and both zeros.
    odd.view(np.uint32)[::97] = np.resize([0x7FC12345, 0xFF800001, 0x7F800000, 1, 0x807FFFFF, 1 << 31, 0], 52)
    tensors = {
        "bfloat16": np.tile(normal, (2, 1)).astype(ml_dtypes.bfloat16),
        "float32": normal.astype(np.float32),
        "float16": normal[:20].astype(np.float16),
        "moment": (normal[:20] ** 4).astype(np.float32),
        "odd": odd,
        "odd halves": odd.view(np.uint16)[1::2].copy().view(ml_dtypes.bfloat16),
        "mask": normal[:9] > 0.03,
        "zeros": np.zeros(rows * 1000 + 3, np.float32),
        "sevens": np.full(999, 7),
        "noise": generator.integers(0, 1 << 16, 3000, np.uint16).view(np.float16),
        "float64": normal[0],
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 3), np.float32),
    }
    return tensors | ({"float8": (normal[:20] * 1000).astype(ml_dtypes.float8_e4m3fn)} if fp8 else {})


def file_of(described, encoding, size, payload):
    """A file of version 2 with one tensor in one record, written from the specification."""
    file = bytearray(40)

    def record(kind, data, encoding=0, size=None):
        padding = bytes(-(len(file) + 24) % 64 if kind == 2 else 0)
        body = struct.pack("<HHIIQ", kind, encoding, len(data), size or len(data), len(file)) + padding + data
        file.extend(struct.pack("<I", zlib.crc32(body)) + body)
        return [len(data), zlib.crc32(body)]

    records = record(1, json.dumps(described).encode()) + record(2, bytes(payload), encoding, size)
    index = {
        "tensors": [{**described, "records": records, "packing": [encoding, size]}],
        "metadata": {"dict": []},
    }
    index_at = len(file)
    record(3, json.dumps(index).encode())
    record(4, struct.pack("<Q", index_at))
    preamble = struct.pack("<8sIQ16x", b"\x89SBLOB\r\n", 2, len(file))
    return preamble + struct.pack("<I", zlib.crc32(preamble)) + file[40:]


def packed_payload(values):
    """The payload of the one record that these values are packed in."""
    sb.sync.save(stream := io.BytesIO(), {"x": values}, compress=True)
    file = stream.getvalue()
    at = 64 + struct.unpack_from("<I", file, 48)[0]
    _, encoding, length = struct.unpack_from("<HHI", file, at + 4)
    assert encoding == 1
    return bytearray(file[at + 24 + -(at + 24) % 64 :][:length])


def malformed(alter):
    values = np.random.default_rng(0).standard_normal(3000).astype(np.float32)
    alter(payload := packed_payload(values))
    return file_of({"names": ["x"], "dtype": "float32", "shape": [3000]}, 1, values.nbytes, payload)
