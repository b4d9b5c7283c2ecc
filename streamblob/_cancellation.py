"""How blocking code in a worker thread notices that its call was cancelled."""

import trio

# The longest that a worker may block between two looks for a cancel.
POLL_SECONDS = 0.05


def check_cancelled() -> None:
    """Raise `trio.Cancelled` in a worker whose call was cancelled; do nothing in any other thread."""
    try:  # noqa: SIM105 - it runs for every buffer, and `suppress` would triple its time.
        trio.from_thread.check_cancelled()
    except RuntimeError:
        pass
