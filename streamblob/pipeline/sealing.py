"""Writes the checksum table beside a file."""

from __future__ import annotations

import hashlib

from ..errors import ChecksumError, SourceError
from ..formats import table
from ..storage.base import Location
from .checking import block_crcs
from .parsing import Parsed, adopt_table
from .report import Meter
from .tuning import Tuning
from .workers import in_worker


async def scan(parsed: Parsed, sha256: str | None, tuning: Tuning | None, meter: Meter) -> table.Table:
    """A table for the file as it is now. With `sha256`, only if that is the file's."""
    shard = parsed.shard
    blocks = await in_worker(table.cut_blocks, shard.manifest, shard.file.size)
    digest = hashlib.sha256() if sha256 else None
    crcs = await block_crcs(shard, sorted(blocks.data + blocks.structure), digest, tuning, meter)
    if digest and sha256 and digest.hexdigest() != sha256.lower():
        raise ChecksumError(
            f"{shard.file.name}: its sha256 is {digest.hexdigest()} and should be {sha256}."
            " The file is damaged, or is another one",
            file=shard.file.name,
            byte_range=(0, shard.file.size),
        )
    return table.Table(*([block._replace(crc=crcs[block.offset]) for block in kind] for kind in blocks))


def table_location(parsed: Parsed) -> Location:
    if (location := parsed.location.table()) is None:
        raise SourceError(f"{parsed.location.name} has no place beside it for a checksum table")
    return location


def write_table(location: Location, blocks: table.Table) -> None:
    with location.create() as file:
        file.write(table.encode(blocks).encode() + b"\n")


async def seal(parsed: Parsed, sha256: str | None, tuning: Tuning | None, meter: Meter) -> str:
    """Write the table and put it to use; return its name."""
    location = table_location(parsed)
    blocks = await scan(parsed, sha256, tuning, meter)
    await in_worker(write_table, location, blocks)
    adopt_table(parsed.shard.manifest, blocks)
    return location.name
