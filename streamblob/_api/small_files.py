"""Fetches all of a model's folder but its weights, for libraries that read only from this machine."""

from __future__ import annotations

from pathlib import Path

from .._io.locate import locate
from .._open.resolver import ModelFolder, Preferences
from .._save.model_copy import small_files
from .._workers import in_worker
from .jobs import Job
from .sources import StorageOptions, Target


def copy_small_files(source: Target, folder: str, storage_options: StorageOptions) -> None:
    """Blocks. `folder` is made only if there is a file for it."""
    location = locate(source, storage_options)

    def copy() -> None:
        names = location.listing()
        found = ModelFolder(location, names or [], Preferences(), asks=not location.lists_fully and not names)
        for name, data in small_files(found).items():
            Path(folder).mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)

    Job(lambda: in_worker(copy)).run_blocking()
