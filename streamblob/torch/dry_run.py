"""A dry run of `load_state_dict`, which learns where each tensor of a checkpoint would be copied.

Hooks and `_load_from_state_dict` methods rename, fuse and fill in keys, so only the module can say what
it takes. It is given stand-ins that have a shape and no data, and its copies are noted, not made.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .. import TensorInfo

_NEED_NO_DATA = {
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
    Tensor.is_floating_point,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "is_meta")),
}


def stand_in_for(info: TensorInfo) -> Tensor:
    return torch.empty(info.shape, dtype=getattr(torch, info.dtype), device="meta")


class DryRun(TorchFunctionMode):
    """Runs a module's loading code, and reads a tensor only if that code computes with it.

    Attributes:
        stand_ins: by the checkpoint's names.
        copies: each destination, with the name of the tensor that goes there unchanged, if one does.
        computed_with: the names whose values the module's code looked at.
    """

    def __init__(self, tensors: Mapping[str, TensorInfo], read: Callable[[str], Tensor]) -> None:
        super().__init__()
        self.stand_ins = {name: stand_in_for(info) for name, info in tensors.items()}
        self.copies: list[tuple[Tensor, str | None]] = []
        self.computed_with: set[str] = set()
        self.missing: list[str] = []
        self.unexpected: list[str] = []
        self.errors: list[str] = []
        self._names = {id(stand_in): name for name, stand_in in self.stand_ins.items()}
        self._read = read

    def name_of(self, value: Any) -> str | None:
        return self._names.get(id(value))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and len(args) > 1:
            self.copies.append((args[0], self.name_of(args[1])))
            return args[0]
        if func not in _NEED_NO_DATA:
            args, kwargs = tree_map_only(Tensor, self._with_data, (args, kwargs))
        return func(*args, **kwargs or {})

    def _with_data(self, tensor: Tensor) -> Tensor:
        if (name := self.name_of(tensor)) is None:
            return tensor
        self.computed_with.add(name)
        return self._read(name)

    def run(self, module: nn.Module, state: dict[str, Any], versions: Mapping[str, Any]) -> None:
        """Walk the module as `load_state_dict` does, but for the hooks that expect loaded weights."""

        def visit(each: nn.Module, state: dict[str, Any], prefix: str) -> None:
            version = dict(versions.get(prefix[:-1], {}), assign_to_params_buffers=False)
            with _extra_state_ignored(each):
                each._load_from_state_dict(
                    state, prefix, version, True, self.missing, self.unexpected, self.errors
                )
            for name, child in each._modules.items():
                if child is not None:
                    inner = f"{prefix}{name}."
                    visit(child, {key: state[key] for key in state if key.startswith(inner)}, inner)

        with _loading_by_copy(), self:
            visit(module, dict(state), "")

    def let_hooks_excuse(self, module: nn.Module) -> None:
        """A post-hook may strike names from `missing` and `unexpected`."""
        for each in reversed(list(module.modules())):
            for hook in each._load_state_dict_post_hooks.values():
                hook(each, _IncompatibleKeys(self.missing, self.unexpected))


@contextmanager
def _extra_state_ignored(module: nn.Module) -> Iterator[None]:
    vars(module)["set_extra_state"] = lambda state: None
    try:
        yield
    finally:
        del vars(module)["set_extra_state"]


@contextmanager
def _loading_by_copy() -> Iterator[None]:
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)
