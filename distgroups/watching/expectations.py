"""Work out what a script meant: its model's catalog, and its optimizer's groups as the plan."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter, open_optimizers
from distgroups.backends.hooks.tie_log import TieLog
from distgroups.backends.libraries.torch_internals import LooseTensors
from distgroups.catalog import Catalog, Entry, changes
from distgroups.planning import Plan, where
from distgroups.planning.options import is_rate
from distgroups.verification.checks.members import PARAM_MISSING
from distgroups.verification.training.auditor import Expectation
from distgroups.verification.training.history import BuiltGroup, History
from distgroups.watching import leniency
from distgroups.watching.models import FoundModel, find_model


@dataclasses.dataclass
class _Known:
    """What has been worked out for one optimizer."""

    model: FoundModel
    catalog: Catalog | None = None
    options: Mapping[str, Mapping[str, float]] | None = None  # that `plan` was made from, by name
    plan: Plan | None = None


class Expectations:
    def __init__(self, ties: TieLog) -> None:
        self.given_plan: Plan | None = None
        self.given_plan_was_used = False
        self._ties = ties
        self._known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()

    def expectation_for(self, history: History, histories: Sequence[History]) -> Expectation | None:
        optimizer = history.optimizer()
        if optimizer not in self._known or not self._known[optimizer].model.is_current(history.params()):
            self._known[optimizer] = _Known(find_model(history.params(), history.live_engine()))
        known = self._known[optimizer]
        model = known.model.module()
        if model is None:
            if history.step == 0:  # it may be a part of another optimizer, with copies of its own
                return None
            model = LooseTensors(history.params())
        live = LiveModel(model)
        expect = functools.partial(
            Expectation, model, lines=self._ties.lines_in(live), replaced_names=self._ties.replaced_names(live)
        )
        if self.given_plan is not None and _is_mostly_about(self.given_plan, live):
            self.given_plan_was_used = True
            return expect(self.given_plan, _optimizers_of(live, history, histories))

        if known.catalog is None or _is_stale(known.catalog, live):
            known.catalog = self._catalog(model, live)
            known.options = None
        (adapter,) = open_optimizers(live, optimizer)
        built = _as_built(history, adapter)
        options = _planned_options(known.catalog, live, adapter, built, histories)
        if options != known.options:
            known.options = options
            known.plan = _plan(known.catalog, options)
        silent = leniency.silent_codes(built, history.step)
        if known.plan is None:  # all of its tensors are frozen, and those that train are other optimizers'
            silent |= {PARAM_MISSING.name}
        return expect(known.plan or known.catalog, [optimizer], silent, leniency.REWORDED)

    def _catalog(self, model: nn.Module, live: LiveModel) -> Catalog:
        """As it would have been before wrapping: a tie that has been broken since is one entry again."""
        catalog = Catalog.of(model)
        entries = {entry.name: entry for entry in catalog}
        positions = {name: position for position, name in enumerate(entries)}
        for tie in self._ties.ties_in(live):
            first, *others = sorted({catalog[alias].name for alias in tie}, key=lambda name: positions[name])
            for other in others:
                if entries[other].shape == entries[first].shape:
                    entries[first] = _joined(entries[first], entries.pop(other))
        return dataclasses.replace(catalog, entries=tuple(entries.values()))


def _joined(first: Entry, second: Entry) -> Entry:
    return dataclasses.replace(first, registrations=first.registrations + second.registrations)


def _is_stale(catalog: Catalog, live: LiveModel) -> bool:
    return any(not change.untied for change in changes.since(catalog.entries, catalog.buffers, live))


def _is_mostly_about(plan: Plan, live: LiveModel) -> bool:
    """A model that has changed a little is stale, and must be reported. Another model is not the plan's."""
    return sum(entry.name in live.parameters for entry in plan.catalog) * 2 > len(plan.catalog)


def _optimizers_of(live: LiveModel, history: History, histories: Sequence[History]) -> list[Any]:
    """This one, and the others that share the model with it. One that holds its tensors too has been replaced."""
    model_ids = {id(ref.tensor) for ref in live.parameters.values()}
    own_ids = set(map(id, history.params()))
    found = [history.optimizer()]
    for other in histories:
        ids = set(map(id, other.params()))
        if ids & model_ids and not ids & own_ids:
            found.append(other.optimizer())
    return found


def _as_built(history: History, adapter: OptimizerAdapter) -> list[BuiltGroup] | None:
    """One for each of the optimizer's groups. None if they no longer say what the script means."""
    built = history.built
    if len(built) != len(adapter.param_groups):
        built = [group for group in built if group.size]  # DeepSpeed drops the empty ones
    if history.grew_late or len(built) != len(adapter.param_groups) or not all(is_rate(one.lr) for one in built):
        return None
    return built


def _planned_options(
    catalog: Catalog,
    live: LiveModel,
    adapter: OptimizerAdapter,
    built: list[BuiltGroup] | None,
    histories: Sequence[History],
) -> dict[str, dict[str, float]]:
    """By name, for the optimizer's tensors, and for any that get gradients and are in no optimizer at all."""
    splits_decay = built is not None and any(group.weight_decay for group in built)
    by_group = []
    for index in range(len(adapter.param_groups)):
        options = {"lr": 1.0 if built is None else built[index].lr or 0.0}
        if built is not None and splits_decay and built[index].weight_decay == 0:
            options["weight_decay"] = 0.0  # other values may be scheduled by hand
        by_group.append(options)
    by_param = {id(held.param): by_group[held.group_index] for held in adapter.params}
    others = [one for one in histories if one.optimizer() is not adapter.group_owner]
    in_others = {id(param) for other in others for param in other.params()}

    planned = {}
    for entry in catalog:
        param = live.parameters[entry.name].tensor
        if not entry.trainable:
            continue
        if id(param) in by_param:
            planned[entry.name] = by_param[id(param)]
        elif param.grad is not None and id(param) not in in_others:
            planned[entry.name] = {"lr": 0.0}
    return planned


def _plan(catalog: Catalog, options: Mapping[str, Mapping[str, float]]) -> Plan | None:
    if not options:
        return None
    rules = [where(test=lambda entry: entry.name in options).set(lr=lambda entry: options[entry.name]["lr"])]
    if any("weight_decay" in one for one in options.values()):
        rules.append(where(test=lambda entry: "weight_decay" in options.get(entry.name, ())).set(weight_decay=0.0))
    if any(entry.trainable and entry.name not in options for entry in catalog):
        rules.append(where(test=lambda entry: entry.name not in options).exclude())
    return Plan(catalog, *rules)
