"""Import these from `distgroups.checkpoint.stored.checkpoint`."""

from distgroups.checkpoint.stored.checkpoint import Checkpoint, Paths

__all__ = ["Checkpoint", "Paths"]
