"""One definition of each call, from which its awaited and its blocking twin are made."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, ParamSpec, Self, TypeVar

from .._io.base import Location
from .._meter import Meter
from .._save.order import Turn
from .._workers import in_worker
from .bridge import Call, Progress

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Job(Generic[T]):
    """What a call leaves for the engine, once it has checked its arguments on the caller's thread.

    Attributes:
        target: what the work replaces. It begins once the earlier jobs with that target have ended.
        reads: it also waits for those that replace these.
    """

    work: Callable[[], Awaitable[T]]
    meter: Meter = field(default_factory=Meter)
    progress: Progress | None = None
    target: Location | None = None
    reads: Sequence[Location] = ()

    def start(self, reserved: Turn | None = None) -> Call[T]:
        if self.target is None:
            return Call(lambda call: self.work(), self.meter, self.progress)
        turn = reserved or Turn(self.target, reads=self.reads)

        async def in_turn(call: Call[T]) -> T:
            await turn.wait()
            return await self.work()

        try:
            return Call(in_turn, self.meter, self.progress, turn.end)
        except BaseException:
            turn.end()
            raise

    async def run(self) -> T:
        call = self.start()
        try:
            await call.next()
        except GeneratorExit:
            call.stop_blocking()
            raise
        except BaseException:
            await call.stop()
            raise
        return call.result()

    def run_blocking(self) -> T:
        return self.start().result_blocking()


def awaited(define: Callable[P, Job[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def twin(*args: P.args, **options: P.kwargs) -> T:
        return await define(*args, **options).run()

    return described_as(twin, define)


def blocking(define: Callable[P, Job[T]]) -> Callable[P, T]:
    def twin(*args: P.args, **options: P.kwargs) -> T:
        return define(*args, **options).run_blocking()

    return described_as(twin, define)


def described_as(twin: Callable[P, T], define: Callable[..., Any], gives: str = "") -> Callable[P, T]:
    """Give the twin its definition's name, docstring and options, and the type that the caller gets."""
    functools.update_wrapper(twin, define)
    signature = inspect.signature(define)
    gives = gives or signature.return_annotation.removeprefix("Job[").removesuffix("]")
    twin.__name__ = twin.__name__.lstrip("_")
    twin.__annotations__ = {**define.__annotations__, "return": gives}
    vars(twin)["__signature__"] = signature.replace(return_annotation=gives)
    return twin


class Resource:
    """Holds files from the start of a `with` block to its end, across several jobs."""

    # As a job's, for the block's start and its end.
    _target: Location | None = None

    def __init__(self) -> None:
        self._held = ExitStack()

    async def _acquire(self) -> None:
        raise NotImplementedError

    async def _complete(self) -> None:
        """The block ended well."""
        await in_worker(self._held.close)

    def _abandon(self, error: BaseException) -> Call[Any]:
        # What is held must see an error, but only as a signal: the caller's own goes on unchanged.
        signal = _AbandonedError(repr(error))
        return Job(lambda: in_worker(self._held.__exit__, type(signal), signal, None)).start()


class _AbandonedError(Exception):
    pass


class AsyncResource(Resource):
    async def __aenter__(self) -> Self:
        await self._step(self._acquire)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            await self._step(self._complete)
        elif isinstance(error, GeneratorExit):
            self._abandon(error).join_blocking()
        else:
            await self._abandon(error).join()

    async def _step(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await Job(work, target=self._target).run()
        except BaseException as error:
            await self.__aexit__(None, error, None)
            raise


class BlockingResource(Resource):
    def __enter__(self) -> Self:
        self._step(self._acquire)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._step(self._complete)
        else:
            self._abandon(error).join_blocking()

    def _step(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            Job(work, target=self._target).run_blocking()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
