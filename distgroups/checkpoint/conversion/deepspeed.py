"""Import these from `distgroups.checkpoint.foreign.deepspeed`."""

from distgroups.checkpoint.foreign.deepspeed import read_group_names

__all__ = ["read_group_names"]
