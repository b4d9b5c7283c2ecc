import json
import shutil
import ssl
import subprocess
import time
from datetime import timedelta

import pytest
import safetensors.numpy
import trio

import streamblob as sb

QUICK_RETRIES = {"retry_config": {"backoff": {"init_backoff": timedelta(milliseconds=1), "base": 1.1}}}


def sealed(folder, tensors, name="model.safetensors"):
    """A file by safetensors' own writer and its table, by name."""
    safetensors.numpy.save_file(tensors, folder / name)
    sb.sync.seal(folder / name, replace=True)
    return {each: (folder / each).read_bytes() for each in (name, f"{name}.crc32")}


def sharded(tensors):
    """One shard for each tensor and an index, by name, as transformers lays them out."""
    homes = {name: f"model-{n + 1:05}-of-{len(tensors):05}.safetensors" for n, name in enumerate(tensors)}
    files = {home: safetensors.numpy.save({name: tensors[name]}) for name, home in homes.items()}
    return {**files, "model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()}


def self_signed(folder):
    """A server's TLS context for 127.0.0.1, and its certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{make} {names}".split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "cert", folder / "key")
    return tls, (folder / "cert").read_bytes()


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def under(prefix, files):
    return {f"{prefix}/{name}": data for name, data in files.items()}


async def assert_cancels_promptly(call, stalled=None, within=1):
    """Cancel `call` once the event is set, or after a moment."""
    cancelled_at = None

    async def cancel(scope):
        nonlocal cancelled_at
        await trio.sleep(0.15)
        while stalled and not stalled.is_set():
            await trio.sleep(0.01)
        cancelled_at = time.monotonic()
        scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel, nursery.cancel_scope)
        await call
        raise AssertionError("the call ended before it was cancelled")
    assert time.monotonic() - cancelled_at < within
