"""Each limit that the manual states, at its real value."""

import io
import json
import pickle
import struct
import zipfile
import zlib

import numpy as np
import pytest

import streamblob as sb
from streamblob._formats.pytorch import pickle_reader
from streamblob._formats.sblob.records import Head, Kind, Preamble
from tests.formats.test_executorch import ptd
from tests.formats.test_pickles import archive, tensor
from tests.formats.zip_support import zipped

TENSORS, DIMENSIONS, HEADER, VALUES, DEPTH = 2_000_000, 32, 256 << 20, 5_000_000, 64
W = np.ones(2, np.float32)


def holed(path, *parts):
    """Writes the bytes, and leaves a hole for each number, so that a large file costs nothing."""
    with open(path, "wb") as file:
        for part in parts:
            file.seek(part, 1) if isinstance(part, int) else file.write(part)
        file.truncate()
    return path


def sblob(index):
    """The parts of a file with this index, or with a hole of this length for it."""
    start = Preamble(0, "", 1).pack()
    length, crc = (index, 0) if isinstance(index, int) else (len(index), zlib.crc32(index))
    head, end = Head.of(Kind.INDEX, len(start), length, crc).pack(), struct.pack("<Q", len(start))
    return start, head, index, Head.of(Kind.END, len(start + head) + length, 8, zlib.crc32(end)).pack(), end


def sblob_of_tree(tree):
    return sblob(b'{"tensors":[],"metadata":{"dict":[]},"tree":%s}' % tree)


def gguf(tensors=0, value=b""):
    return (
        b"GGUF"
        + struct.pack("<IQQ", 3, tensors, bool(value))
        + (value and struct.pack("<Qc", 1, b"k") + value)
    )


def nested_arrays(depth):
    return gguf(
        value=struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 0, 0)
    )


def zip_directory(count, length):
    member = zipped({"a.npy": b""})[:35]
    end = struct.pack("<4sQ12xQQQQ", b"PK\x06\x06", 44, count, count, length, len(member))
    locator = struct.pack("<4s4xQI", b"PK\x06\x07", len(member) + length, 1)
    return member, length, end, locator, b"PK\x05\x06" + bytes(4) + b"\xff" * 12 + bytes(2)


def ptd_claiming(count):
    """A vector of one table, whose length says otherwise."""
    data = bytearray(ptd({2: [{}]}, b""))
    struct.pack_into("<I", data, data.rindex(struct.pack("<I", 1)), count)
    struct.pack_into("<Q", data, 24, len(data) - 48 + 4 * count)
    return bytes(data), 4 * count


def safetensors_of(shape):
    header = json.dumps({"w": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}).encode()
    return struct.pack("<Q", len(header)), header, b"\1"


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def overstated_npz():
    data = bytearray(zipped({"a.npy": npy(np.zeros(1000))}, zipfile.ZIP_DEFLATED))
    at = data.rindex(b"PK\x01\x02") + 20
    struct.pack_into("<I", data, at + 4, 1032 * struct.unpack_from("<I", data, at)[0] + 1)
    return bytes(data)


def nested(depth):
    return 7 if not depth else [nested(depth - 1)]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


PAST = {
    "tensors.gguf": (lambda: (gguf(TENSORS + 1), 100 << 20), TENSORS),
    "tensors.npz": (lambda: zip_directory(TENSORS + 1, 100 << 20), TENSORS),
    "tensors.ptd": (lambda: ptd_claiming(TENSORS + 1), TENSORS),
    "tensors.sblob": (lambda: sblob(b'{"tensors":[' + b'{"names":[]},' * (TENSORS + 1)), TENSORS),
    "dimensions.safetensors": (lambda: safetensors_of([1] * 33), DIMENSIONS),
    "dimensions.npy": (lambda: [npy(np.ones([1] * 33))], DIMENSIONS),
    "header.sblob": (lambda: sblob(HEADER + 1), HEADER),
    "header.gguf": (lambda: (gguf(value=struct.pack("<IQ", 8, HEADER)), HEADER), HEADER),
    "header.npz": (lambda: zip_directory(1, HEADER + 1), HEADER),
    "header.ptd": (
        lambda: (b"\0\0\0\0FT01FH01", struct.pack("<IQQQQ", 40, 48, HEADER, 0, 0), HEADER),
        HEADER,
    ),
    "header.pte": (lambda: (b"\0\0\0\0ET12eh00", struct.pack("<IQQ", 24, 2**31 + 1, 0), 2**31), 2**31),
    "header.safetensors": (lambda: (struct.pack("<Q", 10**8 + 1), b"{", 10**8), 10**8),
    "header.safetensors.index.json": (lambda: (b'{"weight_map": {', HEADER), HEADER),
    "values.gguf": (lambda: (gguf(value=struct.pack("<IIQ", 9, 0, VALUES + 1)), VALUES + 1), VALUES),
    "values.sblob": slow(lambda: sblob_of_tree(b"[" + b"1," * (VALUES - 1) + b"1]"), VALUES),
    "values.pt": slow(lambda: [archive(pickle.dumps([1] * VALUES, 2)[2:-1])], VALUES),
    "depth.sblob": (lambda: sblob_of_tree(json.dumps(nested(DEPTH + 1)).encode()), DEPTH),
    "depth.pt": (lambda: [archive(pickle.dumps(nested(DEPTH + 1), 2)[2:-1])], DEPTH),
    "depth.gguf": (lambda: [nested_arrays(17)], 16),
    "expansion.npz": (lambda: [overstated_npz()], "cannot"),
    "views.pt": (lambda: [archive(tensor(shape=(2**30 + 17,), strides=(0,)))], "over the limit"),
    "instructions.pt": slow(lambda: [archive(b"N0" * 8_000_000 + b"}")], 16_000_000),
}


