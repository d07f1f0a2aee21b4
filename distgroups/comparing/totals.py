"""Make one record of the ranks' parts. No rank ever holds it: they leave files, and the command joins those.

Sketches are added up by an all-reduce for each few hundred tensors, and the first rank writes the sums as they come.
Each rank writes down its own batches. Of ranks that have the same tensors, only the first describes them.
"""

from __future__ import annotations

import dataclasses
import json
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from distgroups.base.collector import gc_paused
from distgroups.comparing import record_file
from distgroups.comparing.record import MAX_PASSES, Record, Step, Tensor
from distgroups.comparing.settings import read_json, write_json
from distgroups.comparing.terms import NUMBER, ROW, Group, Terms, quantities_in
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash

_ROWS_AT_ONCE = 256  # 2.5 MB
_SUMS = "sums"  # rows as in `Terms`: step after step, with one for each name
_CONTENTS = "contents.json"  # it is written last
_FIELDS_OF = operator.attrgetter(*(field.name for field in dataclasses.fields(Tensor)))  # `astuple` would copy each


class _Contents(NamedTuple):
    names: list[str]  # of the tensors of all ranks
    ranks: list[int]
    describers: list[int]


def leave_part(folder: Path, own: Record, terms: Terms, ranks: Ranks, device: torch.device | None = None) -> None:
    """Collective. The ranks have taken the same steps, and may hold other tensors, as a pipeline's stages do.

    The steps of `own` have no tensors: those are in `terms`. NCCL needs this rank's `device`, unless the script has
    set it.
    """
    describers = ranks.reduce(_outline(own, terms), _first_with_each_value)
    names = terms.names
    if len(describers) > 1:
        names = ranks.reduce(names if ranks.rank in describers else [], _union_in_order)
    with ranks.fail_together():
        folder.mkdir(exist_ok=True)
        record_file.write(dataclasses.replace(own, tensors={}), folder / f"{ranks.rank}.record")
        if ranks.rank in describers:
            described = ([name, *_FIELDS_OF(tensor)] for name, tensor in own.tensors.items())
            _write_lines(folder / f"{ranks.rank}.tensors", described)
            _write_lines(folder / f"{ranks.rank}.groups", terms.groups())
    sums = (ranks.all_reduce_floats(rows, device) for rows in _own_rows(terms, len(own.steps), names))
    if ranks.is_first:
        with (folder / _SUMS).open("xb") as file:
            file.writelines(rows.data for rows in sums)
        write_json(folder / _CONTENTS, _Contents(names, ranks.members, describers))
    else:
        for _ in sums:
            pass
    ranks.barrier()  # the run may be ended as soon as one rank returns


def has_all_parts(folder: Path) -> bool:
    return (folder / _CONTENTS).exists()


@gc_paused()
def join_parts(folder: Path) -> Record:
    """Where ranks differ in what they say of one thing, the first counts."""
    contents = _Contents(*read_json(folder / _CONTENTS))
    whole = _joined([record_file.read(folder / f"{rank}.record") for rank in contents.ranks])
    for step, name, row in _summed_rows(folder, whole.steps, contents.names):
        for quantity, values in quantities_in(row):
            if quantity == "buffer":
                step.buffers[name] = values
            else:
                setattr(step.tensor(name), quantity, values)
    for rank in contents.describers:
        for name, shape, *others in _read_lines(folder / f"{rank}.tensors"):
            whole.tensors.setdefault(name, Tensor(tuple(shape), *others))
        for step, groups in zip(whole.steps, _read_lines(folder / f"{rank}.groups"), strict=True):
            for fields in groups:
                _add_options(step, Group(*fields))
    return whole


def _outline(own: Record, terms: Terms) -> str:
    """The same on ranks that have the same tensors in the same order, and step the same of them."""
    stepped = [short_hash([group.names for group in groups]) for groups in terms.groups()]
    return short_hash([short_hash(terms.names), short_hash(list(own.tensors)), stepped])


def _own_rows(terms: Terms, steps: int, names: list[str]) -> Iterator[np.ndarray]:
    for step_index in range(steps):
        for start in range(0, len(names), _ROWS_AT_ONCE):
            yield terms.rows(step_index, names[start : start + _ROWS_AT_ONCE])


def _first_with_each_value(values: dict[int, str]) -> list[int]:
    first: dict[str, int] = {}
    for rank in sorted(values):
        first.setdefault(values[rank], rank)
    return list(first.values())


def _union_in_order(names: dict[int, list[str]]) -> list[str]:
    return _union(names[rank] for rank in sorted(names))


def _union(lists: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _joined(parts: list[Record]) -> Record:
    return dataclasses.replace(
        parts[0],
        steps=[_joined_step(steps) for steps in zip(*(part.steps for part in parts), strict=True)],
        lines={place: line for part in reversed(parts) for place, line in part.lines.items()},
        batch_dependence=_union(part.batch_dependence for part in parts),
        not_compared=_union(part.not_compared for part in parts),
        unseen=_union(part.unseen for part in parts),
        backends=tuple(_union(part.backends for part in parts)),
    )


def _joined_step(parts: tuple[Step, ...]) -> Step:
    batches = [batch for part in parts for batch in part.batches]
    if len(batches) > MAX_PASSES:
        batches = [dataclasses.replace(batch, gradient=None) for batch in batches]
    random = [state for part in parts for state in part.random]
    return Step(parts[0].number, batches=batches, random=random, is_skipped=any(part.is_skipped for part in parts))


def _summed_rows(folder: Path, steps: list[Step], names: list[str]) -> Iterator[tuple[Step, str, np.ndarray]]:
    with (folder / _SUMS).open("rb") as file:
        for step in steps:
            for name in names:
                yield step, name, np.frombuffer(file.read(ROW * NUMBER.itemsize), NUMBER)


def _add_options(step: Step, group: Group) -> None:
    for tensor in map(step.tensor, group.names):
        if not tensor.options:
            tensor.options, tensor.applied_lr = group.options, group.applied_lr


def _write_lines(path: Path, values: Iterable[Any]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(value) + "\n" for value in values)


def _read_lines(path: Path) -> Iterator[Any]:
    with path.open() as file:
        yield from map(json.loads, file)
