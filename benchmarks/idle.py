"""A CuPy and a file that do nothing, so that the real pipeline can be timed without their work."""

import contextlib
import json
import math
import sys
from types import SimpleNamespace
from unittest import mock

from streamblob._io.local_file import LocalFile


def nothing(*args, **options):
    pass


class Stream:
    ptr = 0
    __init__ = __enter__ = __exit__ = wait_event = synchronize = nothing


class Event:
    done = True
    __init__ = record = synchronize = nothing


class Device:
    __init__ = __enter__ = __exit__ = use = nothing


class Array:
    data = SimpleNamespace(ptr=1 << 40)
    __init__ = nothing


class Pinned:
    """Counts the bytes that are pinned, and pins none."""

    def __init__(self):
        self.peak = 0
        self._sizes = {}

    def register(self, address, size, flags):
        self._sizes[address] = size
        self.peak = max(self.peak, sum(self._sizes.copy().values()))

    def unregister(self, address):
        del self._sizes[address]


def install_cupy():
    """From now on `import cupy` gives one GPU whose copies take no time. Returns the count of pinning."""
    pinned = Pinned()
    Stream.null = Stream()
    runtime = SimpleNamespace(
        CUDARuntimeError=type("CUDARuntimeError", (RuntimeError,), {}),
        getDeviceCount=lambda: 1,
        getDevice=lambda: 0,
        hostRegister=pinned.register,
        hostUnregister=pinned.unregister,
        memcpyAsync=nothing,
    )
    cuda = SimpleNamespace(
        runtime=runtime, Stream=Stream, Event=Event, Device=Device, get_current_stream=lambda gpu: Stream.null
    )
    sys.modules["cupy"] = SimpleNamespace(cuda=cuda, empty=Array, ndarray=Array)
    return pinned


@contextlib.contextmanager
def unread_model(path, shapes):
    """A safetensors file of bfloat16 tensors whose header is read, and whose other reads return at once."""
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with open(path, "wb") as file:
        data_start = file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(data_start + end)

    class IdleFile(LocalFile):
        def read_into(self, offset, views):
            if offset < data_start:
                super().read_into(offset, views)

        def is_cold(self, offset, length):
            return False

    with mock.patch("streamblob._io.local.LocalFile", IdleFile):
        yield end
