"""`compress=True` on published models, beside ZipNN and zstd where they are installed.

Cases: sizes, one_core, http, warm, cold, saving. The last three use SmolLM2 eight times over, 2.2 GB.
"""

import io
import os
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np
from cases import MIB, arguments, scratch, verdict
from engine import ours
from huggingface_hub import hf_hub_download
from server import serving

import streamblob as sb
from streamblob.bench.harness import Fresh, interleaved
from streamblob.bench.machine import warm_memory

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
KINDS = {"raw": False, "packed": True}


@cache
def published(repo):
    return dict(sb.sync.load(hf_hub_download(repo, "model.safetensors")))


def size_of(model):
    return sum(values.nbytes for values in model.values())


def repeated(options):
    copies = range(max(1, round(8 * options.scale)))
    return {f"{n}.{name}": values.copy() for n in copies for name, values in published(SMOL).items()}


def packed(model, **options):
    sb.sync.save(stream := io.BytesIO(), model, compress=True, **options)
    return stream.getvalue()


def peers(dtype):
    """By name, the functions that pack and unpack on one core."""
    found = {}
    if find_spec("zipnn"):
        from zipnn import ZipNN

        codec = ZipNN(input_format="byte", bytearray_dtype=dtype, threads=1)
        found["ZipNN"] = codec.compress, codec.decompress
    if find_spec("zstandard"):
        import zstandard

        found["zstd 1"] = partial(zstandard.compress, level=1), zstandard.decompress
    return found


def flat(model):
    # ZipNN rearranges its input in place, so each use gets its own.
    return bytearray().join(values.reshape(-1).view(np.uint8).data for values in model.values())


def sizes(folder, options):
    noise = {"noise": np.frombuffer(np.random.default_rng(0).bytes(64 * MIB), ml_dtypes.bfloat16)}
    for name, model, dtype, most in (
        (SMOL, published(SMOL), "bfloat16", 68.5),
        (GPT2, published(GPT2), "float32", 84.5),
        ("random bytes", noise, "bfloat16", 100.2),
    ):
        verdict(f"size of {name}", 100 * len(packed(model)) / size_of(model), at_most=most, unit="%")
        for peer, (pack, _) in peers(dtype).items():
            print(f"       {peer}: {100 * len(pack(flat(model))) / size_of(model):.2f}%")


def one_core(folder, options):
    """Ours are a whole save to the null device and a whole load from memory, each with its checksums."""
    model, one = published(SMOL), sb.Tuning(workers=1)

    def save():
        with open(os.devnull, "wb") as nowhere:
            sb.sync.save(nowhere, model, compress=True, tuning=one)

    def load():
        weights = sb.sync.load(stored, verify="require", tuning=one)
        decoding.append(weights.report.stages["copy"])
        return weights

    stored, decoding = packed(model), []
    rivals = {"pack": save, "unpack": load}
    inputs = []
    for peer, (pack, unpack) in peers("bfloat16").items():
        rivals[f"{peer} pack"] = lambda pack=pack: pack(inputs[0])
        rivals[f"{peer} unpack"] = partial(unpack, pack(flat(model)))

    def before():
        inputs[:] = [flat(model)]
        warm_memory(2 * size_of(model))

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    seconds = interleaved(rivals, options.rounds, before)
    os.sched_setaffinity(0, cores)
    print(", ".join(f"{name} {size_of(model) / time / 1e9:.2f}" for name, time in seconds.items()), "GB/s")
    for job, least in (("unpack", 3), ("pack", 4)):
        if f"ZipNN {job}" in seconds:
            verdict(f"{job}, against ZipNN", seconds[f"ZipNN {job}"] / seconds[job], at_least=least)
    if "ZipNN unpack" in seconds:
        ratio = seconds["ZipNN unpack"] / median(decoding)
        verdict("of that load, unpacking into fresh memory alone", ratio, at_least=3)


def saved_both_ways(folder, model):
    for kind, compress in KINDS.items():
        sb.sync.save(folder / f"{kind}.sblob", model, compress=compress)
    return {kind: str(folder / f"{kind}.sblob") for kind in KINDS}


def compare(title, rivals, options, least, before=lambda: None):
    print(f"{title}:")
    seconds = interleaved(rivals, options.rounds, before)
    verdict(f"{title}, against raw", seconds["raw"] / seconds["packed"], at_least=least)


def http(folder, options):
    paths = saved_both_ways(folder, published(SMOL))
    with serving(folder, 200e6) as server:
        rivals = {kind: ours(f"{server.url}/fast/{Path(path).name}") for kind, path in paths.items()}
        compare("HTTP at 200 MB/s", rivals, options, 1.4)


def from_disk(folder, options, cache, least):
    paths = saved_both_ways(folder, repeated(options))
    nbytes = os.path.getsize(paths["raw"])
    rivals = {
        kind: Fresh(ours, path, files=[path], cache=cache, nbytes=nbytes) for kind, path in paths.items()
    }
    compare(cache, rivals, options, least)


def warm(folder, options):
    from_disk(folder, options, "warm", 0.75)


def cold(folder, options):
    from_disk(folder, options, "cold", 1.1)


def saving(folder, options):
    model = repeated(options)

    def settle():
        (folder / "m.sblob").unlink(missing_ok=True)
        os.sync()
        warm_memory(size_of(model))

    rivals = {
        kind: partial(sb.sync.save, folder / "m.sblob", model, compress=on) for kind, on in KINDS.items()
    }
    compare("a save with its sync", rivals, options, 1.2, settle)


if __name__ == "__main__":
    options = arguments(__doc__, cases=[sizes, one_core, http, warm, cold, saving])
    for case in options.cases:
        with scratch(options) as folder:
            case(folder, options)
