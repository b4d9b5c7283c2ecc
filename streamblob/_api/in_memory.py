"""Tensors that are loaded already, as the source of a call."""

from __future__ import annotations

from typing import Any

from .._devices.caller import Caller
from .._meter import Meter
from .._save.values import Values
from .._tuning import Sizes, Tuning
from .._workers import entered, in_worker
from .sources import Origin, Use, Verify
from .weights import Weights


class InMemory(Origin):
    """Tensors that are loaded already."""

    def __init__(self, values: Any, verify: Verify, tuning: Tuning | None) -> None:
        super().__init__(verify)
        self._checked = isinstance(values, Weights) and values.report.verified
        self.values = Values(values)
        self._caller = Caller.capture(self.values.gpus)
        self._tuning = tuning

    async def use(self, use: Use, meter: Meter, *, piecemeal: bool = False) -> None:
        async with entered(Sizes.of(self._tuning).transfers(self._caller)) as transfers:
            await in_worker(transfers.wait_for_caller, self.values.gpus)
            await use(self.admitted(self.values.as_catalog(transfers, "<memory>", checked=self._checked)))
