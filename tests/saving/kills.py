"""Kills a child at a chosen line, counting those that the engine's threads run in some files."""

import itertools
import multiprocessing
import os
import signal
import threading

from tests.saving.support import exit_code, fork


def _child_that_traces(files, act, function):
    def trace(frame, event, arg):
        if frame.f_code.co_filename.endswith(files):
            act()
            return trace

    code = exit_code(fork(lambda: (threading.settrace(trace), function())))
    assert code in (0, -signal.SIGKILL)
    return code


def lines_run(files, function):
    lines, count = itertools.count(1), multiprocessing.RawValue("q")
    assert _child_that_traces(files, lambda: setattr(count, "value", next(lines)), function) == 0
    return count.value


def killed_at_line(point, files, function):
    """False if the function returned before it got so far."""
    lines = itertools.count()
    return bool(
        _child_that_traces(
            files, lambda: next(lines) == point and os.kill(os.getpid(), signal.SIGKILL), function
        )
    )
