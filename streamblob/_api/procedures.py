"""A call of several jobs: a generator that yields each, and is sent its result or thrown its error.

Its own code runs on the caller's thread, where jobs must be defined.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ParamSpec, TypeVar

from .._workers import in_worker
from .jobs import Job, described_as

P = ParamSpec("P")
T = TypeVar("T")

Procedure = Generator[Job[Any], Any, T]


def outcome_of(job: Job[T]) -> Procedure[T]:
    outcome: T = yield job
    return outcome


def off_the_loop(function: Callable[..., T], *args: Any) -> Procedure[T]:
    return outcome_of(Job(lambda: in_worker(function, *args)))


async def carry_out(procedure: Procedure[T]) -> T:
    try:
        job = next(procedure)
        while True:
            try:
                outcome = await job.run()
            except BaseException as error:
                job = procedure.throw(error)
            else:
                job = procedure.send(outcome)
    except StopIteration as end:
        result: T = end.value
        return result


def carry_out_blocking(procedure: Procedure[T]) -> T:
    try:
        job = next(procedure)
        while True:
            try:
                outcome = job.run_blocking()
            except BaseException as error:
                job = procedure.throw(error)
            else:
                job = procedure.send(outcome)
    except StopIteration as end:
        result: T = end.value
        return result


def awaited_procedure(define: Callable[P, Procedure[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def twin(*args: P.args, **options: P.kwargs) -> T:
        return await carry_out(define(*args, **options))

    return described_as(twin, define, _result_type(define))


def blocking_procedure(define: Callable[P, Procedure[T]]) -> Callable[P, T]:
    def twin(*args: P.args, **options: P.kwargs) -> T:
        return carry_out_blocking(define(*args, **options))

    return described_as(twin, define, _result_type(define))


def _result_type(define: Callable[..., Any]) -> str:
    return str(inspect.signature(define).return_annotation).removeprefix("Procedure[").removesuffix("]")