@pytest.mark.parametrize(("parts", "limit"), PAST.values(), ids=PAST)
def test_a_file_past_a_limit_is_refused(tmp_path, request, parts, limit):
    path = holed(tmp_path / request.node.callspec.id, *parts())
    with pytest.raises(sb.FormatError, match=rf"{path.name}: .*\b{limit}\b"):
        sb.sync.load(path)


def test_a_file_at_a_limit_opens(tmp_path):
    assert sb.sync.load(b"".join(safetensors_of([1] * DIMENSIONS)))["w"].ndim == DIMENSIONS
    assert str(sb.sync.load(nested_arrays(16)).metadata["k"]).count("[") == 16
    with sb.sync.open(archive(tensor(shape=(2**30 + 16,), strides=(0,)))) as checkpoint:
        assert checkpoint.tensors[""].nbytes == 4 * 16 + (4 << 30)
    for name in ("deep.sblob", "deep.pt"):
        sb.sync.save(tmp_path / name, nested(DEPTH))
        assert sb.sync.load(tmp_path / name).tree() == nested(DEPTH)


def test_strings_past_the_limit_stay_packed():
    assert sb.sync.load(npy(np.full(1_000_000, b"a"))).tree()[""] == [b"a"] * 1_000_000
    assert sb.sync.load(npy(np.full(1_000_001, b"a"))).tree()[""].state["data"] == b"a" * 1_000_001


@pytest.mark.parametrize("name", ["a.sblob", "a.pt"])
@pytest.mark.parametrize(
    ("values", "options", "limit"),
    [
        (lambda: [0] * VALUES, {}, VALUES),
        (lambda: nested(DEPTH + 1), {}, DEPTH),
        (lambda: np.ones([1] * 33), {}, DIMENSIONS),
        (lambda: W, {"chunk_size": (128 << 20) + 1}, "chunk_size"),
    ],
    ids=["values", "depth", "dimensions", "chunk_size"],
)
def test_a_save_past_a_limit_leaves_the_target(tmp_path, name, values, options, limit):
    sb.sync.save(tmp_path / name, {"w": W})
    with pytest.raises((sb.FormatError, ValueError), match=rf"\b{limit}\b"):
        sb.sync.save(tmp_path / name, values(), **options)
    assert list(sb.sync.load(tmp_path / name)) == ["w"]


def test_a_pickle_that_only_its_reader_would_refuse_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("streamblob._formats.pytorch.writer._SHORT_PICKLE", 0)
    sb.sync.save(tmp_path / "a.pt", {"w": W, "tied": W, "counts": dict.fromkeys(range(100))})
    with monkeypatch.context() as patched:
        patched.setattr(pickle_reader.read, "__defaults__", (0, 100))
        with pytest.raises(sb.FormatError, match="100 instructions"):
            sb.sync.save(tmp_path / "a.pt", {str(number): W for number in range(10)})
    # Keys count there, and not in a tree.
    monkeypatch.setattr("streamblob._formats.pytorch.values.MAX_VALUES", 4000)
    with pytest.raises(sb.FormatError, match="limit of 4000"):
        sb.sync.save(tmp_path / "a.pt", dict.fromkeys(range(3000)))
    monkeypatch.undo()
    assert list(sb.sync.load(tmp_path / "a.pt")) == ["w", "tied"]


@pytest.mark.parametrize("name", ["a.sblob", "a.pt"])
def test_long_lists_keep_each_value_and_share_nothing(tmp_path, name):
    odd = [2**53 + 1, -(2**70), 1e300, float("inf"), -0.0, True, None, "é", b"\xff", 1j]
    values = {
        "flat": list(range(100)),
        "odd": [[*range(50), each] for each in odd],
        "nan": (0.5, float("nan")),
    }
    sb.sync.save(tmp_path / name, values)
    weights = sb.sync.load(tmp_path / name)
    weights.tree()["flat"].clear()
    assert repr(weights.tree()) == repr(values)
