"""What a call did."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a call did.

    Attributes:
        verified: whether every byte delivered was checked against a checksum.
        unverified: the files whose bytes were not.
        bytes_read: of tensor data, with whatever else its checksums cover.
        bytes_delivered: into tensors, or for a save out of them. Tied tensors count once.
        seconds: from the call to its end.
        stages: seconds by stage (`open`, `allocate`, `read`, `checksum`, `copy`, `wait`, `write`),
            summed over the workers, so their total can exceed `seconds`.
        written: the files that the call wrote.
        missing: the targets that `load_into` was told to leave alone because the checkpoint lacks them.
        unexpected: the tensors that `load_into` was told to skip because they have no target.
        passed_over: the other files of tensors in the folder that was read, which are not its model.
        unreadable: the parts of the checkpoint that cannot be read, and were left out.
        dropped: the tensors and other values that `convert` left out, by their names in the source.
        replaced: the files that `convert` wrote over or removed.
        unmatched: its patterns that matched nothing.
        repaired: the files whose copy in the cache was found damaged, and fetched again.
        step: the step that a series loaded.
        updated: the targets that `update` changed.
        already_applied: whether it changed none, because they held the delta's result.
    """

    verified: bool
    unverified: tuple[str, ...] = ()
    bytes_read: int = 0
    bytes_delivered: int = 0
    seconds: float = 0.0
    stages: dict[str, float] = field(default_factory=dict)
    written: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    passed_over: tuple[str, ...] = ()
    unreadable: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()
    repaired: tuple[str, ...] = ()
    step: int | None = None
    updated: tuple[str, ...] = ()
    already_applied: bool = False
