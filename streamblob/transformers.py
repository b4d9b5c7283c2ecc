"""For transformers' `Trainer`: checkpoints that are known to be complete, and the newest that is intact."""

from __future__ import annotations

import json
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from zlib_ng.zlib_ng import crc32

from . import ChecksumError, sync
from ._api.other_writers import written_by
from .errors import printable

__all__ = ["SealCheckpoints", "last_checkpoint"]

_SEAL = "streamblob-seal.json"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_READ_BYTES = 4 << 20
_READERS = 8

_log = logging.getLogger("streamblob")


class SealCheckpoints(TrainerCallback):  # type: ignore[misc]
    """After each save, syncs the checkpoint's files to disk, and lists them all with their checksums."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        if args.save_total_limit == 1:
            _log.warning(
                "with save_total_limit=1, Trainer removes a checkpoint before the next is sealed, and a"
                " crash may leave nothing to resume from; keep at least 2"
            )

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any
    ) -> None:
        if dist.is_available() and dist.is_initialized():
            dist.barrier()  # Every rank writes files of its own.
        folder = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
        if args.should_save and folder.is_dir():
            _seal(folder)
        elif args.should_save:
            _log.warning("%s is not there, as in a search for hyperparameters, so nothing was sealed", folder)


def _seal(folder: Path) -> None:
    # Trainer writes over a checkpoint that a run comes to again.
    (folder / _SEAL).unlink(missing_ok=True)
    for weights in sorted(folder.rglob("*.safetensors")):
        sync.seal(weights, replace=True)
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    with ThreadPoolExecutor(_READERS) as pool:
        checksums = list(pool.map(_checksum, paths))
        list(pool.map(_sync, {*paths, *(path.parent for path in paths), folder.parent}))
    files = {path.relative_to(folder).as_posix(): each for path, each in zip(paths, checksums, strict=True)}
    text = json.dumps({"version": 1, "files": files}, indent=1).encode() + b"\n"
    written_by(lambda file: file.write(text), folder / _SEAL, None).run_blocking()


def _checksum(path: Path) -> dict[str, int]:
    size = crc = 0
    with open(path, "rb", buffering=0) as file:
        for data in iter(partial(file.read, _READ_BYTES), b""):
            size, crc = size + len(data), crc32(data, crc)
    return {"size": size, "crc32": crc}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def last_checkpoint(folder: str | os.PathLike[str]) -> str | None:
    """The newest `checkpoint-N` in a Trainer's `output_dir` that is sealed and intact.

    It is None if none is sealed. Each one that is passed over is logged, with the reason.

    Raises:
        ChecksumError: every sealed checkpoint is damaged.
    """
    found = (_CHECKPOINT.fullmatch(path.name) for path in Path(folder).glob("checkpoint-*") if path.is_dir())
    damaged = []
    for match in sorted(filter(None, found), key=lambda match: -int(match[1])):
        checkpoint = Path(folder, match[0])
        if not (checkpoint / _SEAL).exists():
            fault = "it is not sealed: its save did not finish, or ran without SealCheckpoints"
        elif fault := _damage(checkpoint):
            damaged.append(f"{match[0]}: {fault}")
        else:
            return str(checkpoint)
        _log.warning("%s", printable(f"passing over {checkpoint}: {fault}"))
    if damaged:
        raise ChecksumError(f"{folder}: every sealed checkpoint is damaged. {'; '.join(damaged)}")
    return None


def _damage(checkpoint: Path) -> str:
    """What is wrong with a sealed checkpoint; empty if nothing is."""
    try:
        listed = dict(json.loads((checkpoint / _SEAL).read_bytes())["files"])
    except (ValueError, LookupError, TypeError):
        return f"{_SEAL} is damaged"
    # The seal's names only pick among the files that are there, so none can lead elsewhere.
    present = {
        path.relative_to(checkpoint).as_posix(): path for path in checkpoint.rglob("*") if path.is_file()
    }
    if absent := [name for name in listed if name not in present]:
        return f"{absent[0]!r} is missing"
    with ThreadPoolExecutor(_READERS) as pool:
        checksums = pool.map(_checksum, [present[name] for name in listed])
        changed = [name for name, each in zip(listed, checksums, strict=True) if each != listed[name]]
    return f"{changed[0]!r} fails its checksum" if changed else ""
