"""Says when a cast may have changed what a checkpoint means."""

from __future__ import annotations

import re
import warnings

import numpy as np

from .._catalog import Catalog
from .._native import Table
from .._plan.outputs import Outputs
from ..errors import printable, some_of

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}
_COUNTER = re.compile(r"(^|[._])(steps?|iter(ation)?s?|counts?|counter|epochs?|updates|tracked)$")
_SCALE = re.compile(r"(^|[._])(scales?|absmax|quant_map|zeros|zero_points?|SCB)([._]|$)")
_QUANTIZED = ("int8", "uint8", "int32", "uint32", "float8", "float4")
# Any large tensor has a few values that float16 takes for zero, and no worse for it.
_NOTABLE_UNDERFLOW = 0.01


class CastWarnings:
    def __init__(self, catalog: Catalog, outputs: Outputs) -> None:
        self._source = catalog.name
        self._found: dict[str, list[str]] = {}
        rounds = [
            form.info.dtype != form.stored.dtype
            and _MANTISSA_BITS[form.info.dtype] < _MANTISSA_BITS[form.stored.dtype]
            for form in outputs.forms
        ]
        if not any(rounds):
            return
        is_quantized = any(layout.dtype.startswith(_QUANTIZED) for layout in catalog.columns.layouts)
        for form, row in zip(outputs.form.tolist(), outputs.rows.tolist(), strict=True):
            info, name = outputs.forms[form].info, catalog.columns.names[row]
            if rounds[form] and info.numel == 1 and _COUNTER.search(name):
                self._add(f"{info.dtype} rounds these counters, and may stop them from advancing", name)
            elif rounds[form] and is_quantized and _SCALE.search(name):
                self._add(f"{info.dtype} rounds these scales of quantized weights", name)

    def _add(self, change: str, name: str) -> None:
        self._found.setdefault(change, []).append(name)

    def note(self, outputs: Outputs, losses: Table) -> None:
        for at in np.flatnonzero(losses["overflows"] | losses["underflows"]).tolist():
            info, (overflows, underflows) = outputs.forms[outputs.form[at]].info, losses[at].item()
            if overflows:
                self._add(f"values too large for {info.dtype} became infinite in", outputs.keys[at])
            if underflows > _NOTABLE_UNDERFLOW * info.numel:
                self._add(f"values too small for {info.dtype} became zero in", outputs.keys[at])

    def give(self) -> None:
        if self._found:
            changes = "; ".join(f"{change}: {some_of(names)}" for change, names in self._found.items())
            message = (
                f"casting may change what {self._source} means: {changes}. Keep their dtype to avoid that"
            )
            warnings.warn(printable(message), RuntimeWarning, stacklevel=1)
