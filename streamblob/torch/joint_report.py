"""One report and one count of progress for a call that reads several times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import perf_counter
from typing import Any

from .. import Report

Progress = Callable[[int, int], object]


class JointReport:
    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._reports: list[Report] = []
        self._started = perf_counter()
        self._used: set[str] = set()
        self._done = 0

    def next_progress(self) -> Progress | None:
        """The `progress` for the next read, which adds to the total."""
        before, progress = self._done, self._progress

        def note(done: int, total: int) -> None:
            self._done = before + done
            if progress:
                progress(self._done, before + total)

        return note if progress else None

    def add(self, report: Report) -> None:
        self._reports.append(report)

    def note_used(self, files: Iterable[str]) -> None:
        """A base's load passes over its adapter, and the adapter's over the base."""
        self._used.update(files)

    def report(self, *, missing: Iterable[str] = (), unexpected: Iterable[str] = ()) -> Report:
        def names(field: str, more: Iterable[str] = ()) -> tuple[Any, ...]:
            each = (name for report in self._reports for name in getattr(report, field))
            return tuple(dict.fromkeys([*each, *more]))

        stages: Counter[str] = Counter()
        for report in self._reports:
            stages.update(report.stages)
        return replace(
            self._reports[0] if self._reports else Report(verified=True),
            verified=all(report.verified for report in self._reports),
            unverified=names("unverified"),
            repaired=names("repaired"),
            bytes_read=sum(report.bytes_read for report in self._reports),
            bytes_delivered=sum(report.bytes_delivered for report in self._reports),
            seconds=perf_counter() - self._started,
            stages=dict(stages),
            missing=names("missing", missing),
            unexpected=names("unexpected", unexpected),
            passed_over=tuple(name for name in names("passed_over") if name not in self._used),
        )
