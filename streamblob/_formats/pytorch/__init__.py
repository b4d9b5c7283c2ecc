"""What `torch.save` writes, read without torch and without running anything that the file names."""

from __future__ import annotations

from ..._manifest import Manifest
from .. import ziparchive
from ..base import SNIFF_BYTES, Format, Input
from . import legacy, tarred, zipped


def _recognises(head: bytes, source: Input) -> bool:
    return (
        ziparchive.has_member(head, source, zipped.is_pickle)
        or legacy.recognises(head)
        or tarred.recognises(head)
    )


def _parse(source: Input) -> Manifest:
    head = source.read(0, min(SNIFF_BYTES, source.size))
    if ziparchive.MAGIC.startswith(head[:4]):
        return zipped.parse(source)
    return tarred.parse(source) if tarred.recognises(head) else legacy.parse(source)


FORMAT = Format("torch", (".pt", ".pth", ".bin", ".ckpt", ".pth.tar"), _parse, _recognises)
