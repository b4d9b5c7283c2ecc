"""What a call does about the parts of a file that cannot be read. It never passes them over in silence."""

from __future__ import annotations

import warnings
from collections.abc import Container

from .._catalog import Catalog
from .._plan.wanted import Choice
from .._tensors.part import Part
from ..errors import FormatError, printable, some_of


def asked_for(catalog: Catalog, choice: Choice) -> list[str]:
    if isinstance(choice, dict):
        named = (item.name if isinstance(item, Part) else item for item in choice.values())
        return [name for name in named if name in catalog.unreadable] if catalog.unreadable else []
    return [name for name in catalog.unreadable if choice is None or choice(name)]


def refuse(catalog: Catalog, names: Container[str]) -> None:
    if odd := [name for name in catalog.unreadable if name in names]:
        raise FormatError(_worded(catalog, odd))


def pass_over(catalog: Catalog, choice: Choice) -> None:
    """Warn of those that were chosen, or refuse if they were named or are all there is."""
    names = asked_for(catalog, choice)
    if names and (isinstance(choice, dict) or not catalog.rows):
        refuse(catalog, names)
    elif names:
        warnings.warn(printable(_worded(catalog, names)), stacklevel=1)


def _worded(catalog: Catalog, names: list[str]) -> str:
    others = f"; nor can {some_of(names[1:])} be read" if names[1:] else ""
    cure = ". To take the rest, leave that out with select" if catalog.rows else ""
    return f"{catalog.name}: cannot read {names[0]!r}: it {catalog.unreadable[names[0]]}{others}{cure}"
