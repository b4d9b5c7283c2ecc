"""What `load` returns."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from .._report import Report
from .._tensors.handles import is_tensor
from .._tensors.serializers import rebuilt
from .._tensors.tree import DROP, Ref, UniqueNames, map_leaves


class Weights(dict[str, Any]):
    """Tensors by name, nested keys joined with dots. It pickles and copies as a plain dict.

    Attributes:
        report: what the load did.
        metadata: the file's own.
    """

    def __init__(
        self, tensors: Iterable[tuple[str, Any]], report: Report, metadata: dict[str, Any], tree: Any = DROP
    ) -> None:
        super().__init__(tensors)
        self.report = report
        self.metadata = metadata
        self._tree = tree

    def tree(self) -> Any:
        """Everything, nested as it was saved. A tensor that was not selected is left out."""
        if self._tree is DROP:
            return dict(self)
        tree = map_leaves(
            self._tree, lambda _, leaf: self.get(leaf.name, DROP) if isinstance(leaf, Ref) else leaf
        )
        return None if tree is DROP else rebuilt(tree)

    @cached_property
    def extras(self) -> dict[str, Any]:
        """The leaves that are not tensors, by name."""
        extras: dict[str, Any] = {}
        names = UniqueNames()

        def note(name: str, leaf: Any) -> None:
            if not is_tensor(leaf) and not isinstance(leaf, Ref):
                extras[names.claim(name)] = leaf

        if self._tree is not DROP:
            # Tensors that were not selected stay as refs here, or they would show up as None.
            filled = map_leaves(
                self._tree, lambda _, leaf: self.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf
            )
            map_leaves(filled, lambda name, leaf: note(name, rebuilt(leaf)), enter_placeholders=False)
        return extras

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
