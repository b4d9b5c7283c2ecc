"""The zip container of torch 1.6 and later: `data.pkl`, and a member for each storage."""

from __future__ import annotations

from ..._manifest import Manifest, Storage
from ...errors import some_of
from ..base import Input
from ..ziparchive import LOCAL_HEADER, OVERFLOW, STORED, Archive, Member
from . import pickles
from .values import manifest_of
from .views import Views

_PICKLE = "data.pkl"
_TORCH_FLAGS = 0x0808
_ALIGNMENT = 64
_SKIPPED_DATA = "No storage has a checksum: was the file saved under torch.serialization.skip_data?"


def is_pickle(name: str) -> bool:
    return name.rpartition("/")[2] == _PICKLE


def parse(source: Input) -> Manifest:
    archive = Archive(source)
    members = archive.members
    # With CRCs switched off, torch writes zeros and no other sign.
    archive.checked &= any(member.crc for member in members.values())
    top = _top_folder(archive)
    if f"{top}constants.pkl" in members:
        raise source.invalid(
            "this is a TorchScript program, not a checkpoint. Save torch.jit.load(path).state_dict() instead"
        )
    data = archive.read(members[top + _PICKLE])
    byte_order = archive.read(members[f"{top}byteorder"]) if f"{top}byteorder" in members else b"little"
    if byte_order not in (b"little", b"big"):
        raise ValueError(f"it has the unknown byte order {byte_order[:20]!r}")
    alignment = _alignment(archive, top)
    for member in members.values():
        if member.name.startswith(f"{top}data/"):
            member.start = _foreseen_start(member, alignment)
        archive.locate(member)
    storages: dict[str, Storage] = {}

    def find(key: str, count: int, element_size: int) -> Storage:
        if key not in storages:
            if f"{top}data/{key}" not in members:
                raise ValueError(f"its pickle names the storage {key!r}, which the archive lacks")
            storages[key] = archive.storage(members[f"{top}data/{key}"])
        if storages[key].nbytes // element_size != count:
            raise ValueError(f"storage {key!r} has {storages[key].nbytes} bytes, not {count * element_size}")
        return storages[key]

    # Deflate must not buy a small file more work than a plain one of some size could ask for.
    graph = pickles.read(data, limit=min(pickles.MAX_INSTRUCTIONS, 1_000_000 + 8 * source.size))
    views = Views(find, big_endian=byte_order == b"big")
    manifest = manifest_of(graph.root, views, min(len(data), 8 * source.size))
    manifest.checks, manifest.checked = archive.checks(), archive.checked
    if len(storages) > 1 and not any(members[f"{top}data/{key}"].crc for key in storages):
        manifest.damage_hint = _SKIPPED_DATA
    return manifest


def _top_folder(archive: Archive) -> str:
    found = [name for name in archive.members if is_pickle(name)]
    if not found:
        raise ValueError(f"it is a zip without {_PICKLE}; it holds {some_of(archive.members, 4)}")
    depth = min(name.count("/") for name in found)
    found = [name for name in found if name.count("/") == depth]
    if len(found) > 1:
        raise ValueError(f"it holds more than one checkpoint: {some_of(found)}")
    return found[0].removesuffix(_PICKLE)


def _alignment(archive: Archive, top: str) -> int:
    """What torch aligned the storages to; 0 if another tool repacked them."""
    pickle = archive.members[top + _PICKLE]
    member = archive.members.get(f"{top}.storage_alignment")
    stated = archive.read(member) if member and member.size < 10 else b""
    alignment = int(stated) if stated.isdigit() else _ALIGNMENT
    return alignment if _foreseen_start(pickle, alignment) == archive.locate(pickle) else 0


def _foreseen_start(member: Member, alignment: int) -> int | None:
    """Where the data of a member that torch wrote begins, which spares a read for each storage.

    Torch's padding gives it counting from the member's header, and its descriptor counting back from
    the next header. Unless the two agree, the local header has to be read.
    """
    is_torchs = member.flags | 8 == _TORCH_FLAGS and member.method == STORED and member.size == member.length
    if not is_torchs or alignment < 16:
        return None
    wide_numbers = 2 * (member.size >= OVERFLOW) + (member.header >= OVERFLOW)
    extra = 4 + (4 + 8 * wide_numbers if wide_numbers else 0)
    unpadded = member.header + LOCAL_HEADER.size + len(member.name.encode()) + extra
    start = unpadded + -unpadded % alignment
    descriptor = 0 if not member.flags & 8 else 24 if wide_numbers else 16
    return start if start + member.size + descriptor == member.limit else None
