"""The optimizers must hold each tensor that should train, once, and no other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs

REBUILD = "Build the optimizer from plan.groups(model)."
PARAM_MISSING = Code(
    "param-missing", "trainable tensors are in no optimizer group", f"They would never train. {REBUILD}"
)
PARAM_DUPLICATED = Code(
    "param-duplicated", "tensors are in the optimizer twice", f"They would be stepped twice. {REBUILD}"
)
PARAM_EXCLUDED = Code("param-excluded", "tensors that the plan excludes are in the optimizer", REBUILD)
EXCLUDED_GRADIENT = Code(
    "excluded-gradient",
    "excluded tensors hold gradients",
    "optimizer.zero_grad() does not clear those, so they pile up and count in a clipped norm. "
    "Freeze the tensors before taking the catalog, or call model.zero_grad().",
    severity="warning",
)
OPTIMIZER_STALE = Code(
    "optimizer-stale",
    "the optimizer holds tensors that the model does not use",
    "FSDP2, to_empty() and load_state_dict(assign=True) replace parameters. Build the optimizer after them.",
)
PARAM_FOREIGN = Code(
    "param-foreign",
    "the optimizer also holds tensors from outside the model",
    "The plan does not cover them, and the model's wrapper does not reduce their gradients. "
    "If one is a loss's own parameter, make the loss a submodule, or reduce its gradient yourself.",
    severity="warning",
)


def _membership(job: Job) -> Iterator[Fault]:
    times_held = Counter(name for optimizer in job.optimizers for name, _ in job.named_params(optimizer))
    for entry in job.catalog:
        param = job.params.get(entry.name)
        if param is None or not (entry.trainable and param.requires_grad):
            continue
        if Needs.PLAN in job.has and job.plan.group_of(entry.name) is None:
            if times_held[entry.name]:
                yield PARAM_EXCLUDED.fault(entry.name)
            if param.grad is not None:
                yield EXCLUDED_GRADIENT.fault(entry.name)
        elif times_held[entry.name] == 0 and entry.name not in job.averaged_names:
            yield PARAM_MISSING.fault(entry.name)
        elif times_held[entry.name] > 1:
            yield PARAM_DUPLICATED.fault(entry.name)


def _strangers(job: Job) -> Iterator[Fault | Checked]:
    """A stranger is stale if it has the shape of a tensor that is missing, since that one has replaced it."""
    yield Checked("the optimizer's tensors")
    missing = [fault.names[0] for fault in _membership(job) if fault.code == PARAM_MISSING.name]
    missing_shapes = {job.catalog[name].shape for name in missing}
    for optimizer in job.optimizers:
        labels = [iter(param_group.get("param_names", ())) for param_group in optimizer.param_groups]
        for held in optimizer.params:
            label = next(labels[held.group_index], None)
            if job.name_of(held.param) is None:
                # A backend that flattens a group leaves its labels in an order that no longer means anything.
                names = [] if label is None or optimizer.steps_flat_tensors else [label]
                code = OPTIMIZER_STALE if tuple(held.param.shape) in missing_shapes else PARAM_FOREIGN
                yield code.fault(*names, detail=f"in group {optimizer.group_title(held.group_index)}")


CHECKS = (
    local_check([PARAM_MISSING, PARAM_DUPLICATED, PARAM_EXCLUDED, EXCLUDED_GRADIENT], Needs.OPTIMIZER, _membership),
    local_check([OPTIMIZER_STALE, PARAM_FOREIGN], Needs.OPTIMIZER, _strangers),
)
