"""Which ranks hold each tensor of the whole model, and what to say where they differ without having declared it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from distgroups.base.errors import RankError
from distgroups.base.text import Problem, bullets, by_reason, listing, name_ranks, template
from distgroups.checkpoint.split.global_names import GlobalNames
from distgroups.checkpoint.state.job import State
from distgroups.sharding.pieces import dtype_name


class ModelShare(NamedTuple):
    """A share of the model, and the ranks that have it. They may each hold only a shard of its tensors."""

    ranks: list[int]
    model_hash: str  # of what must agree in an ordinary job
    stage: int | str | None
    part: Sequence[int] | None
    first_unnamed: str | None  # see `GlobalNames`
    shared: dict[str, list[str]]  # its names for each tie across ranks, by label


class Holding(NamedTuple):
    """Something that a rank holds, under its global name."""

    name: str
    spec: str | None  # its shape and dtype. None for what need not agree, such as a module's extra state.
    is_parameter: bool
    is_placed: bool  # other ranks of the stage need not have it
    is_shared: bool  # other stages may have it too


def list_holdings(state: State, names: GlobalNames) -> list[Holding]:
    shared = set(names.shared.values())
    holdings = []
    for name, weight in state.weights.items():
        spec = f"{dtype_name(weight.tensor.dtype)} {names.shape(name, weight.shape)}"
        is_placed = not names.changes_nothing and names.is_placed(name)
        holdings.append(Holding(names.of(name), spec, weight.is_parameter, is_placed, name in shared))
    others = [*(buffer.name for buffer in state.catalog.buffers if not buffer.persistent), *state.module_values]
    return holdings + [Holding(names.of(name), None, False, True, False) for name in others]


def group_shares(messages: Mapping[int, Sequence[Any]]) -> list[ModelShare]:
    """A reducer. Each rank sends a hash of all that it holds, and then the fields of a `ModelShare` but the first."""
    shares: dict[str, ModelShare] = {}
    for rank in sorted(messages):
        its_hash, *fields = messages[rank]
        shares.setdefault(its_hash, ModelShare([], *fields)).ranks.append(rank)
    return list(shares.values())


def find_holders(shares: Sequence[ModelShare], messages: Mapping[int, Any]) -> list[tuple[list[int], list[str]]]:
    """A reducer: the numbers of some shares, with the names that just those hold. Each share's first rank sends."""
    holdings: dict[str, dict[int, Holding]] = defaultdict(dict)
    for number, share in enumerate(shares):
        for fields in messages[share.ranks[0]]:
            holding = Holding(*fields)
            holdings[holding.name][number] = holding
    compared = {name: held for name, held in holdings.items() if all(one.spec for one in held.values())}
    _require_whole_stages(shares, compared)
    _require_one_stage_each(shares, compared)
    _require_same_specs(shares, compared)
    names_by_holders = defaultdict(list)
    for name, held in holdings.items():
        names_by_holders[tuple(held)].append(name)
    return [(list(numbers), names) for numbers, names in names_by_holders.items()]


_Holdings = Mapping[str, Mapping[int, Holding]]  # by name, and then by the number of the share


def _require_whole_stages(shares: Sequence[ModelShare], holdings: _Holdings) -> None:
    numbers_by_stage = defaultdict(set)
    for number, share in enumerate(shares):
        numbers_by_stage[share.stage].add(number)
    partly_held = {}
    for name, held in holdings.items():
        stages = {shares[number].stage for number, holding in held.items() if not holding.is_placed}
        if any(not numbers_by_stage[stage] <= held.keys() for stage in stages):
            partly_held[name] = tuple(held)
    if not partly_held:
        return
    where = {numbers: f"only on {_name_shares(shares, numbers)}" for numbers in set(partly_held.values())}
    problems = [Problem(name, where[numbers]) for name, numbers in partly_held.items()]
    remedy = "If they are pipeline stages, pass layout=distgroups.Layout(stage=...) with each rank's stage."
    if len(partly_held) < len(holdings):
        remedy += f" If they are experts, pass layout={local_layout(partly_held, holdings)}."
    raise _differ(shares, "The ranks have different tensors", problems, f"{remedy} Otherwise build one model on all.")


def _require_one_stage_each(shares: Sequence[ModelShare], holdings: _Holdings) -> None:
    """Buffers may repeat, as a table of positions does. A save compares their values."""
    problems = []
    for name, held in holdings.items():
        stages = list(dict.fromkeys(str(shares[number].stage) for number in held))
        if len(stages) > 1 and any(one.is_parameter and not one.is_shared for one in held.values()):
            problems.append(Problem(name, f"in the stages {listing(stages)}"))
    if problems:
        name = problems[0].name
        remedy = (
            "If they are different tensors, give each stage's modules their names in the whole model, "
            'as in Layout(stage=1, names={"layers.0": "layers.8"}). '
            f'If they are copies of one, declare it on each stage, as in Layout(stage=1, shared={{"tie": "{name}"}}).'
        )
        raise _differ(shares, "Several pipeline stages have parameters of one name", problems, remedy)


def _require_same_specs(shares: Sequence[ModelShare], holdings: _Holdings) -> None:
    problems = []
    for name, held in holdings.items():
        numbers_by_spec = defaultdict(list)
        for number, holding in held.items():
            numbers_by_spec[holding.spec].append(number)
        if len(numbers_by_spec) > 1:
            sides = [f"{spec} on {_name_shares(shares, numbers)}" for spec, numbers in numbers_by_spec.items()]
            problems.append(Problem(name, listing(sides, 3, "; ")))
    if problems:
        layout = local_layout([problem.name for problem in problems], holdings)
        remedy = f"Build one model on all. If each rank rightly has its own, pass layout={layout}."
        raise _differ(shares, "The ranks have different shapes or dtypes under one name", problems, remedy)


def _differ(shares: Sequence[ModelShare], what: str, problems: Iterable[Problem], remedy: str) -> RankError:
    majority = max(shares, key=lambda share: len(share.ranks))
    minority = sorted(rank for share in shares if share is not majority for rank in share.ranks)
    return RankError(f"{what}:{bullets(by_reason(problems))}{remedy}", tuple(minority))


def _name_shares(shares: Sequence[ModelShare], numbers: Iterable[int]) -> str:
    return name_ranks(rank for number in numbers for rank in shares[number].ranks)


def local_layout(names: Collection[str], all_names: Iterable[str]) -> str:
    """The source of a `Layout` that declares `names` local, with the shortest globs that leave the others out."""
    chosen = set(names)
    taken = {glob for name in all_names if name not in chosen for glob in _globs_for(name)}
    globs = dict.fromkeys(next((glob for glob in _globs_for(name) if glob not in taken), name) for name in names)
    arguments = listing([f'"{glob}"' for glob in globs], 8)
    return f"distgroups.Layout(local=distgroups.where({arguments}))"


def _globs_for(name: str) -> list[str]:
    """Ever narrower ones that match it."""
    *modules, _ = template(name).split(".")
    paths = itertools.accumulate(modules, lambda path, segment: f"{path}.{segment}")
    return [*(f"{path}.*" for path in paths), template(name)]
