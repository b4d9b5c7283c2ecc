"""Gives public objects the names that pickles and `.sblob` files know them by, wherever they are defined."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

# Where release 0.1.0 defined them. Its pickles and its saved dataclasses name these modules.
_FORMER_HOMES = {
    "api.background": ["start_save"],
    "pipeline.report": ["Report"],
    "pipeline.tuning": ["Tuning"],
    "tensors.dist": ["DistTensorView"],
    "tensors.info": ["TensorInfo"],
    "tensors.part": ["Part"],
    "tensors.serializers": ["register_serializer"],
    "tensors.tree": ["Placeholder"],
    "tensors.view": ["TensorView"],
}


def publish(namespace: dict[str, Any]) -> None:
    """Make a public module the home of the private objects in its `__all__`."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, FunctionType):
            value.__name__ = value.__qualname__ = name
        if value.__name__ == name and getattr(value, "__module__", "").startswith("streamblob._"):
            value.__module__ = namespace["__name__"]


def keep_former_homes(public: dict[str, Any]) -> None:
    for home, names in _FORMER_HOMES.items():
        for path in (home.partition(".")[0], home):
            module = sys.modules.setdefault(f"streamblob.{path}", ModuleType(f"streamblob.{path}"))
        vars(module).update({name: public[name] for name in names})
