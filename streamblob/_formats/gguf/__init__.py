"""GGUF: typed metadata, a table of tensors, then their bytes, each padded to an alignment."""

from ..base import Format
from .header import MAGIC
from .reader import parse
from .split import join

FORMAT = Format("gguf", (".gguf",), parse, lambda head, _: head.startswith(MAGIC), join=join)
