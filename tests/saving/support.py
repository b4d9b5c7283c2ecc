"""What the tests of saving share."""

import contextlib
import io
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Mapping

import numpy as np

import streamblob as sb
from tests.support import assert_same


def assert_equal_trees(actual, expected, path="the root"):
    """The same types, order and bits all the way down."""
    if hasattr(expected, "shape") and not isinstance(expected, np.generic | np.dtype):
        return assert_same({path: actual}, {path: expected})
    assert type(actual) is type(expected), path
    if isinstance(expected, Mapping):
        assert_equal_trees(list(actual), list(expected), f"the keys of {path}")
        for key in expected:
            assert_equal_trees(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for at, pair in enumerate(zip(actual, expected, strict=True)):
            assert_equal_trees(*pair, f"{path}.{at}")
    elif isinstance(expected, float | complex):
        assert repr(actual) == repr(expected), path
    else:
        assert actual == expected, path


def fork(function):
    """Run a function in a child process, which exits with 0 if it returns."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if child := os.fork():
            return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextlib.contextmanager
def queue_held():
    """No later `start_save` begins until the event is set."""
    gate = threading.Event()
    sb.sync.start_save(io.BytesIO(), version(0), progress=lambda *_: gate.wait())
    try:
        yield gate
    finally:
        gate.set()


def version(number):
    """A checkpoint in which every element says which save it is from."""
    return {f"layer.{n}": np.full(300 + n, number, np.int32) for n in range(4)}


def version_at(path):
    """The one save that all of the checkpoint at `path` is from."""
    loaded = sb.sync.load(path, verify="require")
    number = int(loaded["layer.0"][0])
    assert_same(loaded, version(number))
    return number


def files_under(folder):
    return {str(path): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
