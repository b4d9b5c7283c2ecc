"""Time and memory at ten times the bytes, and at ten times the shards. engine.py has the tensors."""

import statistics
from operator import attrgetter

from cases import MIB, arguments, random_model, scratch, verdict
from engine import ours

import streamblob as sb
from streamblob.bench.harness import Fresh, in_turn


def compare(title, nbytes, tensor_bytes, shard_bytes, options):
    with scratch(options) as folder:
        loads = {}
        for name, size in (("usual", nbytes), ("tenfold", 10 * nbytes)):
            sb.sync.save(f"{folder / name}/", random_model(size, tensor_bytes), max_shard_size=shard_bytes)
            files = [str(path) for path in (folder / name).glob("*.safetensors")]
            loads[name] = Fresh(ours, folder / name, files=files, nbytes=int(size))
        runs = {name: [] for name in loads}
        for name in in_turn(list(loads), options.rounds):
            runs[name].append(loads[name].run())
    print(title)
    for what, unit, cost in (
        ("time", "s", attrgetter("seconds")),
        ("growth", "bytes", attrgetter("peak_memory")),
    ):
        usual, tenfold = (statistics.median(map(cost, each)) for each in runs.values())
        verdict(f"{what}, {usual:.3g} to {tenfold:.3g} {unit}", tenfold / usual, at_most=14)


def main():
    options = arguments(__doc__)
    nbytes, shards = 512 * MIB * options.scale, max(2, int(200 * options.scale))
    compare(f"{nbytes / MIB:.0f} MiB, and ten times that", nbytes, 16 * MIB, 1024 * MIB, options)
    compare(f"{shards} shards, and ten times that", shards * MIB // 8, MIB // 8, MIB // 8, options)


if __name__ == "__main__":
    main()
