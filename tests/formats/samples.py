"""Small checkpoints of every format, from the format's own writer where one is installed.

The others are put together here, byte by byte, from their specifications.
"""

import json
import struct
import zipfile

import gguf
import numpy as np


def varint(number):
    number &= (1 << 64) - 1
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])


def field(number, value):
    """A protobuf field: a varint, a float32, or delimited bytes."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def fields(number, values):
    return b"".join(field(number, value) for value in values)


def tensor_blob(name, shape, code, payload, segment=None):
    tensor = fields(1, shape) + field(2, code) + payload + field(7, name)
    if segment:
        tensor += field(11, field(1, segment[0]) + field(2, segment[1]))
    return field(1, name) + field(2, "Tensor") + field(3, tensor)


def chunk_blob(name, array, begin, end):
    """Of a float32 or an int32 array."""
    part = array.reshape(-1)[begin:end]
    if array.dtype == np.float32:
        return tensor_blob(name, array.shape, 1, field(3, part.tobytes()), (begin, end))
    return tensor_blob(name, array.shape, 2, field(4, b"".join(map(varint, part.tolist()))), (begin, end))


def record(key, value):
    return struct.pack("<ii", len(key.encode()), len(value)) + key.encode() + value


def operator(kind, output, inputs=(), **arguments):
    """A NetDef's field for one operator. Each argument is the fields of its value."""
    named = [field(1, name) + value for name, value in arguments.items()]
    return field(2, fields(1, inputs) + field(2, output) + field(4, kind) + fields(5, named))


def given_fill(name, array):
    kind, number = ("GivenTensorFill", 5) if array.dtype == np.float32 else ("GivenTensorIntFill", 6)
    return operator(
        kind, name, values=fields(number, array.reshape(-1).tolist()), shape=fields(6, array.shape)
    )


def write_minidb(path, tensors):
    """Two chunks to a tensor, all second halves first."""
    records = [
        record(f"{name}#%{half}", chunk_blob(name, array, *[0, array.size // 2, array.size][half : half + 2]))
        for half in (1, 0)
        for name, array in tensors.items()
    ]
    path.write_bytes(b"".join(records))


def write_gguf(path, tensors, configure=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if configure:
        configure(writer)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_mila_archive(path, tensors):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("network/meta.json", '{"format_version": 1}')
        for name, array in tensors.items():
            dtype = {"float32": "FP32", "int32": "INT32"}[array.dtype.name]
            described = {"dtype": dtype, "shape": array.shape, "total_bytes": array.nbytes}
            archive.writestr(f"{name}/meta.json", json.dumps(described))
            archive.writestr(f"{name}/data.bin", array.tobytes())


def lbann_binary(matrix, integers="q"):
    return struct.pack(f"<2{integers}", *matrix.shape) + matrix.tobytes("F")


def lbann_text(matrix, digits=9):
    rows = ("".join(f"{value:.{digits}g} " for value in row) + "\n" for row in matrix.tolist())
    return ("".join(rows) + "\n").encode()
