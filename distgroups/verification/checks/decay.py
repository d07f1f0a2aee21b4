"""A script that exempts tensors from decay must have seen their real shapes, and know their real names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from distgroups.catalog import Entry
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.job import Job, Needs

DECAY_MISFILED = Code(
    "decay-misfiled",
    "matrices looked flat when the groups were built, and get no weight decay",
    "Under FSDP1 and zero.Init every tensor has one dimension. Choose by name, or use a distgroups.Plan.",
)
DECAY_MERGED = Code(
    "decay-misfiled",
    "the script splits tensors by weight decay, and FSDP1 has merged them into one for each unit",
    "Pass use_orig_params=True, and take the groups from a distgroups.Plan or choose the tensors by name.",
    case="merged",
)
DECAY_MISNAMED = Code(
    "decay-misfiled",
    "the script has a group that is spared weight decay, and these norms' gains are decayed with the matrices",
    "Unless that is meant, spare them too. Models name their norms differently, so choose them by their modules' "
    "classes, or by role with distgroups.recipes.no_decay().",
    severity="warning",
    case="by name",
)
_DECAY = "which tensors are spared weight decay"


def _misfiled(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    look = job.training
    decayed = [group for group in look.history.built if group.weight_decay]
    exempt = [group for group in look.history.built if group.weight_decay == 0]
    if not decayed:
        return
    if not exempt:
        yield NotChecked(_DECAY, "the script spares none")
        return
    yield Checked(_DECAY)
    line = look.history.built_at
    members = job.named_params(look.optimizer)
    yield from (DECAY_MISNAMED.fault(name, line=line) for name in _missed_gains(job))
    if any(group.size == 0 for group in look.history.built):
        for name, held in members:
            if job.live.handling(held.param).is_merged:
                yield DECAY_MERGED.fault(name, line=line)
    follows_shapes = all(one.matrices == one.size for one in decayed) and not any(one.matrices for one in exempt)
    if not follows_shapes:
        return
    for name, held in members:
        is_exempt = look.optimizer.param_groups[held.group_index].get("weight_decay") == 0
        if is_exempt and _is_matrix(job.catalog[name]):
            yield DECAY_MISFILED.fault(name, line=line)


def _missed_gains(job: Job) -> Iterator[str]:
    """Norms that have a group of their own, or that a plan decays, were not overlooked."""
    optimizer = job.training.optimizer
    entries_by_group = defaultdict(list)
    for name, held in job.named_params(optimizer):
        if held.param.requires_grad:
            entries_by_group[held.group_index].append(job.catalog[name])
    spared: list[Entry] = []
    missed: list[Entry] = []
    for index, entries in entries_by_group.items():
        param_group = optimizer.param_groups[index]
        if not param_group.get("weight_decay"):
            spared += entries
        elif "group_id" not in param_group and any(map(_is_matrix, entries)):
            missed += filter(_is_gain, entries)
    if spared:
        means_to_spare_vectors = any(one.kind == "bias" or _is_gain(one) for one in spared)
        means_to_spare_vectors &= not any(map(_is_matrix, spared))  # as when a whole head is spared
    else:
        means_to_spare_vectors = any(one.weight_decay == 0 and one.size == 0 for one in job.training.history.built)
    if means_to_spare_vectors:
        yield from (entry.name for entry in missed if not _is_decayed_by_plan(job, entry))


def _is_matrix(entry: Entry) -> bool:
    return entry.ndim >= 2 and entry.kind == "weight" and not entry.role.startswith(("embedding", "norm"))


def _is_gain(entry: Entry) -> bool:
    return entry.role == "normalization" and entry.kind != "bias" and entry.ndim == 1


def _is_decayed_by_plan(job: Job, entry: Entry) -> bool:
    return Needs.PLAN in job.has and bool(job.plan.options(entry.name).get("weight_decay"))


CHECKS = (local_check([DECAY_MISFILED, DECAY_MERGED, DECAY_MISNAMED], Needs.TRAINING, _misfiled),)
