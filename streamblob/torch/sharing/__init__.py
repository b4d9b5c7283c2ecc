"""Shared reading: each rank of a group reads and checks a share, and sends it to those that want it."""

from .calls import load_together, shared, stream
from .peers import Peers, in_step

__all__ = ["Peers", "in_step", "load_together", "shared", "stream"]
