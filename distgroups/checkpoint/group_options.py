"""On resuming: whose options each group gets, and where the scheduler stands."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch

from distgroups._errors import CheckpointError
from distgroups._text import value as show
from distgroups.catalog.entry import freeze
from distgroups.checkpoint.optimizer_state import Named
from distgroups.planning import Plan
from distgroups.planning.options import BOOKKEEPING, LABEL

Winner = Literal["auto", "checkpoint", "optimizer"]
# These say how this process computes, not what; or belong to the optimizer's class.
_NOT_CARRIED = BOOKKEEPING | {
    LABEL,
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
}
_WITH_LR = ("lr", "initial_lr", "max_lr", "min_lr")


class Decision(NamedTuple):
    group: dict[str, Any]
    restore: dict[str, Any]
    notes: list[str]


def decide(
    manifest: Mapping[str, Any],
    slots: Named,
    saved_as: Mapping[str, str],
    plan: Plan | None,
    winner: Winner,
) -> list[Decision]:
    """By default the checkpoint's current values are restored, but for those that the plan has since changed."""
    saved = {name: group["options"] for group in freeze(manifest["optimizer"]["groups"]) for name in group["names"]}
    old_plan = freeze((manifest["plan"] or {}).get("groups", ()))
    planned = {name: group["options"] for group in old_plan for name in group["names"]}
    members: dict[tuple[int, int], Named] = defaultdict(list)
    for name, optimizer, slot in slots:
        if saved_as.get(name) in saved:
            members[id(optimizer), slot.group].append((name, optimizer, slot))
    decisions = []
    for some in members.values():
        _, optimizer, slot = some[0]
        live = optimizer.options(slot.group)
        olds = [saved[saved_as[name]] for name, _, _ in some]
        changed = {key for key in olds[0] if len({old.get(key) for old in olds}) > 1} - _NOT_CARRIED
        if winner == "checkpoint" and changed:
            raise CheckpointError(
                f"The members of group {live.get('group_id', slot.group)} were saved with different "
                f'{", ".join(sorted(changed))}, so options="checkpoint" has no one value to give it. Use "auto".'
            )
        if winner == "optimizer":
            changed = set(olds[0])
        elif winner == "auto":
            for name, _, _ in some if plan is not None and old_plan else ():
                was, now = planned.get(saved_as[name], {}), plan.options(name)  # type: ignore[union-attr]
                changed |= {key for key in {*was, *now} if was.get(key) != now.get(key)}
            if "initial_lr" in olds[0] and olds[0]["initial_lr"] != live.get("initial_lr", live["lr"]):
                changed.add("lr")
        restore, notes = _sort_out(live, olds, changed)
        title = live.get("group_id", f"group {slot.group}")
        decisions.append(Decision(optimizer.groups[slot.group], restore, [f"{title}: {note}" for note in notes]))
    return decisions


def _sort_out(
    live: Mapping[str, Any], olds: list[Mapping[str, Any]], changed: set[str]
) -> tuple[dict[str, Any], list[str]]:
    restore, notes = {}, []
    scheduled = "initial_lr" in olds[0]
    kept = changed | set(_WITH_LR) if not changed.isdisjoint(_WITH_LR) else changed
    for key in olds[0]:
        if key in _NOT_CARRIED or (key not in live and key not in (*_WITH_LR, "step")):
            continue
        if key not in kept:
            restore[key] = olds[0][key]
        # Under a scheduler the current lr is expected to differ; what matters is where it started.
        now = live.get("initial_lr", live["lr"]) if key == "initial_lr" else live.get(key)
        was = dict.fromkeys(old.get(key) for old in olds)
        if list(was) != [now] and now is not None and not (key == "lr" and scheduled):
            theirs = " and ".join(map(show, was))
            won = f"this run's {show(now)} won over the checkpoint's {theirs}"
            notes.append(
                f"{key}: " + (won if key in kept else f"the checkpoint's {theirs} won over this run's {show(now)}")
            )
    return restore, notes


def restore_options(decision: Decision) -> None:
    for key, value in decision.restore.items():
        if isinstance(decision.group.get(key), torch.Tensor):
            decision.group[key].fill_(value)
        else:
            decision.group[key] = value


def schedulers_of(scheduler: Any) -> list[Any]:
    """One scheduler, or a list or dict of them, without accelerate's wrappers."""
    several = list(scheduler.values()) if isinstance(scheduler, Mapping) else scheduler
    several = several if isinstance(several, list | tuple) else [] if several is None else [several]
    return [getattr(one, "scheduler", one) for one in several]


def position(scheduler: Any) -> int:
    """How many times a scheduler has been stepped."""
    counter = getattr(scheduler, "last_epoch", getattr(scheduler, "last_batch_iteration", None))
    if not isinstance(counter, int) or isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise CheckpointError(
            f"A {type(scheduler).__name__} cannot be resumed by counting its steps. Leave scheduler= out, and carry "
            "what it needs in extra=."
        )
    return counter


def check_schedulers(schedulers: list[Any], positions: list[int]) -> None:
    if schedulers and len(schedulers) != len(positions):
        raise CheckpointError(
            f"The checkpoint was saved with {len(positions)} schedulers, not {len(schedulers)}. Pass the same "
            "to save and load."
        )
    for scheduler, target in zip(schedulers, positions, strict=False):
        if position(scheduler) > target:
            raise CheckpointError(f"The scheduler is already past the checkpoint's step {target}. Build a new one.")


def replay(schedulers: list[Any], positions: list[int]) -> None:
    """Step forward instead of loading state, whose lists go by position and would not survive regrouping."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
        for scheduler, target in zip(schedulers, positions, strict=False):
            for _ in range(target - position(scheduler)):
                scheduler.step()
