"""Stacks: the separate runs of blocks in a model, such as a vision tower's and a language model's.

They follow from the blocks' names and the entries' layers, and so are not stored.
"""

from __future__ import annotations

import itertools
import string
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from distgroups.catalog.entry import Entry, Registration


class Stack(NamedTuple):
    name: str  # the path to its list of blocks
    layers: range  # as `Entry.layer` counts them, through the whole model


def is_inside(name: str, path: str) -> bool:
    """Whether a dotted name has the path's segments in a row: "decoder" and "model.decoder" fit alike."""
    return f".{path}." in f".{name}."


def list_stacks(entries: Sequence[Entry], block_names: Iterable[str]) -> tuple[Stack, ...]:
    stack_of_block = {name: _stack_name(name) for name in block_names}
    layers = defaultdict(set)
    for entry in entries:
        for registration in entry.registrations:
            stack = _stack_of(registration, stack_of_block)
            if stack is not None and registration.layer is not None:
                layers[stack].add(registration.layer)
    stacks = [Stack(name, range(min(numbers), max(numbers) + 1)) for name, numbers in layers.items()]
    return tuple(sorted(stacks, key=lambda stack: stack.layers.start))


def with_stack_starts(entries: tuple[Entry, ...], block_names: Sequence[str]) -> tuple[Entry, ...]:
    """The entries, with each registration's `stack_start` filled in."""
    stack_of_block = {name: _stack_name(name) for name in block_names}
    if len(set(stack_of_block.values())) < 2:
        return entries
    stacks = list_stacks(entries, block_names)
    # A pipeline stage's first stack may begin at any layer, and keeps the numbers that it has in the whole model.
    starts: dict[str | None, int] = {
        stack.name: stack.layers.start for stack in stacks if stack.layers.start > stacks[0].layers.start
    }
    amended = []
    for entry in entries:
        registrations = tuple(
            one._replace(stack_start=starts.get(_stack_of(one, stack_of_block), 0)) for one in entry.registrations
        )
        amended.append(entry if registrations == entry.registrations else replace(entry, registrations=registrations))
    return tuple(amended)


def _stack_name(block_name: str) -> str:
    """The name up to its first index. Stages that are called layer1 and layer2 are one stack."""
    segments = itertools.takewhile(lambda segment: not segment.isdecimal(), block_name.split("."))
    return ".".join(segments).rstrip(string.digits)


def _stack_of(registration: Registration, stack_of_block: Mapping[str, str]) -> str | None:
    paths = itertools.accumulate(registration.name.split("."), lambda path, segment: f"{path}.{segment}")
    return next((stack_of_block[path] for path in paths if path in stack_of_block), None)
