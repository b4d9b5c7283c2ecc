"""File names in a model's folder: which of them are the checkpoint, and what a save calls its own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..errors import FormatError, some_of
from . import index, registry
from .base import Format

DEFAULT_FORMAT = "safetensors"
# By convention these are one model in several formats, so the first that is present wins.
STANDARD_NAMES = [
    name + ending
    for stem in ("model", "diffusion_pytorch_model", "pytorch_model")
    for name in (f"{stem}.sblob", f"{stem}.safetensors", f"{stem}.bin")
    for ending in (index.SUFFIX, "")
]
_NOT_WEIGHTS = re.compile(
    r"\.|(training_args|optimizer|scheduler|scaler|rng_state|tokenizer|predict_net)[._]"
)
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".download", ".aria2")
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")
_OUR_SHARD = re.compile(r"model-\d{5,}-of-\d{5,}-([0-9a-f]{32})\.\w+")


def choose(names: Sequence[str], folder: str, format_name: str | None = None) -> list[str]:
    """The index, or else the files, of the one checkpoint among `names`."""
    wanted = registry.by_name(format_name) if format_name else None

    if wanted and wanted.files_in and (files := wanted.files_in(names)):
        return files

    def is_weights(name: str) -> bool:
        known = registry.by_suffix(name.removesuffix(index.SUFFIX))
        fits = any(each.name == wanted.name if wanted else each.recognises for each in known)
        return fits and not _NOT_WEIGHTS.match(name) and not save_id_of(name)

    weights = [name for name in names if is_weights(name)]
    for name in STANDARD_NAMES:
        if name in weights:
            return [name]
    indexes = [name for name in weights if name.endswith(index.SUFFIX)]
    candidates = indexes or sorted({_all_parts(name, first_only=True)[0] for name in weights})
    if len(candidates) > 1:
        raise FormatError(
            f"{folder}: holds more than one model ({some_of(candidates)}); name the one you want"
        )
    if not candidates:
        unfinished = [name for name in names if name.endswith(_UNFINISHED) or save_id_of(name)]
        cause = f"a download or a save did not finish: {some_of(unfinished)}" if unfinished else None
        found = f"it has only {some_of(names)}" if names else "it has no files"
        raise FormatError(f"{folder}: no weights in this folder; {cause or found}")
    return _all_parts(candidates[0])


def _all_parts(name: str, *, first_only: bool = False) -> list[str]:
    numbered = _NUMBERED.fullmatch(name)
    if not numbered or not 0 < int(numbered[2]) <= int(numbered[3]):
        return [name]
    stem, _, count, suffix = numbered.groups()
    return [f"{stem}-{part + 1:05}-of-{count}{suffix}" for part in range(1 if first_only else int(count))]


def index_name(written: Format) -> str:
    return unsharded_name(written) + index.SUFFIX


def unsharded_name(written: Format) -> str:
    return f"model{written.suffixes[0]}"


def shard_name(written: Format, number: int, count: int, save_id: str) -> str:
    """The id keeps a new save from ever writing over a shard that the live index names."""
    return f"model-{number + 1:05}-of-{count:05}-{save_id}{written.suffixes[0]}"


def save_id_of(name: str) -> str | None:
    """The save that wrote a shard of this name, if it was one of ours."""
    match = _OUR_SHARD.fullmatch(name)
    return match[1] if match else None


def shadows(names: Sequence[str], written: Format) -> list[str]:
    """The files among `names` that a load would prefer to a new save in this format."""
    ours = index_name(written)
    ahead = STANDARD_NAMES[: STANDARD_NAMES.index(ours)] if ours in STANDARD_NAMES else STANDARD_NAMES
    return [name for name in ahead if name in names]
