"""Tell that a gradient has been written to, without reading it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from distgroups.backends.libraries.torch_internals import local_tensor


class Mark(NamedTuple):
    tensor_id: int
    version: int


def local_gradient(param: torch.Tensor) -> torch.Tensor:
    return local_tensor(param.grad)


def marks_of(params: Iterable[torch.Tensor]) -> list[Mark | None]:
    """None for a parameter of whose `.grad` this rank has nothing."""
    marks: list[Mark | None] = []
    for param in params:
        gradient = param.grad
        if gradient is None or local_tensor(gradient).numel() == 0:
            marks.append(None)
        else:
            marks.append(Mark(id(gradient), gradient._version + local_tensor(gradient)._version))
    return marks
