"""What the tests of series share."""

import os
import signal
import threading
from pathlib import Path

import streamblob as sb
from tests.saving.support import exit_code, fork, version
from tests.support import flip_bit


def filled(folder, steps, **options):
    with sb.sync.series(folder, **options) as run:
        for step in steps:
            run.save(step, version(step))
    return sb.sync.series(folder, **options)


def loaded(run, step=None):
    """The step that a load gives, going by both its report and its numbers."""
    weights = run.load(step)
    assert {int(number) for array in weights.values() for number in array} == {weights.report.step}
    return weights.report.step


def damage(path):
    """Flip a bit in the middle of a file, or of a folder's largest."""
    path = Path(path)
    path = max(path.iterdir(), key=os.path.getsize) if path.is_dir() else path
    flip_bit(path, path.stat().st_size // 2)


def killed_after(seconds, function):
    """Run `function(begun)` in a child that dies so long after it calls `begun`; return whether it died."""

    def begun():
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()

    code = exit_code(fork(lambda: function(begun)))
    assert code in (0, -signal.SIGKILL)
    return code != 0
