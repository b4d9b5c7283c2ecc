"""What the tests of the zip-based formats share."""

import io
import zipfile

import numpy as np

import streamblob as sb
from streamblob._formats import registry
from streamblob._formats.base import Input
from tests.support import assert_same


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parsed(data):
    return registry.parse(Input(io.BytesIO(data), len(data)))[1]


def _described(manifest):
    def tile(each):
        extents = [(*extent[:3], extent.encoding and extent.encoding[1:]) for extent in each.storage.extents]
        return extents, each.storage.inline, each[1:]

    return [(entry.info, tile(*entry.tiles)) for entry in manifest.entries], manifest.checks, manifest.checked


def assert_flips_are_harmless_or_caught(data, expected):
    """Flips one bit in each byte but the members' data, which a CRC covers."""
    intact = _described(parsed(data))
    covered = set()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            at = member.header_offset
            start = at + 30 + int(np.frombuffer(data, "<u2", 2, at + 26).sum())
            covered.update(range(start, start + member.compress_size))
    generator = np.random.default_rng(0)
    caught = 0
    for at in sorted(set(range(len(data))) - covered):
        damaged = bytearray(data)
        damaged[at] ^= 1 << generator.integers(8)
        try:
            if _described(parsed(bytes(damaged))) != intact:
                weights = sb.sync.load(bytes(damaged))
                assert_same(weights, expected)
                assert weights.report.verified, at
        except sb.StreamBlobError:
            caught += 1
    assert caught > 50
