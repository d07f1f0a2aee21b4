"""Import these from `distgroups.checkpoint.format.state_fields`."""

from distgroups.checkpoint.format.state_fields import Structure, flatten, unflatten

__all__ = ["Structure", "flatten", "unflatten"]
