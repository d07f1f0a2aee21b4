"""Use `Source.retiled`, and `distgroups.checkpoint.stored.tilings`."""

from distgroups.checkpoint.sources import TiledSource
from distgroups.checkpoint.stored.tilings import record_tiling

__all__ = ["TiledSource", "record_tiling"]
