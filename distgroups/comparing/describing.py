"""What a record says of a model beside its values: roles, lines, and why its loss may depend on the batch."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator

from torch import nn

from distgroups.base.collector import gc_paused
from distgroups.base.errors import DistgroupsError
from distgroups.catalog import Catalog
from distgroups.comparing.record import Record, Tensor
from distgroups.comparing.tensors import Tensors
from distgroups.reporting.versions import loaded_versions
from distgroups.sharding.pieces import dtype_name

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@gc_paused()
def describe_model(record: Record, tensors: Tensors) -> None:
    entries = {}
    with contextlib.suppress(DistgroupsError):  # FSDP1's merged parameters have no catalog
        entries = {entry.name: entry for entry in Catalog.of(tensors.model)}
    shapes = {slot.name: slot.shape for slot in tensors.slots}
    for name, piece in tensors.weights(tensors.slots):
        entry = entries.get(name)
        record.tensors[name] = Tensor(
            shapes[name],
            dtype_name(piece.data.dtype),
            role="other" if entry is None else entry.role,
            layer=None if entry is None else entry.layer,
            line=_line_of(name, tensors),
        )
    for name, piece in tensors.buffers():
        shape = tensors.live.shape(tensors.live.buffers[name].tensor)
        record.tensors[name] = Tensor(shape, dtype_name(piece.data.dtype), line=_line_of(name, tensors))
    record.batch_dependence = list(_batch_dependence(tensors))
    record.versions = loaded_versions()
    record.model = tensors.live.root.cls.__name__
    backends = (tensors.live.adapter(slot.param).name(slot.param) for slot in tensors.slots)
    record.backends = tuple(dict.fromkeys(backend for backend in backends if backend != "plain"))


def _line_of(name: str, tensors: Tensors) -> str | None:
    """Where the nearest module around the tensor that is not one of torch's own has its `forward`."""
    while name:
        name = name.rpartition(".")[0]
        classes = type(tensors.live.modules.get(name)).__mro__
        forward = next((vars(cls)["forward"] for cls in classes if "forward" in vars(cls)), None)
        code = getattr(inspect.unwrap(forward), "__code__", None) if forward else None
        if code is not None and not str(getattr(forward, "__module__", "")).startswith("torch."):
            return sys.intern(f"{code.co_filename}:{code.co_firstlineno}")  # all layers have the same
    return None


def _batch_dependence(tensors: Tensors) -> Iterator[str]:
    modules = tensors.live.modules.items()
    norms = ((name, one) for name, one in modules if isinstance(one, _BATCH_NORMS) and one.training)
    for name, norm in norms:
        yield f"{name} is a {type(norm).__name__}"
        break
    if any(getattr(vars(one).get("config"), "output_router_logits", False) for _, one in modules):
        yield "the loss has a term for the routers' balance (output_router_logits)"
