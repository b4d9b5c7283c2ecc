"""What the benchmark scripts share: options, a scratch folder and verdicts."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np

MIB = 1 << 20


def arguments(description, cases=()):
    parser = argparse.ArgumentParser(description=description)
    by_name = {case.__name__: case for case in cases}
    if cases:
        parser.add_argument("--case", action="append", choices=by_name, help="only this one; may be repeated")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="where to write the files, on the disk to be measured")
    options = parser.parse_args()
    options.cases = [by_name[name] for name in (cases and options.case) or by_name]
    return options


@contextlib.contextmanager
def scratch(options):
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="streamblob-bench-") as folder:
        yield Path(folder)


def random_model(nbytes, tensor_bytes=16 * MIB):
    """float32 tensors of random bits, with memory of their own."""
    block = np.frombuffer(np.random.default_rng(0).bytes(tensor_bytes), np.uint32)
    count = max(1, int(nbytes) // tensor_bytes)
    return {f"layers.{n}.weight": (block + np.uint32(n)).view(np.float32) for n in range(count)}


def verdict(what, value, *, at_least=None, at_most=None, unit="x"):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:.2f}{unit} (target: {target}{unit})")
