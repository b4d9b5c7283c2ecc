"""A deep copy of training state of any types, with its tensors in a snapshot's host memory."""

from __future__ import annotations

import copy
from typing import Any

import torch

from .._api.in_memory import InMemory
from .._api.procedures import carry_out_blocking
from .._series.snapshot import Snapshot
from .._tensors.dtensor import is_dtensor
from .._tensors.dtypes import ELEMENT_SIZES
from .._tensors.tree import UniqueNames, map_leaves


def copied(state: Any, snapshot: Snapshot) -> Any:
    """Of a DTensor, this rank's share. The copy is good until the snapshot is used again."""
    found: dict[str, Any] = {}
    names = UniqueNames()

    def note(name: str, leaf: Any) -> None:
        if _is_plain(_local(leaf)):
            found[names.claim(name)] = leaf

    map_leaves(state, note)
    origin = InMemory({name: _local(tensor) for name, tensor in found.items()}, "off")
    on_host = carry_out_blocking(snapshot.take(origin, "torch"))
    return copy.deepcopy(state, {id(tensor): _like(tensor, on_host[name]) for name, tensor in found.items()})


def _local(value: Any) -> Any:
    return value._local_tensor if is_dtensor(value) else value


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.device.type in ("cpu", "cuda")
        and value.layout == torch.strided
        and not value.is_nested
        and str(value.dtype).removeprefix("torch.") in ELEMENT_SIZES
    )


def _like(original: Any, on_host: torch.Tensor) -> Any:
    if is_dtensor(original):
        # Not from_local, which would move the copy back to the mesh's device.
        return type(original)(on_host, original._spec, requires_grad=False)
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(on_host, original.requires_grad)
    return on_host
