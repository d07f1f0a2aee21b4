"""Import these from `distgroups.checkpoint.foreign.pickles`."""

from distgroups.checkpoint.foreign.pickles import StandIn, read_archive

__all__ = ["StandIn", "read_archive"]
