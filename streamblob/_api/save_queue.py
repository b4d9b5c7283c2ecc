"""Saves that run in the background, one at a time. None is dropped without a message that names it."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from .._forks import Owner
from .._save.order import Turn
from ..errors import SourceError
from .bridge import Call
from .jobs import Job

T = TypeVar("T")

_CANCEL_SECONDS = 5
_NO_THREADS_AT_EXIT = (
    "Python 3.12.0 to 3.12.2 start no thread once the program has ended. Wait for the save before that"
)

_queues: weakref.WeakSet[SaveQueue] = weakref.WeakSet()


class _Save(Future[T]):
    def __init__(self, job: Job[T], name: str, turn: Turn | None) -> None:
        super().__init__()
        self.job: Job[T] | None = job
        self.name = name
        self.turn = turn
        self._owner = Owner()

    # In a forked child, no thread would ever end these waits.
    def result(self, timeout: float | None = None) -> T:
        if not self.done():
            self._owner.require(f"the save to {self.name}")
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            self._owner.require(f"the save to {self.name}")
        return super().exception(timeout)

    def let_go(self) -> None:
        """Free the snapshot, and let later saves to the target begin."""
        self.job = None
        if self.turn:
            self.turn.end()


class SaveQueue:
    """Its thread lives only while there is work, and the interpreter waits for it at exit."""

    def __init__(self) -> None:
        self._reset()
        _queues.add(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._saves: deque[_Save[Any]] = deque()
        self._thread: threading.Thread | None = None
        self._call: Call[Any] | None = None
        self._interrupted = False

    def submit(self, job: Job[T], name: str) -> Future[T]:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="streamblob-save", daemon=False)
                thread.start()
                self._thread = thread
            thread = self._thread
            save = _Save(job, name, Turn(job.target, thread) if job.target else None)
            self._saves.append(save)
        if not threading.main_thread().is_alive() and thread is not threading.current_thread():
            save.exception()  # In an exit handler, the interpreter has done its waiting.
        return save

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._saves:
                    self._thread = None
                    return
            if self._saves[0].set_running_or_notify_cancel():
                self._run(self._saves[0])
            self._saves.popleft().let_go()

    def _run(self, save: _Save[Any]) -> None:
        try:
            result = self._outcome(save)
        except BaseException as error:
            save.let_go()
            # A training loop that never asks for the result must still hear that it has no checkpoint.
            cause = _NO_THREADS_AT_EXIT if "new thread at interpreter shutdown" in str(error) else str(error)
            _log_failure(save.name, cause)
            save.set_exception(error)
        else:
            save.let_go()
            save.set_result(result)

    def _outcome(self, save: _Save[T]) -> T:
        assert save.job
        if not self._interrupted:
            self._call = call = save.job.start(save.turn)
            try:
                call.next_blocking()
            except BaseException:
                call.stop_blocking()
                raise
            finally:
                self._call = None
            if call.has_result:
                return call.result()
        raise SourceError(f"{save.name}: not saved, because the interpreter's exit was interrupted")

    def _give_up(self) -> None:
        """Saves are left at this point only if Ctrl-C ended the interpreter's wait for them."""
        self._interrupted = True
        with suppress(KeyboardInterrupt):
            if call := self._call:
                call.cancel()
            wait(list(self._saves), _CANCEL_SECONDS)
        for save in list(self._saves):
            if not save.done():
                _log_failure(save.name, "the interpreter's exit was interrupted before the save had ended")


def _log_failure(name: str, cause: str) -> None:
    named = cause if cause.startswith(f"{name}:") else f"{name}: {cause}"
    logging.getLogger("streamblob").error("a background save failed: %s", named)


@atexit.register
def _give_up_at_exit() -> None:
    for queue in list(_queues):
        queue._give_up()


def _forget_the_parents_saves() -> None:
    for queue in _queues:
        queue._reset()


os.register_at_fork(after_in_child=_forget_the_parents_saves)
