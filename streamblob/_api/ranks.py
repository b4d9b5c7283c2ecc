"""A folder that many processes save together and read apart. The adapter carries their messages.

The coordinator opens a `JointSave` and hands each rank an `Assignment`. Each rank writes its shards and sends
back what it has `Written`. The coordinator adds one shard with the nested values, and commits the index.
"""

from __future__ import annotations

import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._devices.caller import Caller
from .._formats import index, registry
from .._io.base import Location
from .._io.locate import locate
from .._manifest import Contents
from .._meter import Meter
from .._save.commit import FolderSave
from .._save.destination import Destination
from .._save.values import Values
from .._tensors.dist import DistTensorView
from .._tensors.info import Shape
from .._tensors.memory import framework_of
from .._tensors.tree import DROP, Ref
from .._tuning import Tuning
from .._workers import in_worker
from ..errors import FormatError, SourceError, some_of
from .checkpoint import BlockingCheckpoint
from .jobs import Job
from .saving import fill_with
from .sources import StorageOptions, Target

_FORMAT = "sblob"


class Assignment(NamedTuple):
    save_id: str
    rank: int
    ranks: int


class Block(NamedTuple):
    """The elements of the tensor `name`, of `shape`, that begin at `offsets`."""

    name: str
    shape: Shape
    offsets: Shape
    data: Any


class Held(NamedTuple):
    """How much of a tensor one shard holds."""

    name: str
    shard: str
    nbytes: int
    whole_nbytes: int


class Written(NamedTuple):
    """What a rank has put on storage.

    Attributes:
        tree: its tensors and other values by name, with a `Ref` for each tensor, nested ones too.
        numpy: the tensors that were NumPy arrays.
    """

    shards: list[str]
    held: list[Held]
    tree: dict[str, Any]
    numpy: list[str]


@dataclass(frozen=True)
class Folder:
    """Where and how to save. Each process makes its own."""

    target: Target
    chunk_size: int | str | None = None
    tuning: Tuning | None = None
    storage_options: StorageOptions = None
    compress: bool = False

    def destination(self) -> Destination:
        location = locate(self.target, self.storage_options)
        if location.is_stream:
            raise TypeError("ranks save into a folder, given by its path or URL, not into a stream")
        return Destination(
            location, format_name=_FORMAT, chunk_size=self.chunk_size, max_shard_size=None, tuning=self.tuning
        )

    def _save(self, save_id: str) -> FolderSave:
        return FolderSave(self.destination().location, registry.by_name(_FORMAT), save_id)

    def _write(
        self, assignment: Assignment, number: int, values: Values, tree: Any, metadata: Mapping[str, Any]
    ) -> str:
        destination = self.destination()
        shard = self._save(assignment.save_id).shard(number, assignment.ranks + 1)
        contents = Contents(
            values.items, dict(metadata), tree, assignment.save_id, destination.chunk_size, self.compress
        )
        caller = Caller.capture(values.gpus)

        async def work() -> None:
            await in_worker(destination.settle)
            await in_worker(destination.check, contents)
            await destination.write_file(shard, contents, fill_with(values), caller, Meter())

        Job(work).run_blocking()
        return shard.basename

    def write(self, assignment: Assignment, blocks: Iterable[Block], others: Mapping[str, Any]) -> Written:
        """Write one rank's tensors, and any that are nested in its `others`."""
        files = [Values(values) for values in _by_file(blocks, others)]
        _check(Contents([], tree=files[0].tree))
        written = Written([], [], files[0].tree, [])
        for extra, values in enumerate(files):
            shard = self._write(
                assignment, assignment.rank + extra * (assignment.ranks + 1), values, DROP, {}
            )
            written.shards.append(shard)
            for info, aliases, whole in values.items:
                whole_nbytes = math.prod(whole[0]) * info.element_size if whole else info.nbytes
                written.held.extend(Held(n, shard, info.nbytes, whole_nbytes) for n in (info.name, *aliases))
            memories = values.memories.items()
            written.numpy.extend(name for name, memory in memories if framework_of(memory.owner) == "numpy")
        return written


