"""Ranks must have the same arguments, model, plan and optimizer. Only the first difference is reported."""

from __future__ import annotations

from distgroups.catalog.changes import metadata_by_name
from distgroups.sharding.pieces import dtype_name
from distgroups.verification.check import Code, Properties, agreement_check
from distgroups.verification.coverage import NotChecked
from distgroups.verification.job import Job, Needs

ARGUMENTS_DIFFER = Code(
    "ranks-differ-arguments",
    "verify was called differently",
    "Pass the same arguments on every rank.",
)
MODEL_DIFFERS = Code(
    "ranks-differ-model",
    "the model is not the same",
    "Wrapping it would hang or mix up tensors. "
    "Build it from the same config on every rank, in an order that no set decides. "
    "For pipeline stages pass layout=Layout(stage=...).",
)
PLAN_DIFFERS = Code(
    "ranks-differ-plan",
    "the plan is not the same",
    "The ranks would train apart. Make the rules and defaults independent of the rank.",
)
OPTIMIZER_DIFFERS = Code(
    "ranks-differ-optimizer",
    "the live optimizer is not the same",
    "Build it, and step its scheduler, the same way on every rank.",
)
STAGES_DIFFER = Code(
    "stages-differ-groups",
    "the pipeline's stages have different numbers of optimizer groups",
    "DeepSpeed sums each group's gradient norm over the stages, so the first step would hang. Split the layers or "
    "change the rules so that every stage has as many groups. Or use bf16 with ZeRO-1 and grad_accum_dtype fp32.",
)
_HIDDEN = NotChecked("agreement of options and values between ranks", "their models or arguments differ")


def _arguments(job: Job) -> Properties:
    return {"": job.arguments}  # they belong to no tensor


def _catalog(job: Job) -> Properties:
    return metadata_by_name(job.catalog.entries, job.catalog.buffers)


def _live_model(job: Job) -> Properties:
    refs = job.live.parameters | job.live.buffers
    return {name: {"dtype": dtype_name(ref.tensor.dtype)} if ref.persistent else {} for name, ref in refs.items()}


def _plan(job: Job) -> Properties:
    described: Properties = {}
    for param_group in job.plan.planned_groups:
        properties = {**dict(sorted(param_group.options.items())), "group": param_group.id}
        described.update(dict.fromkeys(param_group.names, properties))
    return described


def _optimizer(job: Job) -> Properties:
    return job.live_options


def _group_counts(job: Job) -> Properties:
    if job.live.pipeline_stage() is None:
        return {}
    counts = [optimizer.norms_summed_over_stages() for optimizer in job.optimizers]
    return {"": {"groups": sum(filter(None, counts))}}


_SAME_ARGUMENTS = agreement_check(ARGUMENTS_DIFFER, Needs.NOTHING, _arguments, across_stages=True, hides=_HIDDEN)
_SAME_CATALOG = agreement_check(MODEL_DIFFERS, Needs.NOTHING, _catalog, explained_by=(_SAME_ARGUMENTS,), hides=_HIDDEN)
_SAME_LIVE_MODEL = agreement_check(
    MODEL_DIFFERS, Needs.MODEL, _live_model, explained_by=(_SAME_ARGUMENTS, _SAME_CATALOG), hides=_HIDDEN
)
SAME_MODEL = (_SAME_ARGUMENTS, _SAME_CATALOG, _SAME_LIVE_MODEL)
_SAME_PLAN = agreement_check(PLAN_DIFFERS, Needs.PLAN, _plan, explained_by=SAME_MODEL)
SAME_OPTIMIZER = agreement_check(OPTIMIZER_DIFFERS, Needs.OPTIMIZER, _optimizer, explained_by=(*SAME_MODEL, _SAME_PLAN))
_AS_MANY_GROUPS = agreement_check(
    STAGES_DIFFER, Needs.OPTIMIZER, _group_counts, across_stages=True, explained_by=(*SAME_MODEL, SAME_OPTIMIZER)
)

CHECKS = (*SAME_MODEL, _SAME_PLAN, SAME_OPTIMIZER, _AS_MANY_GROUPS)
