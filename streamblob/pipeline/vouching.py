"""Files whose storage vouches for a sha256: hashed once, and checked by a cached table from then on."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

import trio

from ..errors import ChecksumError, SourceError
from ..formats import table
from . import sealing
from .parsing import Parsed, adopt_table
from .report import Meter
from .tuning import usable_cores
from .workers import in_worker, together

_MAX_AT_ONCE = 8


async def seal_vouched(files: Sequence[Parsed]) -> None:
    digests = await in_worker(lambda: [parsed.location.known_sha256() for parsed in files])
    # One sha256 cannot be shared between cores, so the shards are.
    turns = trio.Semaphore(min(_MAX_AT_ONCE, usable_cores()))
    vouched = zip(files, digests, strict=True)
    await together(partial(_seal, parsed, digest, turns) for parsed, digest in vouched if digest)


async def _seal(parsed: Parsed, sha256: str, turns: trio.Semaphore) -> None:
    cure = await in_worker(parsed.location.damage_hint)
    if not parsed.has_table_beside:
        try:
            async with turns:
                blocks = await sealing.scan(parsed, sha256, None, Meter())
        except ChecksumError as error:
            error.args = (f"{error.args[0]}. {cure}",)
            raise
        adopt_table(parsed.shard.manifest, blocks)
        await in_worker(_keep, parsed, blocks)
    parsed.shard.manifest.damage_hint = f"The file is damaged. {cure}"


def _keep(parsed: Parsed, blocks: table.Table) -> None:
    try:
        sealing.write_table(sealing.table_location(parsed), blocks)
    except (SourceError, FileNotFoundError) as error:
        logging.getLogger("streamblob").warning(
            "%s will be hashed again at its next load, unless STREAMBLOB_CACHE names a writable folder: %s",
            parsed.location.name,
            error,
        )
