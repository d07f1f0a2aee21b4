"""Import these from `distgroups.checkpoint.foreign.contents`."""

from distgroups.checkpoint.foreign.contents import ENGINE_COUNTERS, expecting

__all__ = ["ENGINE_COUNTERS", "expecting"]
