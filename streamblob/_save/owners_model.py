"""Says when a folder's library will go on loading other weights than those that are saved into it."""

from __future__ import annotations

import logging
from contextlib import suppress

from .._formats import folders, owners
from .._formats.base import Format
from .._io.base import Location
from .._open.resolver import ModelFolder, Preferences
from ..errors import SourceError, printable


def warn_of_model_left(target: Location, saved_as: Format, is_conversion: bool) -> None:
    """For a save under the default names. It blocks."""
    is_usual = saved_as.name == folders.DEFAULT_FORMAT
    if is_conversion and not is_usual:
        return  # Such a conversion is most often a copy, which loads accept.
    with suppress(SourceError):  # A credential may be allowed only to write.
        folder = ModelFolder(target, target.listing() or [], Preferences())
        if (theirs := folder.owners_own()) and not (is_usual and theirs in owners.NAMES["transformers"]):
            note = (
                f"{target.name}: this save does not replace {theirs!r}, which {folder.owner} loads. If their"
                f" tensors differ, a load must name {folders.index_name(saved_as)!r} or that file"
            )
            logging.getLogger("streamblob").warning("%s", printable(note))
