import json
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import streamblob as sb
from tests.support import assert_same

from .zip_support import assert_flips_are_harmless_or_caught, parsed, zipped

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def flat(*tensors, metadata=b"{}", padding=0):
    """A flat file of (name, dtype code, array), laid out by hand."""
    at = 16 + len(metadata) + sum(28 + len(name) + 4 * array.ndim for name, _, array in tensors)
    index = data = b""
    for name, code, array in tensors:
        data += bytes(padding)
        index += struct.pack("<I", len(name)) + name
        index += struct.pack(f"<II{array.ndim}I", code, array.ndim, *array.shape)
        index += struct.pack("<QQ", at + len(data), array.nbytes)
        data += array.tobytes()
    return struct.pack("<4I", 0x4D494C41, 1, len(tensors), len(metadata)) + metadata + index + data


def entries(name, code, shape, data):
    described = {"dtype": code, "shape": shape, "total_bytes": len(data)}
    return {f"{name}/meta.json": json.dumps(described), f"{name}/data.bin": data}


def test_every_dtype_is_read_and_written_with_its_code(tmp_path):
    dtypes = [
        "f4",
        "f2",
        ml_dtypes.bfloat16,
        "i4",
        "u1",
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.float8_e5m2,
        "i1",
    ]
    arrays = {f"é{code}": WEIGHT.astype(dtype) for code, dtype in enumerate(dtypes)}
    data = flat(*((name.encode(), code, array) for code, (name, array) in enumerate(arrays.items())))
    assert_same(sb.sync.load(data), arrays)
    sb.sync.save(tmp_path / "model.bin", arrays, format="mila")
    assert (tmp_path / "model.bin").read_bytes() == data


def test_ties_and_strides_are_written_out(tmp_path):
    sb.sync.save(tmp_path / "model.bin", {"a": WEIGHT, "b": WEIGHT, "t": WEIGHT.T}, format="mila")
    assert (tmp_path / "model.bin").read_bytes() == flat(
        (b"a", 0, WEIGHT), (b"b", 0, WEIGHT), (b"t", 0, WEIGHT.T)
    )


@pytest.mark.parametrize("name", ["dtypes.bin", "gpt2_tiny_fp32.bin"])
def test_we_write_the_bytes_that_milas_writer_does(tmp_path, fixtures, name):
    sb.sync.convert(fixtures / "mila" / name, tmp_path / "between.sblob")
    sb.sync.convert(tmp_path / "between.sblob", tmp_path / name, format="mila")
    assert (tmp_path / name).read_bytes() == (fixtures / "mila" / name).read_bytes()


def test_padding_and_repeated_names():
    weights = sb.sync.load(flat((b"w", 0, WEIGHT), (b"w", 0, -WEIGHT), metadata=b'{"a": 1}', padding=3))
    assert_same(weights, {"w": -WEIGHT})
    assert weights.metadata == {"a": 1}


def test_the_configuration_in_milas_safetensors_becomes_the_metadata(tmp_path):
    save_file(
        {"w": WEIGHT}, tmp_path / "a.safetensors", {"mila_config": '{"vocab_size": 4, "rope": {"a": 1}}'}
    )
    sb.sync.convert(tmp_path / "a.safetensors", tmp_path / "a.bin", format="mila")
    assert sb.sync.load(tmp_path / "a.bin").metadata == {"vocab_size": 4, "rope": '{"a": 1}'}


@pytest.mark.parametrize(
    ("values", "metadata", "reason"),
    [
        ({"w": np.zeros(1)}, None, "float64"),
        ({"w": np.zeros((1,) * 7, "f4")}, None, "6 dimensions"),
        ({"w": np.zeros((0, 2**32), "f4")}, None, "below"),
        ({"": WEIGHT}, None, "names of 1 to"),
        ({"é" * 513: WEIGHT}, None, "names of 1 to"),
        ({"w": WEIGHT, "step": 3}, None, "'step'"),
        ({"w": WEIGHT}, {"rope": {"theta": 1}}, "'rope'"),
    ],
)
def test_what_a_flat_file_cannot_hold(tmp_path, values, metadata, reason):
    with pytest.raises(sb.FormatError, match=reason):
        sb.sync.save(tmp_path / "model.bin", values, metadata=metadata, format="mila")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file_type", [0, 1, 2])
@pytest.mark.parametrize("size", [3, 50257])
def test_a_vocabulary_is_not_weights(file_type, size):
    tokens = struct.pack("<I", size) + b"".join(struct.pack("<I", 3) + word for word in [b"the", b"and"] * 9)
    with pytest.raises(sb.FormatError, match="vocabular"):
        parsed(b"ALIM" + struct.pack("<3I", 1, file_type, 2) + b"{}" + tokens)


def test_cuts_are_truncated_errors():
    data = flat((b"a", 0, WEIGHT), (b"b", 0, WEIGHT))
    for length in range(4, len(data)):
        with pytest.raises(sb.TruncatedError):
            parsed(data[:length])


def test_an_archive():
    members = {
        "components/fc/meta.json": '{"type": "Linear"}',
        **entries("components/fc/tensors/weight", "FP32", [2, 3], WEIGHT.tobytes()),
        **entries("components/fc/tensors/bias", "UINT16", [0], b""),
        "network/meta.json": '{"format_version": 1}',
    }
    data = zipped(members, zipfile.ZIP_DEFLATED)
    expected = {"components/fc/tensors/weight": WEIGHT, "components/fc/tensors/bias": np.zeros(0, "u2")}
    weights = sb.sync.load(data)
    assert_same(weights, expected)
    assert weights.report.verified
    assert weights.metadata == {"format_version": 1, "components/fc/meta.json": {"type": "Linear"}}
    assert_flips_are_harmless_or_caught(data, expected)


@pytest.mark.parametrize(
    ("code", "shape", "expected"),
    [
        ("FP4_E2M1", [2, 4], ("float4_e2m1fn_x2", (2, 2), None)),
        ("FP4_E2M1", [7], ("uint8", (4,), "FP4_E2M1")),
        ("FP4_E2M1", [4], ("uint8", (4,), "FP4_E2M1")),
        ("FP4_E3M0", [2, 4], ("uint8", (2, 2), "FP4_E3M0")),
    ],
)
def test_four_bit_tensors_in_an_archive(code, shape, expected):
    ((info, _),) = parsed(zipped(entries("c/tensors/w", code, shape, b"abcd"))).entries
    assert (info.dtype, info.shape, info.quantization) == expected


def test_archives_that_are_damaged_or_incomplete():
    members = {"network/meta.json": "{}", **entries("c/tensors/w", "FP32", [2, 3], WEIGHT.tobytes())}
    for old, new in [(b"[2, 3]", b"[3, 2]"), (WEIGHT.tobytes(), (-WEIGHT).tobytes())]:
        with pytest.raises(sb.ChecksumError):
            sb.sync.load(zipped(members).replace(old, new))
    for absent in ("meta.json", "data.bin"):
        with pytest.raises(sb.FormatError, match=f"has no {absent}"):
            parsed(zipped({name: data for name, data in members.items() if name != f"c/tensors/w/{absent}"}))
    with pytest.raises(sb.FormatError, match="does not describe"):
        parsed(zipped(entries("c/tensors/w", "FP32", [2, 2], WEIGHT.tobytes())))
