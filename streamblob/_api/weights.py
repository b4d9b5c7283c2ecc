"""What `load` returns."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .._report import Report
from .._tensors.dtypes import dtype_name, numpy_dtype
from .._tensors.handles import is_tensor
from .._tensors.memory import framework_of
from .._tensors.serializers import rebuilt
from .._tensors.tree import ATOMS, DROP, NUMPY_ARRAY, Placeholder, Ref, UniqueNames, map_leaves, map_refs


class Weights(dict[str, Any]):
    """Tensors by name, nested keys joined with dots. It pickles and copies as a plain dict.

    Attributes:
        report: what the load did.
        metadata: the file's own.
    """

    def __init__(
        self,
        tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
        report: Report,
        metadata: dict[str, Any],
        tree: Any = DROP,
    ) -> None:
        super().__init__(tensors)
        self.report = report
        self.metadata = metadata
        self._tree = tree

    def tree(self, *, keep_numpy: bool = False) -> Any:
        """Everything, nested as it was saved. A tensor that was not selected is left out.

        Args:
            keep_numpy: give what the file marks as a NumPy array as one, whatever the load's `framework`.
        """
        if self._tree is DROP:
            return dict(self)
        arrays: set[str] = set()

        def unmarked(node: Any) -> Any:
            if isinstance(node, Placeholder) and node.name == NUMPY_ARRAY and isinstance(node.state, Ref):
                arrays.add(node.state.name)
                return node.state
            return None

        def filled(_: str, leaf: Any) -> Any:
            if not isinstance(leaf, Ref):
                return leaf
            tensor = self.get(leaf.name, DROP)
            return _as_numpy(tensor) if keep_numpy and leaf.name in arrays else tensor

        tree = map_leaves(self._tree, filled, expand=unmarked, visit_atoms=False)
        return None if tree is DROP else rebuilt(tree)

    @cached_property
    def extras(self) -> dict[str, Any]:
        """The leaves that are not tensors, by name."""
        return extras_of(self._tree, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def extras_of(tree: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    extras: dict[str, Any] = {}
    names = UniqueNames()

    def note(name: str, leaf: Any) -> None:
        if type(leaf) in ATOMS or not (is_tensor(leaf) or isinstance(leaf, Ref)):
            extras[names.claim(name)] = leaf

    if tree is not DROP:
        # Tensors that were not selected stay as refs here, or they would show up as None.
        filled = map_refs(tree, lambda ref: tensors.get(ref.name, ref))
        map_leaves(filled, lambda name, leaf: note(name, rebuilt(leaf)), enter_placeholders=False)
    return extras


def _as_numpy(tensor: Any) -> Any:
    framework = framework_of(tensor)
    if framework == "torch" and not tensor.is_meta:
        dtype = dtype_name(tensor.dtype)
        if hasattr(np, dtype):
            return tensor.cpu().numpy()
        # torch hands over none of the types that ml_dtypes adds, only their bits.
        bits = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
        return tensor.cpu().view(bits).numpy().view(numpy_dtype(dtype))
    return tensor.get() if framework == "cupy" else tensor
