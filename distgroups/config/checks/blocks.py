"""What the optimizer and scheduler blocks would do to a plan."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

from distgroups.backends.optimizers.suitability import MUON_LABEL, deepspeed_gives_muon, needs_matrices
from distgroups.base.report import Finding, Severity
from distgroups.base.text import bullets, by_reason
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.checks.sections import ZERO, Config, Reader, section
from distgroups.config.plans import planned_rates
from distgroups.config.schedules import RATE_KEYS
from distgroups.planning import Plan, muon_choice
from distgroups.planning.options import is_rate
from distgroups.planning.plan import base_lr

_REGROUPING_OPTIMIZERS = ("muon", "muadam", "muadamw", "musgd")
# Trainer insists that these equal its arguments, and prepare_trainer compares those with the plan.
_HELD_TO_ARGUMENTS = {"optimizer.params.lr", "optimizer.params.weight_decay", "scheduler.params.warmup_max_lr"}
_USE_OURS = "Remove the optimizer block, and give prepare or WholeTensorOptimizer a maker for each label."


def check_blocks(config: Config, plan: Plan, reader: Reader) -> Iterator[Finding]:
    if section(config, "optimizer"):
        yield from _check_optimizer(config, reader)
        yield from _check_muon(config["optimizer"], plan)
    yield from _check_scheduler(section(config, "scheduler"), plan, reader)
    if reader is not Reader.BARE:
        for finding in _check_outranked(config, plan):
            if reader is Reader.PREPARE or _HELD_TO_ARGUMENTS.isdisjoint(finding.names):
                yield finding


def _check_muon(block: Config, plan: Plan) -> Iterator[Finding]:
    optimizer_type = str(block.get("type"))
    if optimizer_type.lower() == MUON_LABEL:
        chosen = {entry.name: deepspeed_gives_muon(entry.name, entry.shape) for entry in plan.catalog}
        differences = list(muon_choice.differences(plan.catalog, plan, chosen))
        if differences:
            severity: Severity = "error" if muon_choice.plans_muon(plan) else "warning"
            message = f"DeepSpeed's Muon chooses its tensors by name:{bullets(by_reason(differences))}{_USE_OURS}"
            yield Finding(ConfigCode.MUON_CHOICE.value, severity, message, tuple(one.name for one in differences))
    elif muon_choice.plans_muon(plan):
        text = f"is {optimizer_type}, which would step the tensors that are planned for Muon. {_USE_OURS}"
        yield ConfigCode.UNSUITED.finding("error", ["optimizer.type"], text)


def _check_optimizer(config: Config, reader: Reader) -> Iterator[Finding]:
    optimizer_type = str(config["optimizer"].get("type"))
    if optimizer_type.lower() in _REGROUPING_OPTIMIZERS:
        text = f"is {optimizer_type}, which makes groups of its own. Choose another, or remove the block."
        yield ConfigCode.OPTIMIZER_BLOCK.finding("error", ["optimizer.type"], text)
    elif needs_matrices(optimizer_type) and section(config, ZERO).get("stage"):
        text = f"is {optimizer_type}, which needs whole tensors, and ZeRO hands it flat shards. "
        text += "Remove the block, and pass its class to prepare or WholeTensorOptimizer."
        yield ConfigCode.OPTIMIZER_BLOCK.finding("error", ["optimizer.type"], text)
    elif reader is Reader.BARE:
        text = "keeps the groups only if deepspeed.initialize gets model_parameters=plan.groups(model)."
        yield ConfigCode.OPTIMIZER_BLOCK.finding("warning", ["optimizer"], text)


def _check_scheduler(scheduler: Config, plan: Plan, reader: Reader) -> Iterator[Finding]:
    rate_keys = RATE_KEYS.get(str(scheduler.get("type")))
    if rate_keys is None:
        return
    params = section(scheduler, "params")
    given = params.get(rate_keys.main)
    keys = [f"scheduler.params.{rate_keys.main}"]
    rates = planned_rates(plan)
    if isinstance(given, list):
        if not _are_in_proportion(given, rates):
            text = f"does not follow the plan's groups, which have {rates}."
            yield ConfigCode.FLATTENS_LR.finding("error", keys, text)
        return
    sets_one_rate = given is not None or (rate_keys.main not in params and rate_keys.has_default)
    plan_has_one_rate = len(set(rates)) == 1
    if reader is Reader.BARE and sets_one_rate and not plan_has_one_rate:
        text = "gives every group the same lr. Write a list with one for each group, or use WarmupCosineLR."
        yield ConfigCode.FLATTENS_LR.finding("error", keys, text)


def _check_outranked(config: Config, plan: Plan) -> Iterator[Finding]:
    optimizer_params = section(section(config, "optimizer"), "params")
    for option, planned in {**plan.defaults, "lr": base_lr(plan)}.items():
        yield from _outranked(f"optimizer.params.{option}", optimizer_params.get(option), planned)
    scheduler = section(config, "scheduler")
    rate_keys = RATE_KEYS.get(str(scheduler.get("type")))
    if rate_keys is not None and rate_keys.peak is not None:
        peak = section(scheduler, "params").get(rate_keys.peak)
        if is_rate(peak):
            yield from _outranked(f"scheduler.params.{rate_keys.peak}", peak, base_lr(plan))


def _outranked(key: str, given: Any, planned: Any) -> Iterator[Finding]:
    if isinstance(given, list):
        given = tuple(given)
    if given != planned and (is_rate(given) or isinstance(given, tuple)):
        text = f'is {given}, which is not used: the plan\'s {planned} is. Write "auto", or change the plan.'
        yield ConfigCode.OUTRANKED.finding("warning", [key], text)


def _are_in_proportion(peaks: list[Any], rates: list[float]) -> bool:
    if len(peaks) != len(rates) or not all(_is_finite_number(peak) for peak in peaks):
        return False
    top_peak = max(peaks)
    top_rate = max(rates)
    pairs = zip(peaks, rates, strict=True)
    return all(math.isclose(peak * top_rate, rate * top_peak, rel_tol=1e-6) for peak, rate in pairs)


def _is_finite_number(value: Any) -> bool:
    """`math.isfinite` would raise on an integer that is too large for a float."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max
