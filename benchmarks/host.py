"""A verified load to the host from a warm cache, against safetensors unverified and against bare threads.

It runs in one process, to be quick. `streamblob bench` gives each run a fresh one.
"""

import safetensors.numpy
import safetensors.torch
from harness import MIB, always_fresh_pages, arguments, interleaved, scratch, verdict

import streamblob as sb
from streamblob._tuning import Sizes, usable_cores
from streamblob.bench.limits import read_files
from streamblob.bench.machine import warm_memory
from streamblob.bench.model import write_model


def main():
    options = arguments(__doc__)
    always_fresh_pages()
    with scratch(options) as folder:
        nbytes = write_model(folder, int(2048 * MIB * options.scale)).bytes_delivered
        files = sorted(map(str, folder.glob("*.safetensors")))

        def cloned(file):
            return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}

        ways = {
            "safetensors.torch, mmap and clone": cloned,
            "safetensors.torch, pread": lambda file: safetensors.torch.load_file(file, backend="pread"),
            "safetensors.numpy.load_file": safetensors.numpy.load_file,
            "safetensors.numpy, pread": lambda file: safetensors.numpy.load_file(file, backend="pread"),
        }
        bare = {
            f"bare preadv and CRC32, {n} threads": lambda n=n: read_files(files, n, checksum=True, keep=True)
            for n in sorted({usable_cores(), Sizes.of(None).workers})
        }
        print(f"To the host, warm, {nbytes / 1e9:.2f} GB:")
        seconds = interleaved(
            {
                "streamblob, NumPy": lambda: sb.sync.load(folder, verify="require"),
                "streamblob, torch": lambda: sb.sync.load(folder, verify="require", framework="torch"),
                **{name: lambda way=way: list(map(way, files)) for name, way in ways.items()},
                **bare,
            },
            options.rounds,
            before=lambda: warm_memory(nbytes),
        )
    for ours in ("streamblob, NumPy", "streamblob, torch"):
        print(f"{ours}: {nbytes / seconds[ours] / 1e9:.2f} GB/s, verified")
        for rivals, target in ((ways, 1.2), (["safetensors.numpy.load_file"], 1), (bare, 0.9)):
            rival = min(rivals, key=seconds.get)
            verdict(f"against {rival}", seconds[rival] / seconds[ours], at_least=target)


if __name__ == "__main__":
    main()
