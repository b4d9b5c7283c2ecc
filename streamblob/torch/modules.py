"""`load_module`: `load_state_dict`, straight from a checkpoint into the module's own memory."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import MismatchError, Report, StreamBlobError, Tuning, sync
from ..errors import some_of
from .rehearsal import Rehearsal
from .slots import Slot, install, memory_for, slots_of, tie_of

_CASTABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_SHOWN = 8


def load_module(
    module: nn.Module,
    source: Any,
    *,
    strict: bool = True,
    prefix: str = "",
    device: str | int | torch.device | None = None,
    verify: Literal["auto", "require", "off"] = "auto",
    tuning: Tuning | None = None,
    progress: Callable[[int, int], None] | None = None,
    format: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    """Fill a module's parameters and buffers in place, and give memory to those on the meta device.

    Each keeps its dtype, layout, ties and `requires_grad`; a DTensor gets this rank's share. Load hooks
    and `set_extra_state` work as in `load_state_dict`, but pre-hooks run twice: first in a dry run.

    Args:
        strict: if false, missing and unexpected names are listed in the report, not refused.
        prefix: load only the names that begin so, less that beginning: `"model."` for
            `{"model": state_dict, ...}`, `"module."` for what DistributedDataParallel saved.
        device: where tensors on the meta device go; by default torch's default device, or a DTensor's mesh.

    Raises:
        MismatchError: names, shapes or dtypes do not fit. Nothing has been written.
        StreamBlobError: as for `streamblob.load_into`. Tensors on the meta device are still there.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"load_module takes a module and then a source, not a {type(module).__name__} first")
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    place = None if device is None else torch.device(device)
    with sync.open(source, verify=verify, format=format, storage_options=storage_options) as checkpoint:
        read = partial(checkpoint.load, framework="torch", verify=verify, tuning=tuning)
        rehearsal = Rehearsal(checkpoint.tensors, lambda name: read(select=[name])[name])
        outline = read(select=[])
        outline.update(rehearsal.stand_ins)
        state, versions = _state_dict_in(outline.tree(), prefix)
        rehearsal.run(module, state, versions)
        slots = list(slots_of(module))
        filled = {tie_of(destination) for destination, _ in rehearsal.copies}
        if problems := _problems(module, slots, filled, rehearsal, strict):
            raise MismatchError(
                f"{type(module).__name__} does not fit {some_of(checkpoint.files, 1)}, so nothing was"
                f" written: {'; '.join(problems)}{_advice(rehearsal, state, prefix)}"
            )

        direct = _direct_copies(rehearsal, slots)
        skipped = set(rehearsal.unexpected)
        used = tree_leaves([value for key, value in state.items() if key not in skipped])
        needed = {*map(rehearsal.name_of, used), *rehearsal.computed_with}
        values = read(select=[name for name in checkpoint.tensors if name in needed and name not in direct])

        on_meta = {tie_of(slot.tensor): slot.tensor for slot in slots if slot.tensor.is_meta}
        memories = {tie: memory_for(tensor, place) for tie, tensor in on_meta.items() if tie in filled}
        targets = {name: memories.get(tie_of(tensor), tensor) for name, tensor in direct.items()}
        for tie in memories.keys() - map(tie_of, direct.values()):
            # A module may keep "what it had" for a key that is absent, as BatchNorm does its counter.
            memories[tie].zero_()
        try:
            report = checkpoint.load_into(
                targets, select=list(targets), verify=verify, tuning=tuning, progress=progress
            )
        except StreamBlobError as error:
            error.untrusted = tuple(name for name in error.untrusted if not direct[name].is_meta)
            raise

    install(slots, memories)
    # The real run. Copying a tensor onto itself costs nothing, so it does only what is left: hooks,
    # extra state and computed values.
    values.update({**rehearsal.stand_ins, **values, **targets})
    state, _ = _state_dict_in(values.tree(), prefix)
    state._metadata = versions  # type: ignore[attr-defined]
    result = nn.Module.load_state_dict(module, state, strict=False)
    tied = {slot.name for slot in slots if tie_of(slot.tensor) in filled}
    absent = [*result.missing_keys, *(slot.name for slot in slots if slot.tensor.is_meta)]
    unverified = tuple(dict.fromkeys(report.unverified + values.report.unverified))
    return replace(
        report,
        verified=report.verified and not unverified,
        unverified=unverified,
        bytes_read=report.bytes_read + values.report.bytes_read,
        bytes_delivered=report.bytes_delivered + values.report.bytes_delivered,
        missing=tuple(name for name in dict.fromkeys(absent) if name not in tied),
        unexpected=tuple(result.unexpected_keys),
    )


