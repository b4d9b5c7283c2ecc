"""What the benchmark scripts share: interleaved timing, peak memory and verdicts."""

import argparse
import contextlib
import ctypes
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

MIB = 1 << 20
_M_MMAP_THRESHOLD = -3


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="where to write the files, on the disk to be measured")
    return parser.parse_args()


@contextlib.contextmanager
def scratch(options):
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="streamblob-bench-") as folder:
        yield Path(folder)


def random_model(nbytes, tensor_bytes=16 * MIB):
    """float32 tensors of random bits, with memory of their own."""
    block = np.frombuffer(np.random.default_rng(0).bytes(tensor_bytes), np.uint32)
    count = max(1, int(nbytes) // tensor_bytes)
    return {f"layers.{n}.weight": (block + np.uint32(n)).view(np.float32) for n in range(count)}


def always_fresh_pages():
    """Left to adapt, malloc would serve later rounds from pages that earlier ones had touched."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 10)


def interleaved(rivals, rounds, before=lambda: None):
    """Median seconds of each function, run in turn after one round to warm up. Prints them too."""
    times = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, run in rivals.items():
            before()
            started = time.perf_counter()
            result = run()
            times[name].append(time.perf_counter() - started)
            del result
    for name, (_, *seconds) in times.items():
        print(f"  {name}: {statistics.median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def in_fresh_process(function, *args, start_method="spawn"):
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *args).result()


def _status_mib(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def growth_mib(run):
    """How far above its present size the process grows while `run` runs."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_mib("VmRSS")
    run()
    return _status_mib("VmHWM") - before


def verdict(what, value, *, at_least=None, at_most=None, unit="x"):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:g}" if at_most is None else f"at most {at_most:g}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:.2f}{unit} (target: {target}{unit})")
