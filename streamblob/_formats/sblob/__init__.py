"""`.sblob`, streamblob's own format of checksummed records. docs/specification.md specifies it."""

from ..base import Format
from .forward import pieces, segments
from .reader import parse
from .records import MAGIC
from .writer import SblobWriter

FORMAT = Format(
    "sblob",
    (".sblob",),
    parse,
    recognises=lambda head, source: head.startswith(MAGIC),
    writer=SblobWriter,
    magic=MAGIC,
    forward=segments,
    pieces=pieces,
)
