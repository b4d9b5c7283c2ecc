"""The one way in which anything is timed: by `streamblob bench`, and by the cases in benchmarks/."""

from __future__ import annotations

import gc
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from . import fresh, limits, machine
from .results import Run
from .task import Cache

T = TypeVar("T")

_PATIENCE_SECONDS = 1800


def in_turn(rivals: Sequence[T], rounds: int) -> Iterator[T]:
    """Every other round goes backwards, so that none always follows the same one."""
    for number in range(rounds):
        yield from reversed(rivals) if number % 2 else rivals


def set_cache(files: Sequence[str], cache: Cache) -> float | None:
    """Returns the share of the files that the page cache then holds."""
    if cache == "warm":
        limits.read_files(files, 4)
        return machine.cached_share(files)
    machine.evict(files)
    share = machine.cached_share(files)
    # Asking may have brought a few pages in.
    machine.evict(files)
    return share


def timed(function: Callable[[], T], nbytes: int = 0) -> tuple[T, Run, float]:
    """Time a function that needs `nbytes` of fresh memory. Also returns when it began."""
    gc.collect()
    if nbytes:
        machine.warm_memory(nbytes)
    size_before, cpu_before, started = machine.reset_peak_memory(), time.process_time(), time.perf_counter()
    result = function()
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_before
    return result, Run(seconds, cpu_seconds, max(0, machine.peak_memory() - size_before), None), started


def growth_mib(function: Callable[[], object]) -> float:
    """How far above its present size the process grows while the function runs."""
    return timed(function)[1].peak_memory / 2**20


def in_fresh_process(function: Callable[..., T], *args: Any) -> T:
    """The function may be one of the running script's."""
    module = function.__module__
    if module == "__main__":
        module = Path(sys.argv[0]).stem
    with tempfile.TemporaryDirectory() as folder:
        call = (module, function.__name__, args)
        result: T = fresh.in_fresh_process(_call, *call, folder=Path(folder), timeout=_PATIENCE_SECONDS)
    return result


def _call(module: str, name: str, args: Sequence[Any]) -> Any:
    return getattr(importlib.import_module(module), name)(*args)


class Fresh:
    """A rival that gets a new process for each run. `prepare(*args)` returns the function that is timed."""

    def __init__(
        self,
        prepare: Callable[..., Callable[[], object]],
        *args: Any,
        files: Sequence[str] = (),
        cache: Cache = "warm",
        nbytes: int = 0,
    ) -> None:
        module = Path(sys.argv[0]).stem if prepare.__module__ == "__main__" else prepare.__module__
        self._trial = (module, prepare.__name__, args), files, cache, nbytes

    def run(self) -> Run:
        return in_fresh_process(_trial, *self._trial)


def _trial(prepare: tuple[str, str, Sequence[Any]], files: Sequence[str], cache: Cache, nbytes: int) -> Run:
    function = _call(*prepare)
    if files:
        set_cache(files, cache)
    return timed(function, nbytes)[1]


def interleaved(
    rivals: Mapping[str, Fresh | Callable[[], object]],
    rounds: int,
    before: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Print and return each rival's median seconds. One that runs in this process first runs once unseen."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for name in [*(name for name in rivals if callable(rivals[name])), *in_turn(list(rivals), rounds)]:
        before()
        rival = rivals[name]
        times[name].append((rival.run() if isinstance(rival, Fresh) else timed(rival)[1]).seconds)
    medians = {}
    for name, every in times.items():
        medians[name] = statistics.median(seconds := every[-rounds:])
        print(f"  {name}: {medians[name]:.3f} s ({min(seconds):.3f} to {max(seconds):.3f})")
    return medians
