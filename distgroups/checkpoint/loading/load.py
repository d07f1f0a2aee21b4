"""`load`: plan, check the values on every rank, and only then write."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.collector import gc_paused
from distgroups.base.errors import CheckpointError, ConfigError, warn
from distgroups.base.text import bullets, name_list
from distgroups.catalog import Catalog
from distgroups.catalog.ties import forget_materialized
from distgroups.checkpoint.loading import group_options, module_values
from distgroups.checkpoint.loading.checks import check_values
from distgroups.checkpoint.loading.copying import Allocate, copy_tensors, read_once
from distgroups.checkpoint.loading.join import join_plans
from distgroups.checkpoint.loading.own_copies import refuse_lost_parameters, with_own_copies
from distgroups.checkpoint.loading.plan import (
    Destination,
    LoadPlan,
    plan_weights,
    with_optimizer,
    with_schedulers,
)
from distgroups.checkpoint.state.job import Job
from distgroups.checkpoint.state.trained import remember_trained
from distgroups.checkpoint.stored.checkpoint import Checkpoint, Paths
from distgroups.planning import Plan
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import agree_by_key
from distgroups.sharding.layout import Layout, resolve_layout

_OPENING_ATTEMPTS = 10


@dataclass(frozen=True)
class LoadResult:
    """What a load did besides copying values. The same on every rank.

    Attributes:
        missing: The names that only the model has. They are left as they were.
        unexpected: The names that only the checkpoint has.
        fresh: Those in the optimizer that have no saved state.
        dropped: Those with saved state that are in the optimizer no longer.
        options: For each option that differed, whose value won.
        extra: What was passed to `save` as `extra`.

    Example:
        >>> dg.update(plan, model, {"embed.weight": torch.ones(10, 4)}, strict=False).missing
        ('norm.weight', 'norm.bias', 'head.weight', 'head.bias')
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)


def load(
    catalog: Catalog | Plan,
    model: nn.Module,
    path: Paths,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    strict: bool = True,
    options: group_options.Winner = "auto",
    check_digests: bool = True,
    layout: Layout | None = None,
    timeout: float | None = None,
) -> LoadResult:
    """Load a safetensors folder, file or list of files into a model, in place. Collective.

    Each rank reads only its own pieces. If anything does not fit, every rank raises before any weight
    changes. Ties and parameter objects are kept, and DeepSpeed's master weights follow.
    What transformers' or PEFT's `save_pretrained` wrote is converted as it is read.

    Args:
        optimizer: Also restore its state and its groups' options, by name.
        scheduler: A new scheduler, to be brought to the saved step. If its settings have changed, it decides the lr.
        strict: If False, missing and unexpected names are returned instead of refused. Where ranks had
            parameters of their own that cannot be given back, all then get the lowest rank's.
        options: Whose group options win. With "auto" the checkpoint's do, except those that the plan has
            changed since the save; pass the plan to both calls for that to be known exactly.
        check_digests: If False, skip the pass that reads everything once to compare it with the saved digests.
        layout: Which stage and experts this rank holds, whatever the split was at the save.

    Example:
        >>> dg.save(plan, model, "ckpt", optimizer, extra={"step": 100})
        >>> dg.load(plan, model, "ckpt", optimizer).extra["step"]
        100
    """
    layout = resolve_layout(layout)
    ranks = open_ranks("load", layout.group, timeout)
    with contextlib.ExitStack() as open_files:
        checkpoint = _open_one_save(path, optimizer is not None, open_files, ranks)
        job = Job(catalog, model, optimizer, scheduler)
        return apply_load(check_load(job, checkpoint, layout, ranks, strict, options, check_digests), ranks)


@gc_paused()
def check_load(
    job: Job,
    checkpoint: Checkpoint,
    layout: Layout,
    ranks: Ranks,
    strict: bool = True,
    options: group_options.Winner = "auto",
    check_digests: bool = True,
    allocate: Allocate | None = None,
) -> LoadPlan:
    """Collective. The first half of `load`, which changes nothing. With `allocate`, it may keep what it reads."""
    with ranks.fail_at_next_collective(long_running=True):
        if options not in get_args(group_options.Winner):
            raise ConfigError(f'options is "auto", "checkpoint" or "optimizer", not {options!r}.')
        destination = Destination.of(job, layout, ranks, checkpoint.weights.specs)
        plan = plan_weights(destination, checkpoint, strict, ranks)
        plan = with_schedulers(with_own_copies(plan, ranks), restores_options=job.optimizer is not None)
        if job.optimizer is not None:
            plan = with_optimizer(plan, options)
    return check_plan(plan, check_digests, ranks, allocate)


def _open_one_save(path: Paths, with_optimizer: bool, open_files: contextlib.ExitStack, ranks: Ranks) -> Checkpoint:
    """If another job replaces the checkpoint just as the ranks open it, they may get different ones, and try again."""
    for _ in range(_OPENING_ATTEMPTS):
        open_files.close()
        with ranks.fail_at_next_collective(long_running=True):
            checkpoint = open_files.enter_context(Checkpoint.open(path, with_optimizer))
        save_id = "" if checkpoint.manifest is None else checkpoint.manifest.id
        is_one_save = ranks.reduce({"save": save_id}, agree_by_key)
        if is_one_save:
            return checkpoint
    raise CheckpointError(
        f"The ranks find different saves in {checkpoint.title}. Pass the same path on every rank. "
        "If each node has its own copy, copy the checkpoint again. Nothing was loaded."
    )


