"""NumPy's .npz: a zip of .npy files, each named for its array."""

from __future__ import annotations

from functools import partial
from typing import Any

from .._manifest import Manifest, Storage
from .._tensors.tree import DROP, Ref, UniqueNames
from . import npy
from .base import Format, Input
from .ziparchive import END_MAGIC, STORED, Archive, Member, has_member, is_clutter


def _recognises(head: bytes, source: Input) -> bool:
    is_empty_zip = head == END_MAGIC + bytes(18)
    return is_empty_zip or has_member(head, source, lambda name: name.endswith(".npy"))


def _parse(source: Input) -> Manifest:
    archive = Archive(source)
    names = UniqueNames()
    tree: dict[str, Any] = {}
    entries = []
    strings_left = npy.MAX_STRINGS
    for member in archive.members.values():
        archive.locate(member)
        if is_clutter(member.name):
            continue
        name = names.claim(member.name.removesuffix(".npy"))
        if not member.name.endswith(".npy"):
            tree[name] = archive.read(member)
            continue
        array, start = _header(archive, member, name)
        if array.is_text:
            tree[name] = array.text(archive.read(member)[start:], strings_left)
            strings_left -= array.strings if array.strings <= strings_left else 0
            continue
        if member.method == STORED:
            entries.append(array.entry(name, Storage.at(archive.locate(member) + start, array.nbytes)))
        else:
            entries.append(array.entry(name, archive.storage(member), start))
        tree[name] = Ref(name)
    is_flat = len(entries) == len(tree)
    return Manifest(entries, archive.checks(), archive.checked, tree=DROP if is_flat else tree)


def _header(archive: Archive, member: Member, name: str) -> tuple[npy.Array, int]:
    try:
        array, start = npy.read_header(partial(archive.peek, member), name)
        if start + array.nbytes != member.size:
            raise ValueError(f"{name!r} has {member.size - start} bytes and its shape needs {array.nbytes}")
    except (LookupError, TypeError, ValueError):
        # Damage is the likelier cause.
        archive.check(member)
        raise
    # The header shares its CRC with the data, so a load checks both, unless there is no data to read.
    if not array.nbytes:
        archive.check(member)
    return array, start


FORMAT = Format("npz", (".npz",), _parse, _recognises)
