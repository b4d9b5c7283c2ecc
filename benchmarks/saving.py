"""Saves against safetensors' save_file and fsync, one tensor over 4 GiB, and the memory of convert."""

import os
from functools import partial

import numpy as np
import safetensors.numpy
from cases import MIB, arguments, random_model, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import growth_mib, in_fresh_process, interleaved
from streamblob.bench.machine import warm_memory

GIB = 1024 * MIB
RIVAL = "save_file and fsync"
OURS = ("ours.safetensors", "ours.sblob")


def save_file_and_fsync(path, model):
    safetensors.numpy.save_file(model, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def write_and_fsync(path, model):
    """What the disk allows: on a slow one, every way to save ties."""
    with open(path, "wb") as file:
        file.writelines(model.values())
        file.flush()
        os.fsync(file.fileno())


def speed(folder, options):
    model = random_model(2 * GIB * options.scale)
    nbytes = sum(array.nbytes for array in model.values())
    rivals = {
        "bare write and fsync": partial(write_and_fsync, folder / "bare", model),
        RIVAL: partial(save_file_and_fsync, folder / "theirs.safetensors", model),
        **{name: partial(sb.sync.save, folder / name, model) for name in OURS},
    }

    def settle(is_new):
        for path in folder.iterdir() if is_new else ():
            path.unlink()
        os.sync()  # Or a run would pay for what the one before it left to the disk.
        warm_memory(nbytes)

    for where, is_new in (("to a new path", True), ("over the previous save", False)):
        print(f"Saving {nbytes // MIB} MiB {where}")
        seconds = interleaved(rivals, options.rounds, before=partial(settle, is_new))
        for name in OURS:
            verdict(f"{name} against {RIVAL}", seconds[RIVAL] / seconds[name], at_least=1)


def one_large_tensor(folder, options):
    # Every element differs, so an offset that wraps at 32 bits cannot go unseen.
    count, step = int(4.25 * GIB * options.scale) // 8, 8 * MIB
    for path in (folder / "large.sblob", folder / "large.safetensors"):
        sb.sync.save(path, {"large": np.arange(count, dtype=np.uint64), "after": np.arange(3)})
        loaded = sb.sync.load(path, verify="require")
        equal = loaded["large"].shape == (count,) and loaded["after"].tolist() == [0, 1, 2]
        for at in range(0, count, step):
            equal &= np.array_equal(loaded["large"][at : at + step], np.arange(at, min(count, at + step)))
        outcome = "met   " if equal else "MISSED"
        print(f"{outcome} one tensor of {count * 8 / GIB:.2f} GiB round-trips in {path.suffix}")
        del loaded
        path.unlink()


def growth_of_convert(source, target, options):
    return growth_mib(lambda: sb.sync.convert(source, target, **options))


def memory_of_convert(folder, options):
    source, largest = folder / "source.safetensors", max(1, int(256 * options.scale))
    model = random_model((4 * GIB * options.scale) - 2 * largest * MIB)
    for name in ("embed", "head"):
        model[name] = np.ones(largest * MIB // 4, np.float32)
    largest = max(array.nbytes for array in model.values()) // MIB
    nbytes = sb.sync.save(source, model).bytes_delivered
    print(f"Converting {nbytes // MIB} MiB; the largest tensor has {largest}")
    del model
    cases = {
        "to .sblob": ("copy.sblob", {}),
        "to bfloat16 shards": ("shards", {"dtype": "bfloat16", "max_shard_size": "1GB"}),
    }
    for what, (name, convert_options) in cases.items():
        growth = in_fresh_process(growth_of_convert, source, folder / name, convert_options)
        verdict(f"growth, {what}", growth, at_most=400 + largest, unit=" MiB")


if __name__ == "__main__":
    options = arguments(__doc__)
    for part in (speed, one_large_tensor, memory_of_convert):
        with scratch(options) as folder:
            part(folder, options)
