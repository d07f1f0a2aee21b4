"""DeepSpeed's, DCP's and torch's files to a `Checkpoint`. Start at `opening.py`."""

# Import this from `distgroups.checkpoint.pretrained`.
from distgroups.checkpoint.pretrained import misfit_remedy

__all__ = ["misfit_remedy"]
