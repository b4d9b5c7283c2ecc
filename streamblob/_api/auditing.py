"""`audit`: `verify` or `seal` for every checkpoint under a folder."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeVar

from .._io.locate import locate
from .._open.finding import Found, checkpoints_in, folders_under
from .._report import Report
from .._tuning import Tuning
from .._workers import in_worker
from ..errors import (
    ChecksumError,
    FormatError,
    NotFiniteError,
    StreamBlobError,
    TruncatedError,
    UnverifiedError,
)
from . import verifying
from .jobs import Job, described_as
from .procedures import Procedure, carry_out, carry_out_blocking
from .sources import StorageOptions, Target

P = ParamSpec("P")
T = TypeVar("T")

Status = Literal["sound", "damaged", "no checksums", "could not be read", "not finite"]
_STATUSES: dict[type[Exception], Status] = {
    ChecksumError: "damaged",
    TruncatedError: "damaged",
    UnverifiedError: "no checksums",
    NotFiniteError: "not finite",
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What an audit found of one checkpoint.

    Attributes:
        path: its file or its index, or the first of its files.
        report: if it is sound.
        error: if it is not.
    """

    path: str
    files: tuple[str, ...]
    status: Status
    report: Report | None = None
    error: Exception | None = None


# Jobs, whose results it is sent, and findings. So nothing runs while the caller has a finding.
_Steps = Generator[Job[Any] | Finding, Any, None]


def _audit(
    folder: Target,
    *,
    seal: bool = False,
    finite: bool = False,
    tuning: Tuning | None = None,
    storage_options: StorageOptions = None,
) -> _Steps:
    """Verify every checkpoint under a folder or a bucket, and yield a `Finding` for each as it is done.

    A failure does not stop the rest. Hidden files and folders are passed over.

    Args:
        seal: give checksums to those that have none, as `seal` does.
        finite: as for `verify`.
    """
    if seal and finite:
        raise ValueError("finite goes with verifying, not with seal")
    folders = folders_under(locate(folder, storage_options))

    def examine(found: Found) -> Job[Finding]:
        async def work() -> Finding:
            sources = list(found.sources)
            try:
                if found.error:
                    raise found.error
                job = (
                    verifying.seal(sources, tuning=tuning)
                    if seal
                    else verifying.verify(sources, finite=finite, tuning=tuning)
                )
                return Finding(path=found.path, files=found.files, status="sound", report=await job.work())
            except (StreamBlobError, OSError) as error:
                statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
                status: Status = next(statuses, "could not be read")
                return Finding(path=found.path, files=found.files, status=status, error=error)

        return Job(work)

    def next_folder() -> list[Found] | None:
        location = next(folders, None)
        return checkpoints_in(location) if location else None

    while (checkpoints := (yield Job(lambda: in_worker(next_folder)))) is not None:
        # The files that ranks saved without an index are a checkpoint only together.
        parts: dict[Found, Finding] = {}
        for found in checkpoints:
            finding = yield examine(found)
            if isinstance(finding.error, FormatError) and found.may_be_part:
                parts[found] = finding
            else:
                yield finding
        whole = (yield examine(Found.joined(list(parts)))) if len(parts) > 1 else None
        for finding in [whole] if whole and not isinstance(whole.error, FormatError) else parts.values():
            yield finding


def _next_finding(steps: _Steps) -> Procedure[Finding | None]:
    try:
        step = next(steps)
        while not isinstance(step, Finding):
            step = steps.send((yield step))
    except StopIteration:
        return None
    return step


async def _awaited(steps: _Steps) -> AsyncIterator[Finding]:
    while finding := await carry_out(_next_finding(steps)):
        yield finding


def _blocking(steps: _Steps) -> Iterator[Finding]:
    while finding := carry_out_blocking(_next_finding(steps)):
        yield finding


def _twin(iterate: Callable[[_Steps], T], define: Callable[P, _Steps]) -> Callable[P, T]:
    def twin(*args: P.args, **options: P.kwargs) -> T:
        return iterate(define(*args, **options))

    return described_as(twin, define, "Iterator[Finding]")


audit, blocking_audit = _twin(_awaited, _audit), _twin(_blocking, _audit)