def _check(contents: Contents) -> None:
    """Refuse a value now, not when the coordinator writes it after all the tensors."""
    writer = registry.by_name(_FORMAT).writer
    assert writer is not None
    writer.check(contents)


def _by_file(blocks: Iterable[Block], others: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A file holds a name once, so a rank with several blocks of one tensor writes several files."""
    files: list[dict[str, Any]] = [{}]
    uses: Counter[str] = Counter()
    for name, shape, offsets, data in blocks:
        if 0 in shape:
            files[0][name] = data.reshape(shape)
        elif 0 not in data.shape:
            region = (range(at, at + size) for at, size in zip(offsets, data.shape, strict=True))
            if uses[name] == len(files):
                files.append({})
            files[uses[name]][name] = DistTensorView._of_region(shape, data, region)
            uses[name] += 1
    files[0].update(others)
    return files


class JointSave:
    """The coordinator's side. Until `commit` or `abandon`, other saves leave this one's shards alone."""

    def __init__(self, folder: Folder, ranks: int, metadata: Mapping[str, Any]) -> None:
        _check(Contents([], dict(metadata)))
        self._metadata = metadata
        self._folder = folder
        self._save = folder._save(secrets.token_hex(16))
        self.assignments = [Assignment(self._save.save_id, rank, ranks) for rank in range(ranks)]
        self._running = ExitStack()
        _blocking(lambda: self._running.enter_context(self._save.running()), after=self._save.folder)

    def commit(self, written: Sequence[Written], tree: Any, notes: Mapping[str, Any]) -> None:
        """Make the ranks' shards the checkpoint. `tree` nests what they wrote; `notes` join the metadata."""
        metadata = {**self._metadata, **notes}
        held = [each for rank in written for each in rank.held]
        shards = [shard for rank in written for shard in rank.shards]
        sizes = _whole_sizes(held)
        last = self._folder._write(self.assignments[0], len(self.assignments), Values({}), tree, metadata)
        weight_map = {each.name: each.shard for each in held}
        listed = index.Index(sorted([*shards, last]), weight_map, sum(sizes.values()), self._save.save_id)

        def finish() -> None:
            self._require_visible(shards)
            self._save.commit(listed)
            self._running.close()

        _blocking(finish)

    def abandon(self) -> None:
        """Remove what the ranks have written, unless it is committed. Safe to repeat."""
        signal = SourceError("the save was abandoned")
        with suppress(SourceError):
            _blocking(lambda: self._running.__exit__(SourceError, signal, None))

    def _require_visible(self, shards: Sequence[str]) -> None:
        folder = self._save.folder
        if foreign := [shard for shard in shards if self._save.save_id not in shard]:
            raise SourceError(f"{some_of(foreign)} is from another save; one writer runs one save at a time")
        if unseen := sorted(set(shards) - set(folder.listing() or ())):
            raise SourceError(
                f"{folder.name}: the coordinator cannot see {some_of(unseen)}, written by other ranks."
                " All ranks must save to one folder, on storage that they share"
            )


def _whole_sizes(held: Sequence[Held]) -> dict[str, int]:
    sizes = {each.name: each.whole_nbytes for each in held}
    found: Counter[str] = Counter()
    for each in held:
        found[each.name] += each.nbytes
    if unfit := {each.name: None for each in held if found[each.name] != each.whole_nbytes}:
        raise FormatError(
            f"the parts of {some_of(unfit)} do not make up the whole, so nothing was saved."
            " Every rank that holds a part must join the save, with the same shape and dtype"
        )
    return sizes


def _blocking(function: Callable[[], object], after: Location | None = None) -> None:
    """Run once this process's earlier saves to `after` have ended."""
    Job(lambda: in_worker(function, shielded=True), target=after).run_blocking()


def saved_tree(checkpoint: BlockingCheckpoint) -> Any:
    """An open checkpoint's nested values, with a `Ref` for each tensor."""
    tree = checkpoint._require_open().catalog.tree
    return {name: Ref(name) for name in checkpoint.tensors} if tree is DROP else tree


def save_id(checkpoint: BlockingCheckpoint) -> str | None:
    return checkpoint._require_open().catalog.shards[0].manifest.save_id
