"""The blocking twins of streamblob's calls. Ctrl-C cancels them, and returns once nothing is running."""

from .api import checking as _checking
from .api import loading as _loading
from .api import saving as _saving
from .api import streaming as _streaming
from .api.background import start_save
from .api.checkpoint import BlockingCheckpoint as Checkpoint
from .api.creating import BlockingWriter as _Writer
from .api.jobs import blocking as _blocking

load = _blocking(_loading.load)
load_into = _blocking(_loading.load_into)
stream = _streaming.consumed_by(_streaming.BlockingStream, _streaming.stream)
open = Checkpoint
save = _blocking(_saving.save)
create = _Writer
snapshot = _blocking(_saving.snapshot)
convert = _blocking(_saving.convert)
verify = _blocking(_checking.verify)
seal = _blocking(_checking.seal)

__all__ = [
    "Checkpoint",
    "convert",
    "create",
    "load",
    "load_into",
    "open",
    "save",
    "seal",
    "snapshot",
    "start_save",
    "stream",
    "verify",
]
