"""Load model checkpoints onto a GPU or into host memory, checked and fast.

The calls here are awaited, under trio or asyncio; `streamblob.sync` has their blocking twins. The
names in `__all__`, here and in `streamblob.sync` and `streamblob.torch`, are the public API.
"""

from . import sync
from .api import checking as _checking
from .api import loading as _loading
from .api import saving as _saving
from .api import streaming as _streaming
from .api.checkpoint import Checkpoint
from .api.creating import Writer as _Writer
from .api.jobs import awaited as _awaited
from .api.weights import Weights
from .errors import (
    ChecksumError,
    DeviceError,
    FormatError,
    MismatchError,
    SourceError,
    StreamBlobError,
    TruncatedError,
    UnverifiedError,
)
from .pipeline.report import Report
from .pipeline.tuning import Tuning
from .tensors.blob import TensorBlob
from .tensors.dist import DistTensorView
from .tensors.info import TensorInfo
from .tensors.part import Part
from .tensors.serializers import register_serializer
from .tensors.tree import Placeholder
from .tensors.view import TensorView

__version__ = "0.1.0"

load = _awaited(_loading.load)
load_into = _awaited(_loading.load_into)
stream = _streaming.consumed_by(_streaming.Stream, _streaming.stream)
open = Checkpoint
save = _awaited(_saving.save)
create = _Writer
snapshot = _awaited(_saving.snapshot)
convert = _awaited(_saving.convert)
verify = _awaited(_checking.verify)
seal = _awaited(_checking.seal)

__all__ = [
    "Checkpoint",
    "ChecksumError",
    "DeviceError",
    "DistTensorView",
    "FormatError",
    "MismatchError",
    "Part",
    "Placeholder",
    "Report",
    "SourceError",
    "StreamBlobError",
    "TensorBlob",
    "TensorInfo",
    "TensorView",
    "TruncatedError",
    "Tuning",
    "UnverifiedError",
    "Weights",
    "convert",
    "create",
    "load",
    "load_into",
    "open",
    "register_serializer",
    "save",
    "seal",
    "snapshot",
    "stream",
    "sync",
    "verify",
]
