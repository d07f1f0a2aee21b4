"""`prepare`: wrap the model, and build the optimizer and the scheduler in the order that the backend needs."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from distgroups import verification
from distgroups.backends.libraries import accelerate_internals
from distgroups.backends.optimizers.whole import LabelPart
from distgroups.base.errors import BackendError, ConfigError, PlanError
from distgroups.base.patches import Patches
from distgroups.base.report import Report
from distgroups.config.checks.sections import Reader
from distgroups.config.plans import require_plan
from distgroups.integrations import deepspeed_blocks, deepspeed_settings
from distgroups.integrations.fsdp_units import ties_in_one_unit
from distgroups.integrations.optimizers import Elementwise, Factory, build_optimizer
from distgroups.integrations.replaced_parameters import convert_for_transformer_engine
from distgroups.optim import WholeTensorOptimizer
from distgroups.planning import Plan
from distgroups.planning.options import LABEL
from distgroups.sharding.layout import Layout, resolve_layout

if TYPE_CHECKING:
    from accelerate import Accelerator

Makers = Mapping[Any, Any]  # by the plan's optimizer label, or one under None for all groups


class _Prepared(NamedTuple):
    """The optimizers and the schedulers are in the order of their makers."""

    model: nn.Module
    optimizers: list[Any]
    schedulers: list[Any]


def prepare(
    accelerator: Accelerator,
    model: nn.Module,
    plan: Plan,
    optimizer: Factory | Mapping[str, Factory] | None,
    scheduler: Factory | None = None,
    *,
    verify: bool = True,
    timeout: float | None = None,
    layout: Layout | None = None,
    ignore: str | Iterable[str] = (),
    warmup_steps: int | None = None,
    total_steps: int | None = None,
    elementwise: Elementwise = None,
) -> tuple[Any, ...]:
    """Return ``(model, optimizer)``, and the scheduler third if one was given, ready for `accelerator`.

    The scheduler advances once for each optimizer step, on any number of ranks; accelerate's own would
    advance once for each rank. Prepare data loaders with `accelerator.prepare` as usual.

    Args:
        optimizer: A class, or a function of the groups. For several optimizers, a dict of those by the
            plan's `optimizer` label; dicts of optimizers and of schedulers then come back.
            A DeepSpeed config's optimizer block takes its place, and it may then be None.
        elementwise: On shards, an optimizer that needs whole tensors runs inside a `WholeTensorOptimizer`, and so
            does one in a dict that is not known to be elementwise. True or False, or a dict of those, says otherwise.
        scheduler: A function of the optimizer. A DeepSpeed config's scheduler block takes its place.
        warmup_steps, total_steps: The optimizer steps that "auto" stands for in such a block.
        verify: Whether to run `distgroups.verify` before and after wrapping.
        timeout, layout, ignore: As for `distgroups.verify`.

    Example:
        >>> model, optimizer = dg.prepare(dg.create_accelerator(), model, plan, torch.optim.AdamW)
        >>> [group["name"] for group in optimizer.param_groups]
        ['default', 'no_decay']
    """
    require_plan(plan)
    makers: Makers = optimizer if isinstance(optimizer, Mapping) else {None: optimizer}
    _require_factories(accelerator, makers, scheduler)
    steps = deepspeed_blocks.Steps(warmup_steps, total_steps)
    ignored = verification.ignored_codes(ignore)
    verify_job = functools.partial(verification.verify, plan, timeout=timeout, layout=layout, ignore=ignored)

    if verify:  # not the values: DDP and DeepSpeed are about to broadcast them
        verify_job(model, values=False)
    convert_for_transformer_engine(accelerator, model, plan.catalog)
    if accelerator.state.deepspeed_plugin is not None:
        with Patches() as patches:
            prepared = _build_then_wrap(patches, accelerator, model, plan, makers, scheduler, steps, elementwise)
    else:
        prepared = _wrap_then_build(accelerator, model, plan, makers, scheduler, elementwise)
    for wrapper in prepared.schedulers:
        wrapper.split_batches = True  # to accelerate's wrapper this means: step once
    if verify:
        report = verify_job(prepared.model, prepared.optimizers, raise_on_error=False)
        verification.raise_or_warn(_allowing_for_a_load(report), resolve_layout(layout))

    optimizers = _shaped_like(optimizer, prepared.optimizers)
    if scheduler is None:
        return prepared.model, optimizers
    return prepared.model, optimizers, _shaped_like(optimizer, prepared.schedulers)


def _allowing_for_a_load(report: Report) -> Report:
    """Weights may be loaded after `prepare`, and until then the memory that `to_empty` gave them may hold NaN."""
    findings = [replace(one, severity="warning") if one.code == "not-finite" else one for one in report.findings]
    return replace(report, findings=tuple(findings))


def _require_factories(accelerator: Accelerator, makers: Makers, scheduler: Factory | None) -> None:
    factories = list(makers.values())
    if factories == [None] and "optimizer" in getattr(accelerator.state.deepspeed_plugin, "deepspeed_config", {}):
        factories = []
    if scheduler is not None:
        factories.append(scheduler)
    if not all(callable(factory) for factory in factories):
        raise ConfigError(
            "prepare builds the optimizer and the scheduler itself, since some backends need that done after wrapping. "
            "Pass torch.optim.AdamW, not an instance, and `lambda optimizer: ...` for the scheduler."
        )


def _build_then_wrap(
    patches: Patches,
    accelerator: Accelerator,
    model: nn.Module,
    plan: Plan,
    makers: Makers,
    scheduler: Factory | None,
    steps: deepspeed_blocks.Steps,
    elementwise: Elementwise,
) -> _Prepared:
    """DeepSpeed makes its engine from the model, the optimizer and the scheduler together."""
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if len(makers) > 1 and "optimizer" in config:
        raise BackendError("The DeepSpeed config's optimizer block makes one optimizer. For several, remove the block.")
    if accelerate_internals.drives_an_engine(accelerator):
        raise BackendError(
            "This accelerator already drives a DeepSpeed engine, and its backward would never step a second one. "
            "Call accelerator.free_memory() if you are done with the first model. "
            "To train both, make an accelerator for each."
        )
    deepspeed_settings.require_sound(config, plan, Reader.PREPARE)
    deepspeed_settings.keep_clipping_off(config, accelerator)
    deepspeed_settings.fill_in_micro_batch(config, accelerator)
    deepspeed_settings.fill_in_buffer_sizes(config, model, plan.catalog)
    if len(makers) > 1:
        optimizer = build_optimizer(makers, plan, model, elementwise=elementwise)
        deepspeed_settings.keep_optimizer(patches, config)
        return _one_engine_for_several(accelerator, model, plan, optimizer, list(makers), scheduler, steps)
    ((label, make),) = makers.items()
    if "optimizer" in config:  # it only lends the block its defaults
        optimizer = None if make is None else build_optimizer(make, plan, model, elementwise=True)
    else:
        optimizer = build_optimizer(make, plan, model, label, elementwise=elementwise, will_be_sharded=True)
        optimizer = deepspeed_settings.for_offload(optimizer, config, accelerator.device)
        deepspeed_settings.keep_optimizer(patches, config)
    if deepspeed_blocks.has_blocks(config):
        prepared = deepspeed_blocks.prepare_with_blocks(accelerator, model, plan, optimizer, scheduler, steps)
    else:
        prepared = accelerator.prepare(model, optimizer, *([] if scheduler is None else [scheduler(optimizer)]))
    engine, optimizer, *schedulers = prepared
    return _Prepared(engine, [optimizer], schedulers)


def _one_engine_for_several(
    accelerator: Accelerator,
    model: nn.Module,
    plan: Plan,
    whole: WholeTensorOptimizer,
    labels: list[str],
    scheduler: Factory | None,
    steps: deepspeed_blocks.Steps,
) -> _Prepared:
    """DeepSpeed runs one optimizer. The loop still gets an optimizer and a scheduler for each label."""
    from accelerate.utils import DeepSpeedOptimizerWrapper

    indices: dict[Any, list[int]] = {label: [] for label in labels}
    for index, param_group in enumerate(whole.param_groups):
        indices[param_group.get(LABEL)].append(index)
    unused = [label for label in labels if not indices[label]]
    if unused:
        raise PlanError(f"No planned parameter has optimizer={unused[0]!r}. Leave out its maker.")
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    if "scheduler" in config:
        engine, _, of_block = deepspeed_blocks.prepare_with_blocks(accelerator, model, plan, whole, scheduler, steps)
    else:
        engine, _ = accelerator.prepare(model, whole)
    parts = [LabelPart(whole, indices[label], engine.optimizer) for label in labels]
    schedulers = []
    if "scheduler" in config:  # the engine steps it, and the loop's calls do nothing
        schedulers = [of_block] * len(parts)
    elif scheduler is not None:
        schedulers = [accelerator.prepare_scheduler(scheduler(part)) for part in parts]
    return _Prepared(engine, [DeepSpeedOptimizerWrapper(part) for part in parts], schedulers)


def _wrap_then_build(
    accelerator: Accelerator,
    model: nn.Module,
    plan: Plan,
    makers: Makers,
    scheduler: Factory | None,
    elementwise: Elementwise,
) -> _Prepared:
    """Wrapping may replace the parameters, so the optimizers come after it."""
    fsdp_plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if fsdp_plugin is None:
        wrapped = accelerate_internals.wrap_alone(accelerator, model)
    else:
        with ties_in_one_unit(fsdp_plugin, model, plan.catalog):
            wrapped = accelerate_internals.wrap_alone(accelerator, model)
    optimizers = [
        build_optimizer(make, plan, wrapped.model, label, elementwise=elementwise) for label, make in makers.items()
    ]
    schedulers = [] if scheduler is None else [scheduler(optimizer) for optimizer in optimizers]
    for optimizer in optimizers:
        for hook in wrapped.step_hooks:
            optimizer.register_step_post_hook(hook)
    return _Prepared(
        wrapped.model,
        optimizers=[accelerator.prepare_optimizer(one) for one in optimizers],
        schedulers=[accelerator.prepare_scheduler(one) for one in schedulers],
    )


def _shaped_like(optimizer_argument: Any, built: list[Any]) -> Any:
    if isinstance(optimizer_argument, Mapping):
        return dict(zip(optimizer_argument, built, strict=True))
    return built[0]
