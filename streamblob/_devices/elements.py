"""Moves elements on the host: gathers, casts, byte swaps and sign flips."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._manifest import Fixes
from .._tensors.dtypes import numpy_dtype


def copy_elements(target: NDArray[Any], target_dtype: str, source: NDArray[Any], source_dtype: str) -> None:
    """Both arrays have raw dtypes; the names say what they hold."""
    if target_dtype == source_dtype:
        np.copyto(target, source)
        return
    # As in torch, a value too large for the narrower type becomes infinity without a word.
    with np.errstate(all="ignore"):
        np.copyto(target.view(_typed(target_dtype)), source.view(_typed(source_dtype)), casting="unsafe")


def _typed(name: str) -> np.dtype[Any]:
    dtype = numpy_dtype(name)
    assert dtype is not None
    return dtype


def fixed(stored: NDArray[Any], dtype: str, fixes: Fixes | None) -> NDArray[Any]:
    """The values that stored elements stand for."""
    if fixes is None or not any(fixes):
        return stored
    values = np.array(stored, order="C")
    components = 2 if dtype.startswith("complex") else 1
    width = values.itemsize // components
    numbers = values.reshape(-1).view(f"u{width}").reshape(-1, components)
    sign_bit = numbers.dtype.type(1 << (8 * width - 1))
    if fixes.byteswap:
        numbers.byteswap(inplace=True)
    if fixes.conjugate and components == 2:
        numbers[:, 1] ^= sign_bit
    if fixes.negate and "int" in dtype:
        np.negative(numbers, out=numbers)
    elif fixes.negate and dtype != "bool":
        numbers ^= sign_bit
    return values
