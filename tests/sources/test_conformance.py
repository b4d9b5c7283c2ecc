"""Every kind of source gives the same results and the same errors. Each plants its bytes by itself."""

import asyncio
import contextlib
import functools
import gzip
import io
import os
import socket
import threading

import aiofiles
import numpy as np
import pytest
import safetensors.numpy
import trio
import trio.testing

import streamblob as sb
from tests.support import assert_same, random_tensors

TENSORS = random_tensors(count=4, elements=30_000)
TUNING = sb.Tuning(workers=3, buffer_size=100_000)


@functools.cache
def saved(format, compress=False):
    buffer = io.BytesIO()
    sb.sync.save(buffer, TENSORS, format=format, chunk_size=32_768, compress=compress, metadata={"step": "7"})
    return buffer.getvalue()


class Sources:
    """`as_KIND` yields a source that holds `data`."""

    def __init__(self, request, data):
        self.fixture = request.getfixturevalue
        self.data = data
        self.options = None
        self.path = self.fixture("tmp_path") / f"weights-{os.urandom(4).hex()}"
        self.path.write_bytes(data)

    def feed(self, sink):
        def write():
            with contextlib.suppress(ConnectionError), open(sink, "wb") as file:
                file.write(self.data)

        threading.Thread(target=write, daemon=True).start()

    async def as_path(self):
        yield self.path

    async def as_file_url(self):
        yield self.path.as_uri()

    async def as_bytes(self):
        yield self.data

    async def as_bytes_io(self):
        with io.BytesIO(self.data) as file:
            yield file

    async def as_file(self):
        with open(self.path, "rb") as file:
            yield file
            assert not file.closed

    async def as_any_seekable(self):
        yield io.BufferedReader(io.BytesIO(self.data))

    async def as_gzip(self):
        with gzip.open(io.BytesIO(gzip.compress(self.data, 0))) as file:
            yield file

    async def as_trickle(self):
        file = io.BytesIO(self.data)

        class Trickle:
            def read(self, size):
                return file.read(3 if file.tell() < 12 else 50_000)

        yield Trickle()

    async def as_pipe(self):
        read, write = os.pipe()
        self.feed(write)
        with open(read, "rb") as file:
            yield file
            assert not file.closed

    async def as_descriptor_path(self):
        ours, theirs = socket.socketpair()
        self.feed(theirs.detach())
        with ours:
            yield f"/dev/fd/{ours.fileno()}"

    async def as_fifo(self):
        os.mkfifo(fifo := self.path.with_suffix(".fifo"))
        self.feed(fifo)
        yield fifo

    async def as_trio_file(self):
        async with await trio.open_file(self.path, "rb") as file:
            yield file

    async def as_trio_stream(self):
        stream = trio.testing.MemoryReceiveStream()
        stream.put_data(self.data)
        stream.put_eof()
        yield stream

    async def as_asyncio_file(self):
        async with aiofiles.open(self.path, "rb") as file:
            yield file

    async def as_asyncio_reader(self):
        reader = asyncio.StreamReader()
        reader.feed_data(self.data)
        reader.feed_eof()
        yield reader

    async def as_http(self):
        web = self.fixture("web")
        web.files["weights"] = self.data
        yield f"{web.url}/weights"

    async def as_http_without_ranges(self):
        web = self.fixture("web")
        web.files["weights"] = self.data
        web.script = lambda request: request.serve(ranges=False)
        yield f"{web.url}/weights"

    async def as_s3(self):
        bucket = self.fixture("bucket")
        bucket.put("weights", self.data)
        self.options = bucket.options
        yield f"{bucket.url}/weights"

    async def as_hub(self):
        hub = self.fixture("hub")
        hub.publish({"weights": self.data})
        self.options = hub.options
        yield "hf://org/name/weights"


KINDS = [name.removeprefix("as_") for name in vars(Sources) if name.startswith("as_")]


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def call(request, kind):
    """Awaits `function` on a new source of this kind."""

    async def main(function, data, arguments, options):
        sources = Sources(request, data)
        async with contextlib.asynccontextmanager(getattr(sources, f"as_{kind}"))() as source:
            return await function(source, *arguments, storage_options=sources.options, **options)

    def call(function, data, *arguments, **options):
        if kind.startswith("asyncio"):
            return asyncio.run(main(function, data, arguments, options))
        return trio.run(main, function, data, arguments, options)

    return call


@pytest.mark.parametrize(("format", "compress"), [("sblob", False), ("sblob", True), ("safetensors", False)])
def test_load(call, format, compress):
    weights = call(sb.load, saved(format, compress), tuning=TUNING)
    assert_same(weights, TENSORS)
    assert weights.report.verified
    assert weights.metadata == {"step": "7"}


def test_stream(call):
    async def collect(source, **options):
        async with sb.stream(source, **options) as blobs:
            return {blob.name: blob.array async for blob in blobs}

    assert_same(call(collect, saved("sblob")), TENSORS)


def test_open_then_read_in_any_order(call):
    first = np.zeros_like(TENSORS["layer.0"])

    async def pick(source, **options):
        async with sb.open(source, **options) as checkpoint:
            part = await checkpoint.load(select={"tail": sb.Part("layer.3", np.s_[-5:])})
            await checkpoint.load_into({"layer.0": first}, unexpected="ignore")
            return {**part, "first": first}

    assert_same(call(pick, saved("sblob")), {"tail": TENSORS["layer.3"][-5:], "first": TENSORS["layer.0"]})


def test_another_writers_file_is_verified_only_if_the_source_vouches(call, kind):
    weights = call(sb.load, safetensors.numpy.save(TENSORS))
    assert_same(weights, TENSORS)
    assert weights.report.verified == (kind == "hub")


# The hub would vouch for these bytes; test_hub.py damages a download.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "hub"])
def test_damage_is_found(call):
    data = bytearray(saved("sblob"))
    data[data.index(TENSORS["layer.2"].tobytes()[:32]) + 5] ^= 1
    with pytest.raises(sb.ChecksumError) as caught:
        call(sb.load, bytes(data))
    assert caught.value.tensor == "layer.2"


@pytest.mark.parametrize("size", [0, 300_000])
def test_a_cut_file_is_refused(call, size):
    with pytest.raises(sb.TruncatedError):
        call(sb.load, saved("sblob")[:size])
