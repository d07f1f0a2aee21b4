"""Import these from `distgroups.checkpoint.foreign.torch_optimizers`."""

from distgroups.checkpoint.foreign.torch_optimizers import members_states, own_names

__all__ = ["members_states", "own_names"]
