"""Nested values: how a checkpoint's dicts and lists map to flat names and back."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

MAX_NESTING = 64
MAX_VALUES = 5_000_000

DROP: Any = object()
# The name of a placeholder around a tensor that was saved as a NumPy array.
NUMPY_ARRAY = "numpy.array"


@dataclass(frozen=True, slots=True)
class Ref:
    """Stands in a tree for the tensor of this name."""

    name: str


@dataclass
class Placeholder:
    """An object from a file, left inert: the name of its type and the data that would rebuild it."""

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None

    def __hash__(self) -> int:
        return hash(self.name)

    def __getitem__(self, key: Any) -> Any:
        raise TypeError(self._lacks("items"))

    if not TYPE_CHECKING:

        def __getattr__(self, attribute: str) -> Any:
            raise AttributeError(self._lacks(f"attribute {attribute!r}"))

    def _lacks(self, what: str) -> str:
        return (
            f"the Placeholder for {vars(self).get('name')!r} has no {what}; its data is in .args and .state."
            " Loading with rebuild=True makes standard types, sparse and quantized tensors and a module's"
            " state dict from a PyTorch file"
        )


def map_leaves(
    tree: Any,
    visit: Callable[[str, Any], Any],
    *,
    expand: Callable[[Any], Placeholder | None] | None = None,
    enter_placeholders: bool = True,
) -> Any:
    """Copy a tree with each leaf replaced by `visit(name, leaf)`.

    A name is the keys and positions above the leaf, joined with dots; a bare root is named `""`.
    A placeholder's state is named as if it stood in the placeholder's stead. A leaf that maps to
    `DROP` leaves its dict, or becomes None in a list so that positions hold. `expand` may turn
    any value into a placeholder to walk in its stead.

    Raises:
        ValueError: the tree is too deep or too large, as one that contains itself is.
    """
    budget = MAX_VALUES

    def walk(node: Any, name: str | None, depth: int) -> Any:
        nonlocal budget
        budget -= 1
        if depth > MAX_NESTING:
            raise ValueError(f"values are nested more than {MAX_NESTING} deep, or contain themselves")
        if budget < 0:
            raise ValueError(f"there are more than {MAX_VALUES} nested values")
        node = (expand and expand(node)) or node
        prefix = "" if name is None else name + "."
        if isinstance(node, Mapping):
            mapped = _empty_like(node)
            for key, child in node.items():
                if (value := walk(child, f"{prefix}{key}", depth + 1)) is not DROP:
                    mapped[key] = value
            return mapped
        if type(node) in (list, tuple):
            items = (walk(child, f"{prefix}{at}", depth + 1) for at, child in enumerate(node))
            return type(node)(None if item is DROP else item for item in items)
        if enter_placeholders and isinstance(node, Placeholder):
            args = walk(node.args, f"{prefix}args", depth + 1)
            state = None if node.state is None else walk(node.state, name, depth + 1)
            return Placeholder(node.name, args, None if state is DROP else state)
        return visit(name or "", node)

    return walk(tree, None, 0)


def _empty_like(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    # Keeps an OrderedDict's `_metadata`, which torch modules read, and a Counter's methods.
    if isinstance(mapping, dict) and type(mapping).__module__ == "collections":
        empty = copy.copy(mapping)
        empty.clear()
        return empty
    return {}


class UniqueNames:
    """Tells apart leaves whose paths join to one name, such as `{"a.b": x, "a": {"b": y}}`."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, name: str) -> str:
        """The name itself the first time, then `name#2` and so on."""
        unique = name
        while unique in self._uses:
            self._uses[name] += 1
            unique = f"{name}#{self._uses[name]}"
        self._uses[unique] = 1
        return unique
