"""DeepSpeed's, DCP's and torch's files to a `Checkpoint`. Start at `opening.py`."""

# Import these from `distgroups.checkpoint.pretrained`.
from distgroups.checkpoint.pretrained import as_model_has_it, as_other_has_it, misfit_remedy

__all__ = ["as_model_has_it", "as_other_has_it", "misfit_remedy"]
