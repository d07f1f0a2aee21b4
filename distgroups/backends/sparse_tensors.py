"""torch shows the parts of a sparse tensor publicly only once it is coalesced."""

from __future__ import annotations

import torch


def indices_and_values(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of a COO tensor as they are, even where entries share an index."""
    return tensor._indices(), tensor._values()
