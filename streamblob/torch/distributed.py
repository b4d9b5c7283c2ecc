"""Storage for `torch.distributed.checkpoint`, whose planners and collectives do all the coordination."""

from .distributed_reader import StorageReader
from .distributed_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
