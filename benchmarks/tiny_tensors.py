"""A verified load of 100,000 tiny tensors, against one of 10,000 and against safetensors."""

import numpy as np
import safetensors.numpy
from harness import arguments, interleaved, scratch, verdict

import streamblob as sb


def main():
    options = arguments(__doc__)
    many = max(10, int(100_000 * options.scale))
    few = many // 10
    rows = np.random.default_rng(0).standard_normal((many, 16), np.float32)
    formats = ("safetensors", "sblob")
    with scratch(options) as folder:
        rivals = {}
        for count in (few, many):
            for suffix in formats:
                path = folder / f"{count}.{suffix}"
                sb.sync.save(path, {f"layers.{n}.bias": rows[n] for n in range(count)})
                rivals[f"streamblob, {path.name}"] = lambda path=path: sb.sync.load(path, verify="require")
        rivals["safetensors.numpy"] = lambda: safetensors.numpy.load_file(folder / f"{many}.safetensors")
        print(f"{few:,} and {many:,} tensors of {rows[0].nbytes} bytes:")
        seconds = interleaved(rivals, options.rounds)
    for suffix in formats:
        ours = seconds[f"streamblob, {many}.{suffix}"]
        verdict(
            f".{suffix}, time over that of {few:,}", ours / seconds[f"streamblob, {few}.{suffix}"], at_most=14
        )
        verdict(f".{suffix}, time over safetensors'", ours / seconds["safetensors.numpy"], at_most=3)


if __name__ == "__main__":
    main()