def _state_dict_in(tree: Any, prefix: str) -> tuple[OrderedDict[str, Any], dict[str, Any]]:
    """The flat state dict under a prefix, and the versions of the modules that saved it."""
    state: OrderedDict[str, Any] = OrderedDict()
    versions = {}

    def add(node: Any, path: str) -> None:
        if isinstance(node, Mapping) and not path.endswith("_extra_state."):
            for name, version in getattr(node, "_metadata", {}).items():
                if (owner := f"{path}{name}." if name else path).startswith(prefix):
                    versions[owner[len(prefix) : -1]] = {**version, "assign_to_params_buffers": False}
            for key, child in node.items():
                add(child, f"{path}{key}.")
        elif path.startswith(prefix):
            state[path[len(prefix) : -1]] = node

    add(tree, "")
    return state, versions


def _direct_copies(rehearsal: Rehearsal, slots: list[Slot]) -> dict[str, Tensor]:
    """The tensors that can be read straight into their one destination."""
    own = {id(slot.tensor) for slot in slots}
    uses = Counter(name for name, _ in {(name, tie_of(tensor)) for tensor, name in rehearsal.copies})
    return {
        name: tensor
        for tensor, name in rehearsal.copies
        if name is not None
        and uses[name] == 1
        and name not in rehearsal.computed_with
        and id(tensor) in own
        and tensor.device.type in ("cpu", "cuda", "meta")
        and (tensor.is_floating_point() or tensor.dtype == rehearsal.stand_ins[name].dtype)
    }


def _problems(
    module: nn.Module, slots: list[Slot], filled: set[Hashable], rehearsal: Rehearsal, strict: bool
) -> list[str]:
    problems = [error.strip().rstrip(".") for error in rehearsal.errors]
    for tensor, name in rehearsal.copies:
        if name is not None and not _may_cast(stored := rehearsal.stand_ins[name].dtype, tensor.dtype):
            problems.append(f"{name!r} is {tensor.dtype} and the checkpoint's is {stored}")
    if len(problems) > _SHOWN:
        problems[_SHOWN:] = [f"{len(problems) - _SHOWN} more do not fit"]
    if not strict:
        return problems

    tied = {slot.name for slot in slots if tie_of(slot.tensor) in filled}
    rehearsal.missing[:] = [name for name in rehearsal.missing if name not in tied]
    accounted_for = tied.union(rehearsal.missing)
    if rehearsal.missing or rehearsal.unexpected:
        rehearsal.let_hooks_excuse(module)
    if unsaved := [slot.name for slot in slots if slot.tensor.is_meta and slot.name not in accounted_for]:
        problems.append(
            f"on the meta device and in no state dict: {some_of(unsaved)} (give these their values first,"
            " or pass strict=False and do it afterwards)"
        )
    if rehearsal.unexpected:
        problems.insert(0, f"unexpected in the checkpoint: {some_of(rehearsal.unexpected)}")
    if rehearsal.missing:
        problems.insert(0, f"missing from the checkpoint: {some_of(rehearsal.missing)}")
    return problems


def _may_cast(stored: torch.dtype, wanted: torch.dtype) -> bool:
    """Quantized weights taken as plain floats, or floats cut to integers, would be silently wrong."""
    integers = not any(dtype.is_floating_point or dtype.is_complex for dtype in (stored, wanted))
    return stored == wanted or integers or {stored, wanted} <= _CASTABLE


def _advice(rehearsal: Rehearsal, state: Mapping[str, Any], prefix: str) -> str:
    """The cure, where the names differ only in how they begin."""
    if not rehearsal.missing:
        return ""
    if prefix and not state:
        return f". No name in it begins with {prefix!r}"
    wanted = rehearsal.missing[0]
    for key in state:
        if key.endswith(f".{wanted}"):
            return f". It has {key!r}: pass prefix={prefix + key.removesuffix(wanted)!r}"
        if wanted.endswith(f".{key}"):
            return f". It has {key!r}: load it into the submodule {wanted.removesuffix(f'.{key}')!r}"
    return ""
