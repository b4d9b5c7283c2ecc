"""A digest by which processes can tell that they have opened different checkpoints."""

from __future__ import annotations

import hashlib

import numpy as np

from .._catalog import Catalog
from .._manifest import check_table

_SAMPLES, _SAMPLE_BYTES = 4, 1024


def identity(catalog: Catalog) -> str:
    """Of the tensors' descriptions and checksums. A file that has none gives a few samples of its bytes."""
    columns = catalog.columns
    digest = hashlib.sha256(repr((catalog.rows, columns.layouts)).encode())
    digest.update(columns.tensors.tobytes())
    for number, shard in enumerate(catalog.shards):
        file, checks = shard.file, check_table(shard.manifest.checks)
        digest.update(repr((file.size, shard.manifest.save_id)).encode() + checks.tobytes())
        if not len(checks):
            starts = np.unique(columns.tensors["start"][columns.tensors["file"] == number])
            for some in np.array_split(starts, min(_SAMPLES, len(starts)) or 1):
                for start in some[-1:].tolist():
                    digest.update(file.read(start, min(_SAMPLE_BYTES, file.size - start)))
    return digest.hexdigest()
