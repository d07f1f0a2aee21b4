"""Which frozen parameters have been trained, so that `trainable_only` must not leave them out."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import nn

from distgroups.backends import TensorRef

# By module and attribute, since FSDP2 replaces the parameter objects.
_TRAINED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def remember_trained(refs: Iterable[TensorRef]) -> None:
    for ref in refs:
        _TRAINED.setdefault(ref.module, set()).add(ref.attribute)


def was_trained(ref: TensorRef) -> bool:
    return ref.attribute in _TRAINED.get(ref.module, ())
