"""`snapshot`."""

from __future__ import annotations

from typing import Any

from .._catalog import Catalog
from .._devices.placement import Place
from .._meter import Meter
from .._plan.outputs import Form, Outputs
from .._run.reading import Filled, Reading
from .._save.values import note_origin
from .._tensors.info import TensorInfo, renamed
from .._tensors.memory import framework_of
from .._tensors.serializers import rebuilt
from .._tensors.ties import numbered
from .._tensors.tree import map_refs
from .._tuning import Tuning
from ..errors import FormatError, some_of
from .in_memory import InMemory
from .jobs import Job


def snapshot(values: Any, *, tuning: Tuning | None = None) -> Job[Any]:
    """Copy nested values to host memory, to be saved while training goes on.

    Ties, layouts and the devices that `save` records are kept. torch tensors stay torch tensors, and
    all others become NumPy arrays.
    """
    origin = InMemory(values, "off")

    async def work() -> Any:
        return rebuilt(await host_copy(origin, tuning))

    return Job(work)


async def host_copy(origin: InMemory, tuning: Tuning | None) -> Any:
    """The values with copies for their tensors, and placeholders for the types that have serializers."""
    meter = Meter()
    taken = origin.values
    if shares := [item.info.name for item in taken.items if item.whole]:
        raise FormatError(
            f"{some_of(shares)} is one rank's share; use torch.distributed.checkpoint.async_save"
        )
    copies: dict[str, Any] = {}

    async def use(catalog: Catalog) -> None:
        def place_of(info: TensorInfo) -> Place:
            return Place("torch" if framework_of(taken.memories[info.name].owner) == "torch" else "numpy")

        infos = [item.info for item in taken.items]
        forms = numbered(
            Form.fresh(renamed(info, ""), None, renamed(info, ""), place_of(info)) for info in infos
        )
        aliases = {item.info.name: list(item.aliases) for item in taken.items}
        outputs = Outputs.of(list(aliases), [catalog.rows[name] for name in aliases], *forms, aliases)
        await Reading(catalog, outputs, caller=origin.caller, tuning=tuning, meter=meter).run(deliver)

    async def deliver(batch: Filled) -> None:
        for keys, form, memory in batch.memories():
            note_origin(memory.owner, form.info)
            copies.update(dict.fromkeys(keys, memory.owner))

    try:
        await origin.use(use, meter)
        return map_refs(taken.tree, lambda ref: copies[ref.name])
    finally:
        # A cycle through these closures must not keep a whole model until the next collection.
        copies.clear()
