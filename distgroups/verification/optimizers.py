"""What one rank can see wrong with its live optimizers."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from distgroups._pieces import Piece, as_bytes
from distgroups._text import value as show
from distgroups.backends import LiveModel, LiveOptimizer, conventions
from distgroups.catalog import Catalog
from distgroups.planning import Plan
from distgroups.planning.options import LABEL
from distgroups.verification.codes import Fault

_BLOCK = 1 << 21
Names = Mapping[int, str]  # canonical names by the id of the live parameter


def check_members(
    catalog: Catalog, plan: Plan | None, names: Names, optimizers: list[LiveOptimizer]
) -> Iterator[Fault]:
    held = Counter(names.get(id(slot.param)) for optimizer in optimizers for slot in optimizer.slots)
    for entry in catalog:
        wanted = entry.trainable if plan is None else plan.group_of(entry.name) is not None
        if wanted and not held[entry.name]:
            yield Fault("param-missing", (entry.name,))
        elif wanted and held[entry.name] > 1:
            yield Fault("param-duplicated", (entry.name,))
        elif entry.trainable and not wanted and held[entry.name]:
            yield Fault("param-excluded", (entry.name,))
    for optimizer in optimizers:
        for index, slots in itertools.groupby(optimizer.slots, lambda slot: slot.group):
            labels = optimizer.groups[index].get("param_names", ())
            for at, slot in enumerate(slots):
                if id(slot.param) not in names:
                    known = not optimizer.flat and at < len(labels)
                    yield Fault(
                        "optimizer-stale",
                        (labels[at],) if known else (),
                        f"in group {_title(optimizer, index)}",
                    )


def check_excluded(plan: Plan, live: LiveModel) -> Iterator[Fault]:
    for entry in plan.catalog:
        if (
            entry.trainable
            and plan.group_of(entry.name) is None
            and live.parameters[entry.name].tensor.grad is not None
        ):
            yield Fault("excluded-gradient", (entry.name,))


def check_suitability(live: LiveModel, names: Names, optimizer: LiveOptimizer) -> Iterator[Fault]:
    kind = type(optimizer.inner)
    needs_matrices = conventions.needs_matrices(kind)
    families = defaultdict(set)
    slots = [slot for slot in optimizer.slots if id(slot.param) in names]
    for slot in slots:
        families[slot.group].add(live.family(slot.param)[1])
    for slot in slots:
        group = optimizer.groups[slot.group]
        # On an accelerator, torch chooses foreach kernels unless told not to.
        batched = (
            group.get("fused") or group.get("foreach") or (group.get("foreach", 0) is None and not slot.key.is_cpu)
        )
        if needs_matrices and (optimizer.flat or live.is_flat(slot.param)):
            yield Fault("optimizer-unsuited", (names[id(slot.param)],), f"{kind.__name__} is given flat shards")
        elif batched and len(families[slot.group]) > 1 and live.backend(slot.param)[:4] != "zero":
            mixed = f"group {_title(optimizer, slot.group)} mixes Tensors and DTensors, or meshes"
            yield Fault("optimizer-unsuited", (names[id(slot.param)],), mixed)


def _title(optimizer: LiveOptimizer, index: int) -> str:
    return str(optimizer.groups[index].get("group_id", index))


class _Rate(NamedTuple):
    planned: float
    live: float
    initial: float | None  # what a torch scheduler started from


def check_options(plan: Plan, names: Names, optimizers: list[LiveOptimizer]) -> Iterator[Fault]:
    ids = {group.id for group in plan.layout}
    known = {LABEL}.union(*(optimizer.inner.defaults for optimizer in optimizers))
    for optimizer in optimizers:
        is_muon = "muon" in type(optimizer.inner).__name__.lower()
        options = [optimizer.options(index) for index in range(len(optimizer.groups))]
        rates: dict[_Rate, list[str]] = defaultdict(list)
        for slot in optimizer.slots:
            name = names.get(id(slot.param))
            if name is None or (planned := plan.group_of(name)) is None:
                continue
            live = options[slot.group]
            live_id = str(live.get("group_id")).partition("@")[0]
            if live_id in ids and live_id != planned.id:
                yield Fault("wrong-group", (name,), f"in {live_id}, planned for {planned.id}")
                continue
            if planned.options.get(LABEL) == "muon" and not is_muon:
                yield Fault("wrong-group", (name,), f"in {type(optimizer.inner).__name__}, planned for Muon")
            for option, value in planned.options.items():
                if option not in known:
                    yield Fault("option-unused", (name,), option)
                elif option not in ("lr", LABEL) and not _close(live.get(option), value):
                    yield Fault(
                        "option-differs",
                        (name,),
                        f"{option} is {show(live.get(option))}, planned {show(value)}",
                    )
            rates[_Rate(planned.options["lr"], live.get("lr") or 0.0, live.get("initial_lr"))].append(name)
        yield from _check_rates(rates)


def _close(first: Any, second: Any) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # an lr may be kept in a float32 tensor
    return first == second


def _strays(values: dict[_Rate, float], sizes: Mapping[_Rate, list[str]]) -> list[_Rate]:
    """The rates that do not follow the factor, from planned to `values`, that most tensors have."""
    votes = Counter[float]()
    for rate, value in values.items():
        if rate.planned:
            votes[float(f"{value / rate.planned:.8g}")] += len(sizes[rate])
    factor = 1.0 if 1.0 in votes or not votes else votes.most_common(1)[0][0]
    return [rate for rate, value in values.items() if not _close(float(value), factor * rate.planned)]


def _check_rates(rates: dict[_Rate, list[str]]) -> Iterator[Fault]:
    values = {rate: rate.live for rate in rates}
    initial = {rate: rate.initial for rate in rates if rate.initial is not None}
    scheduled, label = len(initial) == len(rates), "lr"
    if scheduled and _strays(initial, rates):  # visible even while a warm-up is at 0
        values, scheduled, label = initial, False, "initial_lr"
    strays = _strays(values, rates)
    if not strays:
        return
    flat = all(_close(float(value), float(values[strays[0]])) for value in values.values())
    code = "lr-flattened" if flat else "lr-differs"
    if scheduled and _looks_like_a_floor(sorted(rates, key=lambda rate: rate[:2]), flat):
        code = "lr-bent"
    for rate in rates if flat else strays:
        yield from (
            Fault(code, (name,), f"{label} is {show(values[rate])}, planned {show(rate.planned)}")
            for name in rates[rate]
        )


def _looks_like_a_floor(rates: list[_Rate], flat: bool) -> bool:
    """A floor keeps the order of the rates and lifts the small ones most. Once reached, it lies below all."""
    if flat:
        return any(rate.planned for rate in rates) and rates[0].live < min(
            rate.planned for rate in rates if rate.planned
        ) * (1 - 1e-6)
    return all(
        _close(low.live, high.live)
        or (
            low.planned < high.planned
            and low.live <= high.live
            and high.live * low.planned <= low.live * high.planned * (1 + 1e-6)
        )
        for low, high in itertools.pairwise(rates)
    )


def check_masters(live: LiveModel, names: Names, optimizer: LiveOptimizer) -> Iterator[Fault]:
    for slot in optimizer.slots:
        if id(slot.param) in names and (master := slot.master) is not None:
            weight = live.piece(slot.param)
            data = weight.data if weight.region == master.region else master.region.cut(weight.data)
            pairs = zip(master.blocks(_BLOCK), Piece(master.region, data).blocks(_BLOCK), strict=True)
            if not all(torch.equal(as_bytes(a.data.to(b.data)), as_bytes(b.data)) for a, b in pairs):
                yield Fault("master-differs", (names[id(slot.param)],))
