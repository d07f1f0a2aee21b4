"""Whether an optimizer can work on the tensors that a backend hands it. All callers ask here."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from distgroups.backends.libraries.torch_internals import is_dtensor
from distgroups.backends.models.live import LiveModel
from distgroups.backends.optimizers import OptimizerAdapter, OptimizerParam
from distgroups.backends.upstream import imported_class
from distgroups.base.errors import BackendError

MUON_LABEL = "muon"  # a plan's other optimizer labels are the user's own words, and say nothing about the optimizer
_NEEDS_MATRICES = re.compile(r"muon|adafactor|shampoo|soap|lamb|lars|lbfgs|galore", re.IGNORECASE)
_SPANS_TENSORS = re.compile(r"lbfgs|prodigy|dadapt|zeroredundancy", re.IGNORECASE)
# By package. A subclass may do anything, and is not among them. Nor is Adagrad, which ZeRO must rebuild.
_ELEMENTWISE = {
    "torch": {"Adadelta", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"},
    "deepspeed": {"DeepSpeedCPUAdagrad", "DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion"},
    "apex": {"FusedAdam", "FusedSGD"},
}


class Unsuited(NamedTuple):
    name: str
    why: str


def require_suitable(labels: Iterable[str | None], *, flat_shards: bool) -> None:
    """Before any optimizer exists: refuse a plan's optimizer labels if they cannot run on such shards."""
    if flat_shards and MUON_LABEL in labels:
        raise BackendError(
            "Muon needs whole matrices, and FSDP1 and ZeRO hand the optimizer flat shards. "
            "Use distgroups.WholeTensorOptimizer(plan, model, makers) in place of plan.groups, or distgroups.prepare."
        )


def needs_matrices(optimizer_name: str) -> bool:
    return _NEEDS_MATRICES.search(optimizer_name) is not None


def needs_whole_tensors(cls: type) -> bool:
    """Whether it is known to. Of many optimizers neither this nor `is_elementwise` is known."""
    return any(needs_matrices(base.__name__) for base in cls.__mro__)


def spans_tensors(cls: type) -> bool:
    """Whether one tensor's update is known to depend on the others."""
    return any(_SPANS_TENSORS.search(base.__name__) for base in cls.__mro__)


def is_elementwise(cls: type) -> bool:
    """Whether it is known that each element's update depends on that element alone."""
    return cls.__name__ in _ELEMENTWISE.get(cls.__module__.partition(".")[0], ())


def has_shards(live: LiveModel) -> bool:
    """Whether an optimizer would be handed anything but ordinary whole tensors."""
    tensors = [ref.tensor for ref in live.parameters.values()]
    return any(is_dtensor(tensor) or live.handling(tensor).is_flat for tensor in tensors)


def why_not_per_tensor(optimizer: Any) -> str | None:
    """Why an optimizer would go wrong if each tensor had one of its own, that saw the weights only during a step."""
    if spans_tensors(type(optimizer)):
        return "it works on all tensors together"
    if callable(getattr(optimizer, "eval", None)):
        return "its train() and eval() change the weights between steps"
    return None


def find_unsuited(
    live: LiveModel, optimizer: OptimizerAdapter, params: Sequence[tuple[str, OptimizerParam]]
) -> Iterator[Unsuited]:
    """Those of a live optimizer's named `params` that it cannot step correctly."""
    if is_deepspeeds_muon(optimizer):  # DeepSpeed orthogonalizes the gradients before it flattens them
        return
    classes = [type(optimizer.delegate(index)) for index in range(len(optimizer.param_groups))]
    want_matrices = list(map(needs_whole_tensors, classes))
    meshes = defaultdict(set)
    for _, held in params:
        meshes[held.group_index].add(live.adapter(held.param).kind(held.param).mesh)
    for name, held in params:
        if optimizer.makes_whole(held.group_index):
            continue
        is_flat = optimizer.steps_flat_tensors or live.handling(held.param).is_flat
        if want_matrices[held.group_index] and is_flat:
            yield Unsuited(name, f"{classes[held.group_index].__name__} is given flat shards")
        elif len(meshes[held.group_index]) > 1 and _uses_batched_kernels(optimizer, held):
            title = optimizer.group_title(held.group_index)
            yield Unsuited(name, f"group {title} mixes Tensors and DTensors, or meshes")


def cannot_be_muon(cls: type) -> bool:
    """The label may stand for any optimizer of matrices, so this is true only of those that are known to be none."""
    return not needs_whole_tensors(cls) and any(map(is_elementwise, cls.__mro__))


def deepspeed_gives_muon(name: str, shape: Sequence[int]) -> bool:
    """The rule by which the Muon of a DeepSpeed config chooses between itself and Adam."""
    return len(shape) >= 2 and not any(word in name.lower() for word in ("embed", "lm_head"))


def is_deepspeeds_muon(optimizer: OptimizerAdapter) -> bool:
    return isinstance(optimizer.inner, imported_class("deepspeed.runtime.zero.muon.muon_optimizer", "MuonWithAuxAdam"))


def steps_whole_tensor(optimizer: OptimizerAdapter, held: OptimizerParam) -> bool:
    """Whether the optimizer sees an ordinary whole tensor, so that its state may have any shape."""
    is_flat = optimizer.steps_flat_tensors and not optimizer.makes_whole(held.group_index)
    if is_flat or is_dtensor(held.stepped):
        return False
    return held.stepped_piece().region.is_whole


def _uses_batched_kernels(optimizer: OptimizerAdapter, held: OptimizerParam) -> bool:
    param_group = optimizer.param_groups[held.group_index]
    if param_group.get("fused") or param_group.get("foreach"):
        return True
    # On an accelerator, torch chooses foreach kernels unless told not to.
    is_left_to_torch = "foreach" in param_group and param_group["foreach"] is None
    return is_left_to_torch and not held.stepped.is_cpu
