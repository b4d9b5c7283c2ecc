"""Gives public objects the names that pickles and `.sblob` files know them by, wherever they are defined."""

from __future__ import annotations

import sys
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

# For each module that release 0.1.0's pickles and saved dataclasses name: where its names are now.
_FORMER_HOMES = {
    "api.background": ("_api.background", "start_save"),
    "api.checkpoint": ("_api.checkpoint", "Checkpoint", "BlockingCheckpoint"),
    "api.creating": ("_api.creating", "Writer", "BlockingWriter"),
    "api.ranks": ("_api.ranks", "Folder"),
    "api.weights": ("_api.weights", "Weights"),
    "pipeline.report": ("_report", "Report"),
    "pipeline.tuning": ("_tuning", "Tuning"),
    "tensors.blob": ("_tensors.blob", "TensorBlob"),
    "tensors.dist": ("_tensors.dist", "DistTensorView"),
    "tensors.info": ("_tensors.info", "TensorInfo"),
    "tensors.memory": ("_tensors.memory", "Memory"),
    "tensors.part": ("_tensors.part", "Part"),
    "tensors.serializers": ("_tensors.serializers", "register_serializer"),
    "tensors.tree": ("_tensors.tree", "Placeholder"),
    "tensors.view": ("_tensors.view", "TensorView"),
}


def publish(namespace: dict[str, Any]) -> None:
    """Make a public module the home of the private objects in its `__all__`."""
    for name in namespace["__all__"]:
        value = namespace[name]
        if isinstance(value, FunctionType):
            value.__name__ = value.__qualname__ = name
        if value.__name__ == name and getattr(value, "__module__", "").startswith("streamblob._"):
            value.__module__ = namespace["__name__"]


def keep_former_homes() -> None:
    for home, (present, *names) in _FORMER_HOMES.items():
        for path in (home.partition(".")[0], home):
            module = sys.modules.setdefault(f"streamblob.{path}", ModuleType(f"streamblob.{path}"))
        defined = vars(import_module(f"streamblob.{present}"))
        vars(module).update({name: defined[name] for name in names})
