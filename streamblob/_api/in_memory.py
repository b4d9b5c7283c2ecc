"""Tensors that are loaded already, as the source of a call."""

from __future__ import annotations

from typing import Any

from .._devices.caller import Caller
from .._meter import Meter
from .._save.values import Values
from .._workers import in_worker
from .sources import Origin, Use, Verify
from .weights import Weights


class InMemory(Origin):
    """Tensors that are loaded already."""

    def __init__(self, values: Any, verify: Verify) -> None:
        super().__init__(verify)
        self._checked = isinstance(values, Weights) and values.report.verified
        self.values = Values(values)
        self.gpus = self.values.gpus
        self.caller = Caller.capture(self.gpus)

    async def use(self, use: Use, meter: Meter, *, piecemeal: bool = False) -> None:
        catalog = await in_worker(self.values.as_catalog, "<memory>")
        await use(self.admitted(catalog if self._checked else catalog.without_checks()))
