"""Foresees which files a save would write over or remove. It blocks."""

from __future__ import annotations

from collections.abc import Iterable

from .._formats import folders
from .._open.finding import shards_of
from ..errors import SourceError, some_of
from .destination import Destination


def replaced_by(destination: Destination, companions: Iterable[str], *, refuse: bool) -> list[str]:
    """`companions` are the other files that it writes into a folder.

    With `refuse`, raises `FileExistsError` if there are any, or if the folder holds any checkpoint.
    """
    target, guarded = destination.location, []
    try:
        if target.is_stream:
            return []
        if destination.is_folder:
            present = target.listing() or []
            index = folders.index_name(destination.format, destination.stem)
            shards = shards_of(target.child(index)) if index in present else ()
            ours = {index, *shards, folders.unsharded_name(destination.format, destination.stem), *companions}
            replaced = [target.child(name).name for name in present if name in ours]
            guarded = [target.child(name).name for name in folders.checkpoint_files(present)]
        else:
            replaced = [target.name] if target.exists() else []
    except SourceError:
        if refuse:
            raise
        return []  # A credential may be allowed only to write.
    if refuse and (replaced or guarded):
        raise FileExistsError(f"{some_of(replaced or guarded)} is there already, so nothing was written")
    return replaced