def check_plan(plan: LoadPlan, check_digests: bool, ranks: Ranks, allocate: Allocate | None = None) -> LoadPlan:
    """Collective. Join the plans of all ranks, and check the values that they would copy."""
    plan = join_plans(plan, [bool(check_digests), plan.is_strict], ranks)
    refuse_lost_parameters(plan)
    if allocate is not None:
        with ranks.fail_at_next_collective(long_running=True):
            plan = read_once(plan, allocate, ranks)
    check_values(plan, check_digests, ranks)
    return plan


def apply_load(plan: LoadPlan, ranks: Ranks) -> LoadResult:
    """Collective. The second half of `load`."""
    state, view, _ = plan.destination
    if plan.value_names:
        _try_values(plan, ranks)
    ignored_values = []
    with ranks.fail_together(long_running=True):
        _apply(plan, ranks)
        if plan.value_names:
            answers = module_values.ask_modules(plan.values, state, view)
            ignored_values = answers.changed + answers.not_taken
    with torch.inference_mode(False):  # or the next backward pass could not use what is gathered
        state.live.gather_again(frozenset(ranks.members))
    result = _result(plan)
    with ranks.fail_together():  # a warning may be set to raise
        if ranks.is_first:
            _warn_of_surprises(plan, result, ignored_values)
    return result


def _try_values(plan: LoadPlan, ranks: Ranks) -> None:
    """A module may refuse its extra state, so it is offered that before any weight changes.

    It gets it again after the weights, which is when `load_state_dict` would give it.
    """
    state, view, _ = plan.destination
    with module_values.undone_on_error(plan.values), ranks.fail_together(long_running=True):
        module_values.give_values(plan.values)
        answers = module_values.ask_modules(plan.values, state, view)
        not_taken = [key for key in answers.not_taken if key in plan.values.late]
        if not_taken and plan.is_strict:
            raise CheckpointError(
                f"The names in {plan.checkpoint.title} do not fit the model:"
                f"{bullets([f'unexpected: {name_list(not_taken)}'])}Pass strict=False to load the rest."
            )


@torch.no_grad()
def _apply(plan: LoadPlan, ranks: Ranks) -> None:
    """Nothing that can be foreseen fails from here on."""
    plan.destination.state.live.free_gathered()
    try:
        fields_by_name = copy_tensors(plan, ranks)
    except CheckpointError as error:  # a file or its storage has failed since the check
        raise CheckpointError(f"{error} The model is partly loaded, so load again before you use it.") from error
    module_values.give_values(plan.values)
    _mark_as_initialized(plan)
    if plan.checkpoint.manifest is not None and plan.checkpoint.manifest.trainable_only:
        weights = plan.destination.state.weights
        remember_trained(weights[name].refs[0] for name in plan.match.keys if name in weights)

    for schedule_update in plan.schedule_updates:
        schedule_update.apply()
    for group_update in plan.group_updates:  # what the checkpoint wins goes over what the schedule has set
        group_update.apply()
    for schedule_update in plan.schedule_updates:
        schedule_update.report_current_rates()
    for additions_update in plan.additions:  # last, as it replaces the groups
        additions_update.apply(fields_by_name)


def _mark_as_initialized(plan: LoadPlan) -> None:
    state = plan.destination.state
    live = state.live
    refs = live.parameters | live.buffers
    incomplete = {weight.refs[0].module for name, weight in state.weights.items() if name not in plan.match.keys}
    incomplete |= {ref.module for ref in live.buffers.values() if not ref.persistent}
    for module in {ref.module for ref in refs.values()} - incomplete:
        forget_materialized(module)


def _result(plan: LoadPlan) -> LoadResult:
    manifest = plan.checkpoint.manifest
    return LoadResult(
        missing=tuple(plan.missing),
        unexpected=tuple(plan.unexpected),
        fresh=() if plan.optimizer is None else tuple(plan.optimizer.fresh),
        dropped=() if plan.optimizer is None else tuple(plan.optimizer.dropped),
        options=tuple(plan.option_notes),
        extra={} if manifest is None else manifest.extra,
    )


def _warn_of_surprises(plan: LoadPlan, result: LoadResult, ignored_values: list[str]) -> None:
    if ignored_values:
        warn(
            f"After loading {plan.checkpoint.title}, the model's state dict has other values of "
            f"{name_list(ignored_values)}. "
            "If their modules need them, they must read them in set_extra_state or _load_from_state_dict."
        )
    if plan.lost_copies is not None:
        warn(f"In {plan.checkpoint.title}, {plan.lost_copies}. All get the lowest rank's.")
    left_as_they_were = module_values.missing_beside(plan.values, plan.match.keys)
    if left_as_they_were:
        warn(f"{plan.checkpoint.title} lacks {name_list(left_as_they_were)}, so they stay as they were.")
    for update in plan.additions:
        if update.is_missing:
            warn(f"{plan.checkpoint.title} lacks what the state_dict() of {update.title} adds, so that starts afresh.")
    manifest = plan.checkpoint.manifest
    if plan.optimizer is not None and manifest is not None and manifest.schedulers and not plan.schedule_updates:
        warn(
            f"{plan.checkpoint.title} was saved with a scheduler, and load was given none. "
            "Pass scheduler=, or the schedule starts again from step 0."
        )
    if result.options:
        warn(
            f"Options differ from those in {plan.checkpoint.title}:{bullets(result.options)}"
            "load's options= chooses the winner."
        )
