"""The blocking twins of streamblob's calls. Ctrl-C cancels them, and returns once nothing is running."""

from . import _public_names
from ._api import auditing as _auditing
from ._api import converting as _converting
from ._api import diff_and_stats as _diff_and_stats
from ._api import loading as _loading
from ._api import prefetching as _prefetching
from ._api import saving as _saving
from ._api import snapshots as _snapshots
from ._api import streaming as _streaming
from ._api import updating as _updating
from ._api import verifying as _verifying
from ._api.background import start_save
from ._api.checkpoint import BlockingCheckpoint as Checkpoint
from ._api.creating import BlockingWriter as _Writer
from ._api.jobs import blocking as _blocking
from ._series.series import BlockingSeries as _Series

load = _blocking(_loading.load)
load_into = _blocking(_loading.load_into)
update = _blocking(_updating.update)
stream = _streaming.consumed_by(_streaming.BlockingStream, _streaming.stream)
open = Checkpoint
save = _blocking(_saving.save)
create = _Writer
series = _Series
snapshot = _blocking(_snapshots.snapshot)
convert = _blocking(_converting.convert)
verify = _blocking(_verifying.verify)
prefetch = _blocking(_prefetching.prefetch)
seal = _blocking(_verifying.seal)
audit = _auditing.blocking_audit
diff = _blocking(_diff_and_stats.diff)

__all__ = [
    "Checkpoint",
    "audit",
    "convert",
    "create",
    "diff",
    "load",
    "load_into",
    "open",
    "prefetch",
    "save",
    "seal",
    "series",
    "snapshot",
    "start_save",
    "stream",
    "update",
    "verify",
]

_public_names.publish(globals())
