"""Runs the trio engine in a thread of its own, for trio, asyncio and blocking callers alike.

Even a trio caller gains: planning never runs on its loop, no nursery surrounds its code, and a
stream reads ahead while its consumer computes. No thread is kept between calls, so `fork` is safe.
"""

from __future__ import annotations

import atexit
import contextvars
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import sniffio
import trio

from .._cancellation import POLL_SECONDS
from .._forks import Owner
from .._gil import HURRY_SECONDS, switch_interval
from .._meter import Meter
from .._workers import first_error
from ..errors import StreamBlobError

T = TypeVar("T")
Progress = Callable[[int, int], object]

ENDED: Any = object()
_NOTHING: Any = object()
_PROGRESS_SECONDS = 0.1
_EXIT_SECONDS = 5

_running: set[Call[Any]] = set()
os.register_at_fork(after_in_child=_running.clear)

# Once the event here is set, the blocking calls that were made in this context raise `Stopped`.
STOP: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)
# The calls for which this thread works.
_WITHIN: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("within", default=())


class NoThreadError(StreamBlobError, RuntimeError):
    """Also what Python raises for it, which programs may catch."""


class Stopped(BaseException):
    """Unwinds the blocking code behind an awaited call that was cancelled."""


class Call(Generic[T]):
    """Work running on the engine, with a mailbox from it to the caller's thread."""

    def __init__(
        self,
        work: Callable[[Call[T]], Awaitable[T]],
        meter: Meter,
        progress: Progress | None,
        at_end: Callable[[], object] | None = None,
    ) -> None:
        self._owner = Owner()
        self._at_end = at_end
        self._stop = STOP.get()
        self._lock = threading.Lock()
        self._mail: deque[Any] = deque()
        self._wakers: list[Callable[[], object]] = []
        self._ended = False
        self._outcome: list[T] = []
        self._error: BaseException | None = None
        self._scope = trio.CancelScope()
        self._token: trio.lowlevel.TrioToken | None = None
        self._cancelled = False
        self._caller_blocks = False
        self._progress = progress
        self._unreported: tuple[int, int] | None = None
        self._reported_at = 0.0
        meter.on_progress = self._note_progress if progress else None
        self._mark, context = object(), contextvars.copy_context()
        context.run(_WITHIN.set, (*_WITHIN.get(), self._mark))
        # A daemon, so that a stream left unfinished cannot hang the interpreter's exit.
        self._thread = threading.Thread(
            target=context.run, args=(self._run, work), name="streamblob", daemon=True
        )
        try:
            switch_interval.shorten(self._mark)
            self._thread.start()
        except BaseException as error:
            switch_interval.release(self._mark)
            if not isinstance(error, RuntimeError):
                raise
            raise NoThreadError(
                f"a call needs one thread, and the process may start none: {error}"
            ) from error

    def _run(self, work: Callable[[Call[T]], Awaitable[T]]) -> None:
        async def stop_hurrying() -> None:
            await trio.sleep(HURRY_SECONDS)
            switch_interval.release(self._mark)

        async def main() -> None:
            trio.lowlevel.spawn_system_task(stop_hurrying)
            with self._lock:
                self._token = trio.lowlevel.current_trio_token()
                if self._cancelled:
                    self._scope.cancel()
            with self._scope:
                self._outcome.append(await work(self))

        _running.add(self)
        try:
            trio.run(main)
        except BaseException as raised:
            # The frames' variables would keep half a model alive for as long as the error.
            self._error = first_error(raised)
            for error in filter(None, (raised, self._error, self._error.__cause__)):
                traceback.clear_frames(error.__traceback__)
        _running.discard(self)
        if not self._caller_blocks:
            switch_interval.release(self._mark)
        if self._at_end:
            self._at_end()
        self._ended = True
        self._wake()

    def post(self, *items: Any) -> None:
        """From the engine: hand items to the caller."""
        self._mail.extend(items)
        self._wake()

    def _note_progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done == total or now - self._reported_at >= _PROGRESS_SECONDS:
            self._reported_at = now
            with self._lock:
                self._unreported = (done, total)
            self._wake()

    def _wake(self) -> None:
        with self._lock:
            wakers, self._wakers = self._wakers, []
        for wake in wakers:
            with suppress(RuntimeError):  # The caller's loop has closed.
                wake()

    def cancel(self) -> None:
        # No lock: a finalizer may call this on a thread that holds it. `main` sets the token first.
        self._cancelled = True
        if self._token and self._owner.is_here:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)

    @property
    def has_result(self) -> bool:
        """False after a cancel that came in time."""
        return bool(self._outcome) or self._error is not None

    def result(self) -> T:
        """Once it has ended, and only once: what the work returned or raised."""
        if not self.has_result:
            raise RuntimeError("the call was stopped, as the interpreter is exiting")
        if self._error is None:
            return self._outcome.pop()
        try:
            raise self._error
        finally:
            self._error = None

    def result_blocking(self) -> T:
        """Wait for the result. The switch interval stays short until this thread has the GIL again."""
        try:
            self._caller_blocks = True
            self.next_blocking()
        except BaseException:
            self.stop_blocking()
            raise
        finally:
            switch_interval.release(self._mark)
        return self.result()

    def _poll(self) -> Any:
        self._owner.require("this call")
        ended = self._ended
        with self._lock:
            news, self._unreported = self._unreported, None
        if news and self._progress:
            self._progress(*news)
        try:
            return self._mail.popleft()
        except IndexError:
            return ENDED if ended else _NOTHING

    def _has_news(self) -> bool:
        return bool(self._mail or self._unreported or self._ended)

    def _wake_when(self, ready: Callable[[], bool], wake: Callable[[], object]) -> None:
        with self._lock:
            if not ready():
                self._wakers.append(wake)
                return
        wake()

    def _block_until(self, ready: Callable[[], bool], *, stoppable: bool = False) -> None:
        woken = threading.Event()
        self._wake_when(ready, woken.set)
        while not woken.wait(POLL_SECONDS if stoppable and self._stop else None):
            self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self._stop and self._stop.is_set():
            raise Stopped

    async def _sleep_until(self, ready: Callable[[], bool]) -> None:
        if sniffio.current_async_library() == "trio":
            token, woken = trio.lowlevel.current_trio_token(), trio.Event()
            self._wake_when(ready, lambda: token.run_sync_soon(woken.set))
            await woken.wait()
        else:
            import asyncio  # Slow to import, but this caller has already.

            loop, event = asyncio.get_running_loop(), asyncio.Event()
            self._wake_when(ready, lambda: loop.call_soon_threadsafe(event.set))
            await event.wait()

    def next_blocking(self) -> Any:
        """The next item that was posted, or `ENDED`. Calls the progress function meanwhile."""
        self._raise_if_stopped()
        while (item := self._poll()) is _NOTHING:
            self._block_until(self._has_news, stoppable=True)
        return item

    async def next(self) -> Any:
        self._owner.require("this call")
        while True:
            # Even with mail waiting: a consumer's loop must let other tasks and cancels in.
            await self._sleep_until(self._has_news)
            if (item := self._poll()) is not _NOTHING:
                return item

    def join_blocking(self) -> None:
        """Wait until nothing is running, however often Ctrl-C is pressed, and drop undelivered mail."""
        # The collector may close a dropped generator on a thread of this very call.
        if self._mark in _WITHIN.get():
            return
        interrupt = None
        while not self._ended and self._thread.is_alive():
            try:
                self._block_until(lambda: self._ended)
            except KeyboardInterrupt as error:
                interrupt = error
        self._mail.clear()
        if interrupt:
            raise interrupt

    async def join(self) -> None:
        """Wait until nothing is running, however often the task is cancelled, as AnyIO does."""
        cancelled: BaseException | None = None
        while not self._ended and self._owner.is_here:
            try:
                if sniffio.current_async_library() == "trio":
                    with trio.CancelScope(shield=True):
                        await self._sleep_until(lambda: self._ended)
                else:
                    from asyncio import CancelledError

                    try:
                        await self._sleep_until(lambda: self._ended)
                    except CancelledError as error:
                        cancelled = cancelled or error
            except KeyboardInterrupt as error:
                cancelled = cancelled or error
        self._mail.clear()
        if cancelled:
            raise cancelled

    def stop_blocking(self) -> None:
        self.cancel()
        try:
            self.join_blocking()
        finally:
            self._outcome, self._error = [], None

    async def stop(self) -> None:
        self.cancel()
        try:
            await self.join()
        finally:
            self._outcome, self._error = [], None


@atexit.register
def _stop_at_exit() -> None:
    calls = list(_running)
    for call in calls:
        call.cancel()
    for call in calls:
        call._thread.join(_EXIT_SECONDS)
