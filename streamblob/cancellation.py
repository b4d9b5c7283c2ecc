"""How blocking code in a worker thread notices that its call was cancelled."""

from contextlib import suppress

import trio

# The longest that a worker may block between two looks for a cancel.
POLL_SECONDS = 0.05


def check_cancelled() -> None:
    """Raise `trio.Cancelled` in a worker whose call was cancelled; do nothing in any other thread."""
    with suppress(RuntimeError):
        trio.from_thread.check_cancelled()
