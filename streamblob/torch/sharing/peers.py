"""The ranks of a group, kept in step so that a failure on one raises on all.

Every collective is preceded by one small all-reduce, in which each rank says where it is. A rank that has
failed joins that all-reduce with its error, so it need not know what the others were about to do.
"""

from __future__ import annotations

import importlib.util
import logging
import pickle
import signal
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ... import Report, SourceError, StreamBlobError, Tuning

T = TypeVar("T")

CPU = torch.device("cpu")
# So many requests at once bring more than gloo can pass on.
_GROUPS_REQUESTS, _LEAST_REQUESTS = 28, 4
_SILENT_SECONDS = 10.0

_log = logging.getLogger("streamblob")


class Peers:
    def __init__(self, group: dist.ProcessGroup, device: torch.device | None = None) -> None:
        """`device` may name this rank's GPU, which is otherwise the current one."""
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self._sends_from_host = "cpu" in backends
        self._gpu: torch.device | None = None
        if backends.get("cuda") == "nccl":
            named = device.index if device is not None and device.type == "cuda" else None
            self._gpu = torch.device("cuda", torch.cuda.current_device() if named is None else named)
        elif not self._sends_from_host:
            raise ValueError(
                f"shared reading needs a group on NCCL or gloo, not {', '.join(backends.values())}"
            )
        self._ended_by: BaseException | None = None

    def carrier(self, *, for_gpus: bool) -> torch.device:
        """Where bytes must be to be sent."""
        return self._gpu if self._gpu and (for_gpus or not self._sends_from_host) else CPU

    def paced(self, tuning: Tuning | None, files: Sequence[str], carrier: torch.device) -> Tuning | None:
        """Were all turns downloaded at once, they would end at once, and no sending would overlap them."""
        if carrier != CPU or (tuning and tuning.workers) or not any("://" in name for name in files):
            return tuning
        return replace(tuning or Tuning(), workers=max(_LEAST_REQUESTS, _GROUPS_REQUESTS // self.size))

    @contextmanager
    def together(self, doing: str) -> Iterator[None]:
        """Runs collectives, and nothing else that can fail, once every rank has come to do the same.

        Args:
            doing: continues "rank 1 ...", in the message for ranks that disagree.
        """
        if self._ended_by:
            raise self._ended_by
        with self._communicating():
            if accounts := self._disagreement(doing, None):
                self._ended_by = self._error_from(accounts)
                raise self._ended_by
            yield

    def meet(self, doing: str) -> None:
        with self.together(doing):
            pass

    def gather(self, doing: str, mine: T) -> list[T]:
        with self.together(doing):
            return self._gathered(mine)

    def fail(self, error: BaseException) -> None:
        """Tell the others, unless they know."""
        if not self._ended_by:
            self._ended_by = error
            # They may be stuck in a collective of the caller's, and the job end with no word of the cause.
            message = f"rank {self.rank} waits for the others, to tell them of {_cause(error)}"
            reminder = threading.Timer(_SILENT_SECONDS, _log.error, ("%s", message))
            try:
                with suppress(RuntimeError):  # No thread starts while Python exits.
                    reminder.start()
                with suppress(SourceError), self._communicating():
                    self._disagreement("failed", _for_others(error, self.rank))
            finally:
                reminder.cancel()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def report(self, own: Sequence[Report], **fields: Any) -> Report:
        """This rank's reads as one, and verified only if every rank's were."""
        verdicts = self.gather("had finished", [(each.verified, each.unverified) for each in own])
        stages: dict[str, float] = {}
        for each in own:
            stages |= {stage: stages.get(stage, 0) + seconds for stage, seconds in each.stages.items()}
        return replace(
            own[0],
            verified=all(verified for rank in verdicts for verified, _ in rank),
            unverified=tuple({file: None for rank in verdicts for _, files in rank for file in files}),
            bytes_read=sum(each.bytes_read for each in own),
            repaired=own[-1].repaired,
            stages=stages,
            **fields,
        )

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        with _interrupt_deferred(), torch.cuda.device(self._gpu) if self._gpu else nullcontext():
            try:
                yield
            except RuntimeError as error:
                self._ended_by = SourceError(f"the process group failed, as it does if a rank dies: {error}")
                raise self._ended_by from error
            except BaseException as error:
                self._ended_by = error
                raise

    def _gathered(self, mine: T) -> list[T]:
        everyones: list[Any] = [None] * self.size
        dist.all_gather_object(everyones, mine, self.group)
        return everyones

    def _disagreement(self, doing: str, error: Exception | None) -> list[tuple[str, Exception | None]]:
        point = zlib.crc32(doing.encode())
        extremes = torch.tensor([error is not None, point, -point], device=self.carrier(for_gpus=False))
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        failed, highest, lowest = extremes.tolist()
        return self._gathered((doing, error)) if failed or highest != -lowest else []

    def _error_from(self, accounts: list[tuple[str, Exception | None]]) -> Exception:
        if error := next((error for _, error in accounts if error), None):
            return error
        first = accounts[0][0]
        rank, other = next((rank, doing) for rank, (doing, _) in enumerate(accounts) if doing != first)
        return StreamBlobError(f"the ranks must read together, but rank 0 {first} and rank {rank} {other}")


def is_alone(group: dist.ProcessGroup | None) -> bool:
    if group is not None and dist.get_rank(group) < 0:
        raise ValueError("this rank is not a member of the group")
    return group is None or dist.get_world_size(group) == 1


@contextmanager
def in_step(group: dist.ProcessGroup | None, device: torch.device | None = None) -> Iterator[Peers | None]:
    """An error anywhere in the block is raised on every rank. Gives None to a process that is alone."""
    if group is None or is_alone(group):
        yield None
        return
    peers = Peers(group, device)
    with peers.failing_together():
        yield peers
        peers.meet("had ended its call")


def readable_device(device: torch.device) -> torch.device:
    """The engine reaches a GPU through CuPy. Without that, torch takes the bytes there from the host."""
    return device if device.type == "cuda" and importlib.util.find_spec("cupy") else CPU


def finish(device: torch.device) -> None:
    """On a GPU, collectives and copies are only queued, and the caller may go on in another CUDA stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _for_others(error: BaseException, rank: int) -> Exception:
    """Errors about the checkpoint keep their type, so that every rank takes the same `except` branch."""
    if isinstance(error, StreamBlobError | OSError):
        with suppress(Exception):
            copy: Exception = pickle.loads(pickle.dumps(error))
            vars(copy).pop("untrusted", None)
            copy.add_note(f"This happened on rank {rank}.")
            return copy
    return StreamBlobError(f"rank {rank} stopped the shared reading with {_cause(error)}")


def _cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Ctrl-C between two collectives would leave the other ranks waiting in the second."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
