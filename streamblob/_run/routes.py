"""How stored bytes get into an output: directly, gathered piece by piece, or assembled first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .._catalog import Shard
from .._manifest import Storage
from .._plan.outputs import Output
from .._tensors.info import dense_strides
from .._tensors.strided import is_ascending
from .moves import Move, moves_of
from .sinks import Assembly, Gather, Piece, Private, extents_within, pieces_of


class Routes:
    """The pieces that some outputs need from each file, and the work that follows the reads."""

    def __init__(self, outputs: Iterable[Output], shards: Sequence[Shard]) -> None:
        self.pieces: dict[int, list[Piece]] = defaultdict(list)
        self.finishers: list[Gather | Assembly] = []
        self.private: list[Private] = []
        assembled: dict[Storage, list[Move]] = defaultdict(list)
        for output in outputs:
            if _is_verbatim(output):
                storage = output.entry.tiles[0].storage
                self.pieces[storage.file].append((storage.start, storage.nbytes, output, 0))
                continue
            for move in moves_of(output):
                if not self._route_piecewise(move):
                    assembled[move.tile.storage].append(move)
        for storage, moves in assembled.items():
            assembly = Assembly(shards[storage.file], storage, moves)
            self.pieces[storage.file] += assembly.pieces
            self.private += assembly.buffers
            self.finishers.append(assembly)

    def _route_piecewise(self, move: Move) -> bool:
        storage, copy = move.tile.storage, move.copy
        plain = move.is_plain
        end = copy.source + copy.dims[0].size * copy.dims[0].source if plain else move.end
        extents = extents_within(storage, copy.source, end)
        if storage.inline is not None or any(extent.encoding for extent in extents):
            return False
        if plain:
            self.pieces[storage.file] += pieces_of(extents, copy.source, end, move.output, copy.target)
            return True
        if not is_ascending(copy.shape, copy.source_strides, move.element_size):
            return False
        # Transposed piece by piece, a GPU would be sent a few bytes at a time.
        target_order = [abs(stride) for stride in copy.target_strides]
        if move.output.gpu is not None and target_order != sorted(target_order, reverse=True):
            return False
        gather = Gather(move)
        self.finishers.append(gather)
        for start, stop in gather.ranges():
            self.pieces[storage.file] += pieces_of(
                extents_within(storage, start, stop), start, stop, gather, start
            )
        return True


def _is_verbatim(output: Output) -> bool:
    """Whether the output is one run of the file's bytes. Spares 100,000 small tensors the arithmetic."""
    stored, (storage, _, strides, fixes, region) = output.entry.info, output.entry.tiles[0]
    return (
        storage.is_one_piece
        and output.selection is None
        and region is None
        and not fixes
        and output.info.dtype == stored.dtype
        and storage.nbytes == stored.nbytes
        and (strides is None or strides == stored.strides)
        and output.strides == dense_strides(stored.shape, stored.dim_order, stored.element_size)
    )
