"""Verified loads of 2 GB to the host, each in a fresh process. Cases: warm, cold, cast, tiny."""

import ctypes
import os
import subprocess
import threading
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from cases import MIB, arguments, scratch, verdict

import streamblob as sb
from streamblob._devices.pages import aligned_bytes
from streamblob._resources import usable_cores
from streamblob.bench.contenders import CONTENDERS
from streamblob.bench.harness import Fresh, interleaved
from streamblob.bench.limits import read_files
from streamblob.bench.model import write_model
from streamblob.bench.task import Checkpoint, Task

HERE = Path(__file__).resolve().parent


def ours(source, options=None):
    return partial(sb.sync.load, source, **{"verify": "require", **(options or {})})


def contender(key, source, files):
    return CONTENDERS[key].prepare(Task(Checkpoint(source, files), "cpu", None))


def beside_a_busy_thread(source):
    """One that never lets go of the GIL unasked, as in a busy server."""

    def load():
        threading.Thread(target=spin, daemon=True).start()
        return ours(source)()

    def spin():
        while True:
            pass

    return load


def build_bare_loop(folder):
    native, library = HERE.parent / "streamblob" / "_native", str(folder / "bare.so")
    sources = [HERE / "bare.c", native / "crc32.c", native / "instructions.c"]
    subprocess.run(
        ["cc", "-O3", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", *sources, "-o", library], check=True
    )
    return library


def bare_loop(library, files, piece, threads, flags=0):
    read_and_sum = ctypes.CDLL(library).read_and_sum

    def load():
        sizes = np.array([os.path.getsize(file) for file in files])
        targets = [aligned_bytes(size + 8 * MIB) for size in sizes]
        descriptors = np.array([os.open(file, os.O_RDONLY | flags) for file in files], np.intc)
        addresses = np.array([target.ctypes.data for target in targets])
        tables = (each.ctypes for each in (descriptors, addresses, sizes))
        if error := read_and_sum(len(files), *tables, ctypes.c_int64(piece), threads):
            raise OSError(error, os.strerror(error))
        return targets

    return load


def direct_to_new_memory(files):
    """The storage's limit reuses a few buffers, which no load can. A virtual disk fills those sooner."""
    return partial(read_files, files, 16, keep=True, direct=True)


def with_safetensors(path):
    import safetensors.numpy

    return partial(safetensors.numpy.load_file, path)


def model_in(folder, options):
    nbytes = write_model(folder / "model", int(2048 * MIB * options.scale)).bytes_delivered
    files = sorted(map(str, (folder / "model").glob("*.safetensors")))
    return str(folder / "model"), files, nbytes


def timed_in_turn(title, nbytes, rivals, options):
    print(f"{title}, {nbytes / 1e9:.2f} GB:")
    seconds = interleaved(rivals, options.rounds)
    print(f"verified: {nbytes / seconds['verified'] / 1e9:.2f} GB/s")
    return seconds


def warm(folder, options):
    source, files, nbytes = model_in(folder, options)
    library, fresh = build_bare_loop(folder), partial(Fresh, files=files, nbytes=nbytes)
    bare = {
        f"bare C, {kib} KiB reads": fresh(bare_loop, library, files, kib << 10, usable_cores())
        for kib in (256, 4096)
    }
    rivals = {
        "verified": fresh(ours, source),
        "unverified": fresh(ours, source, {"verify": "off"}),
        "beside a busy thread": fresh(beside_a_busy_thread, source),
    }
    seconds = timed_in_turn("Warm", nbytes, rivals | bare, options)
    verdict(
        "against the faster bare C loop", min(map(seconds.get, bare)) / seconds["verified"], at_least=0.95
    )
    verdict("against our unverified load", seconds["unverified"] / seconds["verified"], at_least=0.8)
    verdict(
        "beside a busy thread, against alone",
        seconds["verified"] / seconds["beside a busy thread"],
        at_least=0.7,
    )


def cold(folder, options):
    source, files, nbytes = model_in(folder, options)
    fresh = partial(Fresh, files=files, nbytes=nbytes, cache="cold")
    limits = [key for key, each in CONTENDERS.items() if each.cache == "cold"]
    peers = ["runai"] if find_spec(CONTENDERS["runai"].needs[0]) else []
    rivals = {"verified": fresh(ours, source)} | {
        key: fresh(contender, key, source, files) for key in limits + peers
    }
    rivals[kept := "direct readers, into new memory"] = fresh(direct_to_new_memory, files)
    rivals[bare := "bare C, direct reads and checksums"] = fresh(
        bare_loop, build_bare_loop(folder), files, 4 * MIB, 16, os.O_DIRECT
    )
    seconds = timed_in_turn("Cold", nbytes, rivals, options)
    limit = min(map(seconds.get, limits))
    for name in (kept, bare):
        print(f"{name}: {limit / seconds[name]:.2f}x the storage's limit")
    verdict("against the storage's limit", limit / seconds["verified"], at_least=0.9)
    verdict("against bare reads into new memory", seconds[kept] / seconds["verified"], at_least=0.9)
    verdict("against the bare C loop", seconds[bare] / seconds["verified"], at_least=0.9)
    for peer in peers:
        verdict("against Run:ai, unverified", seconds[peer] / seconds["verified"], at_least=1)


def cast(folder, options):
    source, _, _ = model_in(folder, options)
    wide, half = (
        str(folder / "float32.safetensors"),
        lambda name: ".layers." not in name or int(name.split(".")[2]) < 14,
    )
    nbytes = sb.sync.convert(source, wide, dtype="float32", select=half).bytes_delivered
    fresh = partial(Fresh, files=[wide], nbytes=nbytes)
    casts = {f"to {dtype}": fresh(ours, wide, {"dtype": dtype}) for dtype in ("bfloat16", "float16")}
    seconds = timed_in_turn("float32, warm", nbytes, {"verified": fresh(ours, wide), **casts}, options)
    for name in casts:
        verdict(f"cast {name}, against a plain load", seconds["verified"] / seconds[name], at_least=0.9)


def tiny(folder, options):
    many = max(10, int(100_000 * options.scale))
    rows = np.random.default_rng(0).standard_normal((many, 16), np.float32)
    rivals = {}
    for name in (f"{count}.{suffix}" for count in (many // 10, many) for suffix in ("safetensors", "sblob")):
        sb.sync.save(folder / name, {f"layers.{n}.bias": rows[n] for n in range(int(name.partition(".")[0]))})
        rivals[name] = Fresh(ours, folder / name, nbytes=128 * MIB)
    rivals["safetensors.numpy"] = Fresh(with_safetensors, folder / f"{many}.safetensors", nbytes=128 * MIB)
    print(f"Tensors of {rows[0].nbytes} bytes:")
    seconds = interleaved(rivals, options.rounds)
    for suffix in ("safetensors", "sblob"):
        time = seconds[f"{many}.{suffix}"]
        verdict(
            f".{suffix}, time over that of a tenth as many",
            time / seconds[f"{many // 10}.{suffix}"],
            at_most=14,
        )
        verdict(f".{suffix}, time over safetensors'", time / seconds["safetensors.numpy"], at_most=1.25)


if __name__ == "__main__":
    options = arguments(__doc__, cases=[warm, cold, cast, tiny])
    for case in options.cases:
        with scratch(options) as folder:
            case(folder, options)
