"""Which files of a folder are its model: the one answer that every call goes by."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_args

from .._formats import folders, index, owners, registry
from .._formats.folders import DCP_ITEMS, DCP_METADATA
from .._formats.owners import Owner
from .._io.base import Location
from ..errors import FormatError, MissingVariantError, printable, some_of
from .parsing import read_small

_log = logging.getLogger("streamblob")
# What counts in a folder that has no configuration to tell its owner.
_ANYONES = [*owners.NAMES["transformers"][:2], *owners.NAMES["diffusers"], *owners.NAMES["transformers"][2:]]


@dataclass(frozen=True)
class Preferences:
    """What the caller has said of which files it means."""

    format_name: str | None = None
    owner: Owner | None = None
    variant: str | None = None

    def __post_init__(self) -> None:
        if self.owner not in (None, *get_args(Owner)):
            raise ValueError(f"owner must be one of {some_of(get_args(Owner))}, not {self.owner!r}")
        if self.variant and ("/" in self.variant or not self.variant.isprintable()):
            raise ValueError(f'a variant is a word such as "fp16", not {self.variant!r}')

    @property
    def standard_names(self) -> list[str]:
        names = [*owners.ADAPTERS] if self.owner == "peft" else folders.STANDARD_NAMES
        return owners.of_variant(names, self.variant)


class Choice(NamedTuple):
    """An index, or else files. If there is a `rival`, they stand only where it holds the same values."""

    names: list[str]
    rival: tuple[str, ...] = ()
    rival_is_later: bool = False


def is_json(location: Location) -> bool:
    return location.basename.lower().endswith(".json")


def folder_at(source: Location, wanted: Preferences) -> ModelFolder | None:
    """None for a file. A server that lists no weights is asked for the usual names."""
    if source.lists_fully:
        return None if (names := source.listing()) is None else ModelFolder(source, names, wanted)
    if registry.by_suffix(source.basename) or is_json(source) or (names := source.listing()) is None:
        return None
    folder = ModelFolder(source, names, wanted, asks=not any(map(registry.by_suffix, names)))
    if folder.asks:
        any(map(folder.has, [*wanted.standard_names, *owners.ADAPTERS]))
    # Without a final slash it may be a file's own page, or a file that is missing or forbidden.
    if source.basename and not any(registry.by_suffix(index.subject(name)) for name in folder.names):
        return None
    return folder if folder.names else None


class ModelFolder:
    """Blocks, so it is used in a worker.

    Attributes:
        names: the files that are known to be there.
        asks: whether the server lists nothing, and must be asked for each name.
    """

    def __init__(self, location: Location, names: list[str], wanted: Preferences, asks: bool = False) -> None:
        self.location = location
        self.names = names
        self.asks = asks
        self._wanted = wanted
        self._format = registry.by_name(wanted.format_name) if wanted.format_name else None
        self._is_there = dict.fromkeys(names, True)
        self._indexes: dict[str, index.Index | None] = {}

    def has(self, name: str) -> bool:
        if name not in self._is_there:
            self._is_there[name] = self.asks and self.location.child(name).exists()
            self.names += [name] * self._is_there[name]
        return self._is_there[name]

    @cached_property
    def config(self) -> dict[str, Any]:
        try:
            config = self.has(owners.CONFIG) and json.loads(read_small(self.location.child(owners.CONFIG)))
        except (ValueError, RecursionError, FormatError, FileNotFoundError):
            return {}  # No library can load the folder then, so none has a say.
        return config if isinstance(config, dict) else {}

    @cached_property
    def owner(self) -> Owner | None:
        return self._wanted.owner or owners.owner_of(self.config, has_adapter=self.adapter is not None)

    @cached_property
    def adapter(self) -> str | None:
        """The weights of the PEFT adapter that is saved here."""
        return next(filter(self.has, owners.ADAPTERS), None) if self.has(owners.ADAPTER_CONFIG) else None

    def choose(self) -> Choice:
        if self._format and self._format.files_in and (files := self._format.files_in(self.names)):
            return Choice(files)
        has_items = any(name.endswith(DCP_ITEMS) for name in self.names)
        if has_items and (not self._format or self._format.name == "dcp") and self._means_dcp():
            return Choice([DCP_METADATA])
        ours, theirs = self._first_of(self._wanted.standard_names), self._owners_choice()
        if not ours and not theirs:
            where, among = self.location.name, some_of(self.names)
            if variant := self._wanted.variant:
                raise MissingVariantError(f"{where}: no weights of the variant {variant!r} among {among}")
            if self._wanted.owner == "peft":
                raise FormatError(f"{where}: no weights of an adapter among {among}")
            self._refuse_stand_ins()
            return Choice(folders.only_model(self.names, self.location.name, self._format, self._is_outdated))
        if not ours or ours[0] in theirs:
            return Choice(theirs)
        if not theirs or set(theirs) <= set(self._shards(ours[0])):
            return Choice(ours)
        return self._between(ours[0], theirs)

    def owners_own(self) -> str | None:
        """The file or index that diffusers, PEFT or transformers loads from here."""
        if self.owner == "transformers" and (named := self.config.get(owners.NAMED_WEIGHTS)) in self.names:
            return str(named)
        return next(iter(self._first_of(owners.NAMES.get(self.owner, ()))), None) if self.owner else None

    def _refuse_stand_ins(self) -> None:
        """A library that is asked for one of its own formats takes no stray file that happens to have it."""
        owner = self._wanted.owner
        if self._format and owner in owners.NAMES and any(map(self._fits, owners.NAMES[owner])):
            others = [name for name in (*folders.STANDARD_NAMES, *owners.ADAPTERS) if name in self.names]
            if others:
                raise FormatError(
                    f"{self.location.name}: its model is {some_of(others)}, and {owner} finds none"
                    f" in the format {self._format.name!r}"
                )

    def _means_dcp(self) -> bool:
        """A model under a standard name stands beside a distributed checkpoint only if it came later."""
        if self._wanted.variant or self._wanted.owner:
            return False
        others = [] if self._format else self._first_of(self._wanted.standard_names) or self._owners_choice()
        if not others and not self.has(DCP_METADATA):
            raise FormatError(
                f"{self.location.name}: has .distcp files but no {DCP_METADATA}. Their save did not finish"
                " or ran without collectives, or a copy left out hidden files"
            )
        if others and self.has(DCP_METADATA):
            ours_at, theirs_at = self._modified(others[0]), self._modified(DCP_METADATA)
            if ours_at is not None and theirs_at is not None and theirs_at > ours_at:
                raise two_models(self.location.name, others, [DCP_METADATA], None)
            self._noted(others, [DCP_METADATA])
        return not others

    def _fits(self, name: str) -> bool:
        return not self._format or folders.is_weights(name, self._format)

    def _first_of(self, names: Iterable[str]) -> list[str]:
        usable = (name for name in names if self._fits(name) and self.has(name))
        return next(([name] for name in usable if not self._is_outdated(name)), [])

    def _owners_choice(self) -> list[str]:
        if self.owner == "vllm":
            self.has(folders.index_name(registry.by_name(folders.DEFAULT_FORMAT)))
            live = [name for name in self.names if self._fits(name) and not self._has_lost_its_shards(name)]
            return owners.for_vllm(live)
        if self.owner == "transformers":
            self._refuse_rank_shards()
            if (named := self.config.get(owners.NAMED_WEIGHTS)) is not None:
                config = self.location.child(owners.CONFIG).name
                named = index.inside_folder(named, f"{config}: {owners.NAMED_WEIGHTS}")
                return [named] if self._fits(named) else []
        names = owners.NAMES[self.owner] if self.owner else _ANYONES
        return self._first_of(owners.of_variant(names, self._wanted.variant))

    def _refuse_rank_shards(self) -> None:
        shards = [name for name in self.names if owners.RANK_SHARD.fullmatch(name)]
        if shards and (others := self._first_of(self._wanted.standard_names)):
            raise two_models(self.location.name, others, shards, "transformers")

    def _index(self, name: str) -> index.Index | None:
        if name not in self._indexes and index.subject(name) != name:
            location = self.location.child(name)
            try:
                self._indexes[name] = index.decode(read_small(location), location.name)
            except (FormatError, FileNotFoundError):
                self._indexes[name] = None  # If it is chosen, opening it says what is wrong.
        return self._indexes.get(name)

    def _shards(self, name: str) -> list[str]:
        return list(listed.shards) if (listed := self._index(name)) else []

    def _is_our_index(self, name: str) -> bool:
        return bool((listed := self._index(name)) and listed.save_id)

    def _has_single_file(self, name: str) -> bool:
        return (single := index.subject(name)) != name and self.has(single)

    def _has_lost_its_shards(self, name: str) -> bool:
        """An unsharded `save_pretrained` removes the shards of the save before, and leaves their index."""
        shards = self._shards(name) if self._has_single_file(name) else []
        return bool(shards) and not any("/" in shard or self.has(shard) for shard in shards)

    def _is_outdated(self, name: str) -> bool:
        # Our save removes the single file of its name, so one that is there came later.
        is_replaced = self._has_single_file(name) and self._is_our_index(name)
        return is_replaced or self._has_lost_its_shards(name)

    def _between(self, ours: str, theirs: list[str]) -> Choice:
        """`ours` is first by the standard names, and the owner would load `theirs`."""
        are_twins = theirs == [index.subject(ours)]
        if self.owner == "vllm" and theirs == [ours + index.SUFFIX]:
            ours_at, theirs_at = (self._modified(name) for name in (ours, theirs[0]))
            return Choice([ours], tuple(theirs), (theirs_at or 0) > (ours_at or 0))
        is_our_save = ".sblob" in ours or self._is_our_index(ours)
        if not is_our_save and (self.owner == "vllm" or owners.NAMED_WEIGHTS in self.config):
            return Choice(theirs)
        # A folder save is refused where `ours` would hide it, so it came first.
        if self._is_our_index(theirs[0]) and self._may_overrule_owner(theirs[0]):
            return self._noted([ours], theirs)
        ours_at, theirs_at = (self._modified(name) for name in (ours, theirs[0]))
        if ours_at is None or theirs_at is None:
            return self._noted(theirs, [ours]) if self.owner or are_twins else Choice([ours])
        if theirs_at > ours_at:
            if self.owner or are_twins:
                return self._noted(theirs, [ours])
            return Choice([ours], tuple(theirs), rival_is_later=True)
        return (
            self._noted([ours], theirs) if self._may_overrule_owner(ours) else Choice([ours], tuple(theirs))
        )

    def _may_overrule_owner(self, name: str) -> bool:
        listed = self._index(name)
        return not self.owner or bool(listed and listed.save_id and not listed.yields_to_owner)

    def _modified(self, name: str) -> float | None:
        return self.location.child(name).modified()

    def _noted(self, chosen: list[str], other: list[str]) -> Choice:
        note = f"{self.location.name} holds two checkpoints: taking {some_of(chosen)}, not {some_of(other)}"
        _log.warning("%s", printable(note))
        return Choice(chosen)


def two_models(folder: str, ours: list[str], theirs: list[str], owner: Owner | None) -> FormatError:
    why = f"which {owner} would load" if owner else "which was written later"
    return FormatError(
        f"{folder}: holds more than one model: {some_of(ours)}, and {some_of(theirs)}, {why}."
        " Name the one you want, or remove the other"
    )
