"""Time and memory at ten times the bytes, and at ten times the shards. engine.py has the tensors."""

import statistics
import time

from cases import MIB, arguments, random_model, scratch, verdict

import streamblob as sb
from streamblob.bench.harness import growth_mib, in_fresh_process
from streamblob.bench.limits import read_files
from streamblob.bench.machine import warm_memory


def cost_of_load(folder):
    """Seconds and MiB."""
    files = [str(path) for path in folder.glob("*.safetensors")]
    for path in files:
        read_files([path], 2)
    warm_memory(sum(path.stat().st_size for path in folder.iterdir()))
    seconds = []

    def load():
        started = time.perf_counter()
        weights = sb.sync.load(folder, verify="require")
        seconds.append(time.perf_counter() - started)
        return weights

    growth = growth_mib(load)
    return seconds[0], growth


def compare(title, nbytes, tensor_bytes, shard_bytes, options):
    with scratch(options) as folder:
        folders = [folder / "usual", folder / "tenfold"]
        for path, size in zip(folders, (nbytes, 10 * nbytes), strict=True):
            sb.sync.save(f"{path}/", random_model(size, tensor_bytes), max_shard_size=shard_bytes)
        rounds = [[in_fresh_process(cost_of_load, path) for path in folders] for _ in range(options.rounds)]
    print(title)
    for at, (what, unit) in enumerate([("time", "s"), ("growth", "MiB")]):
        usual, tenfold = (statistics.median(run[at] for run in runs) for runs in zip(*rounds, strict=True))
        verdict(f"{what}, {usual:.3g} to {tenfold:.4g} {unit}", tenfold / usual, at_most=14)


def main():
    options = arguments(__doc__)
    nbytes, shards = 512 * MIB * options.scale, max(2, int(200 * options.scale))
    compare(f"{nbytes / MIB:.0f} MiB, and ten times that", nbytes, 16 * MIB, 1024 * MIB, options)
    compare(f"{shards} shards, and ten times that", shards * MIB // 8, MIB // 8, MIB // 8, options)


if __name__ == "__main__":
    main()
