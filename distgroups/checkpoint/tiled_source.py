"""Use `Source.retiled`, and `distgroups.checkpoint.stored.tilings`."""

from distgroups.checkpoint.stored.source import Source
from distgroups.checkpoint.stored.tilings import record_tiling

TiledSource = Source.retiled

__all__ = ["TiledSource", "record_tiling"]
