"""How much a slice of a 256 MiB tensor reads beyond its own size, and how long it takes."""

import math
from functools import partial

import cases
import numpy as np
from safetensors import safe_open

import streamblob as sb
from streamblob.bench.harness import interleaved


def slice_with_safetensors(path, index):
    with safe_open(path, "numpy") as file:
        return file.get_slice("w")[index]


def load_part(path, index):
    return sb.sync.load(path, select=[sb.Part("w", index)], verify="require")


def main():
    options = cases.arguments(__doc__)
    side = math.isqrt(int(256 * cases.MIB * options.scale) // 4) // 8 * 8
    whole = np.random.default_rng(0).random((side, side), np.float32)
    # Off the checksums' boundaries, which is the worst case.
    eighth = slice(3 * side // 8 + 1, 4 * side // 8 + 1)
    indexes = {"rows": np.s_[eighth], "columns": np.s_[:, eighth]}
    with cases.scratch(options) as folder:
        paths = [folder / "w.sblob", folder / "w.safetensors"]
        for path in paths:
            sb.sync.save(path, {"w": whole})
            path.read_bytes()  # A save need not leave its file in the page cache.
        for what, index in indexes.items():
            print(f"An eighth of the {what} of {whole.nbytes / cases.MIB:.0f} MiB, from the page cache")
            rivals = {f"streamblob, {path.suffix}": partial(load_part, path, index) for path in paths}
            rivals["safetensors, unchecked"] = partial(slice_with_safetensors, paths[1], index)
            interleaved(rivals, options.rounds)
            for path in paths:
                weights = load_part(path, index)
                assert np.array_equal(weights["w"], whole[index])
                ratio = weights.report.bytes_read / weights["w"].nbytes
                if what == "rows":
                    cases.verdict(f"bytes read over the slice's own, {path.suffix}", ratio, at_most=1.3)
                else:
                    print(f"       bytes read over the slice's own, {path.suffix}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
