"""Tells a converted copy of a checkpoint from another model that shares its folder."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from .._catalog import Catalog
from .._meter import Meter
from .._open.opener import Opener, Rival
from .._open.resolver import Preferences
from .._run.statistics import digests_of
from .._tensors.info import TensorInfo
from .._tensors.part import Part
from .._workers import entered
from ..errors import FormatError, TruncatedError
from .loading import Request, load_from
from .sources import Origin, Use

_SAMPLED_VALUES = 256


class _Unchecked(Origin):
    """A sample is not handed on, and checking it would read a whole chunk for each tensor."""

    def __init__(self, catalog: Catalog) -> None:
        super().__init__("off")
        self._catalog = catalog

    async def use(self, use: Use, meter: Meter, *, piecemeal: bool = False) -> None:
        await use(self.admitted(self._catalog))


async def refuse_if_different(chosen: Catalog, rival: Rival) -> None:
    """Compares names, types, shapes and some values of every tensor; all of them if the rival came later."""
    async with entered(ExitStack()) as resources:
        opener = Opener(resources, Preferences(), verify=False)
        try:
            other = (await opener.open(rival.locations, Meter())).catalog
        except (FormatError, TruncatedError, FileNotFoundError):
            return  # Such as a Git LFS pointer, which is no model to anyone.
        ours, theirs = chosen.infos(), other.infos()
        # One format may hold a tie once where another holds it twice.
        fewer, more = sorted((ours, theirs), key=len)
        if any(name not in more or _kind(info) != _kind(more[name]) for name, info in fewer.items()):
            raise rival.error
        parts = [_sample(info) for info in fewer.values() if info.nbytes and not info.quantization]
        if await _bytes_of(chosen, parts) != await _bytes_of(other, parts):
            raise rival.error
        # What only the rival has must be a tie, or the chosen one is a part of the model.
        extra = [_sample(info) for name, info in theirs.items() if name not in ours and info.nbytes]
        if extra and not {*await _bytes_of(other, extra)} <= {*await _bytes_of(other, parts)}:
            raise rival.error
        if rival.is_later:
            # A few steps of training may change no value that was sampled.
            old = await digests_of(chosen.without_checks(), ours.values(), None, Meter())
            new = await digests_of(other.without_checks(), theirs.values(), None, Meter())
            known = set(old.values())
            if any(digest != old.get(name, digest) or digest not in known for name, digest in new.items()):
                raise rival.error


def _kind(info: TensorInfo) -> tuple[Any, ...]:
    return info.dtype, info.shape


def _sample(info: TensorInfo) -> Part | str:
    # From the middle, because an embedding's first and last rows may be padding.
    rows = tuple(length // 2 for length in info.shape[:-1])
    return Part(info.name, (*rows, slice(_SAMPLED_VALUES))) if info.shape else info.name


async def _bytes_of(catalog: Catalog, parts: list[Part | str]) -> list[bytes]:
    samples = await load_from(_Unchecked(catalog), Request("cpu", "numpy", parts, None, None), None).work()
    return [sample.tobytes() for sample in samples.values()]
