"""Load model checkpoints onto a GPU or into host memory, checked and fast.

The calls here are awaited, under trio or asyncio; `streamblob.sync` has their blocking twins. The
names in `__all__`, here and in `streamblob.sync` and `streamblob.torch`, are the public API.
"""

from . import _public_names, sync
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
from ._api.auditing import Finding
from ._api.checkpoint import Checkpoint
from ._api.creating import Writer as _Writer
from ._api.diff_and_stats import Diff
from ._api.jobs import awaited as _awaited
from ._api.weights import Weights
from ._report import Report
from ._run.statistics import Change, Stats
from ._series.series import Series as _Series
from ._tensors.blob import TensorBlob
from ._tensors.dist import DistTensorView
from ._tensors.info import TensorInfo
from ._tensors.part import Part
from ._tensors.serializers import register_serializer
from ._tensors.tree import Placeholder
from ._tensors.view import TensorView
from ._tuning import Tuning
from .errors import (
    ChecksumError,
    DeviceError,
    FormatError,
    MismatchError,
    NotFiniteError,
    SourceError,
    StreamBlobError,
    TruncatedError,
    UnverifiedError,
    WrongBaseError,
)

__version__ = "0.1.0"

load = _awaited(_loading.load)
load_into = _awaited(_loading.load_into)
update = _awaited(_updating.update)
stream = _streaming.consumed_by(_streaming.Stream, _streaming.stream)
open = Checkpoint
save = _awaited(_saving.save)
create = _Writer
series = _Series
snapshot = _awaited(_snapshots.snapshot)
convert = _awaited(_converting.convert)
verify = _awaited(_verifying.verify)
prefetch = _awaited(_prefetching.prefetch)
seal = _awaited(_verifying.seal)
audit = _auditing.audit
diff = _awaited(_diff_and_stats.diff)

__all__ = [
    "Change",
    "Checkpoint",
    "ChecksumError",
    "DeviceError",
    "Diff",
    "DistTensorView",
    "Finding",
    "FormatError",
    "MismatchError",
    "NotFiniteError",
    "Part",
    "Placeholder",
    "Report",
    "SourceError",
    "Stats",
    "StreamBlobError",
    "TensorBlob",
    "TensorInfo",
    "TensorView",
    "TruncatedError",
    "Tuning",
    "UnverifiedError",
    "Weights",
    "WrongBaseError",
    "audit",
    "convert",
    "create",
    "diff",
    "load",
    "load_into",
    "open",
    "prefetch",
    "register_serializer",
    "save",
    "seal",
    "series",
    "snapshot",
    "stream",
    "sync",
    "update",
    "verify",
]

_public_names.publish(globals())
_public_names.keep_former_homes()
