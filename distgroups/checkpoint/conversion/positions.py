"""Import these from `distgroups.checkpoint.foreign.positions`."""

from distgroups.checkpoint.foreign.positions import NameGroups, trainers_groups

__all__ = ["NameGroups", "trainers_groups"]
