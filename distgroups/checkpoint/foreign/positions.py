"""Name the parameters of an optimizer that knows them only by their positions in its groups."""

from __future__ import annotations

import fnmatch
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from distgroups.backends import LiveModel
from distgroups.base.errors import CheckpointError, require
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, Entry
from distgroups.checkpoint.foreign.contents import Request
from distgroups.sharding.pieces import Shape

NameGroups = list[list[str]]


class StoredGroup(NamedTuple):
    """What the state shows of one group's members."""

    shapes: Sequence[Shape | None] | None = None  # None for a member whose state does not show its shape
    numel: int | None = None  # of all together, if they were flattened into one
    weight_decay: Any = None
    has_state: bool = True


class Positions(NamedTuple):
    request: Request
    is_trainers: bool = False
    drops_empty_groups: bool = False  # as DeepSpeed does

    def names(self, stored_groups: Sequence[StoredGroup], title: str) -> NameGroups:
        """Those that the caller gives, those that Trainer is known to make, or the only ones that fit the shapes."""
        model, catalog = self.request.model, self.request.catalog
        if self.request.members:
            return [list(names) for names in self.request.members]
        if model is None or catalog is None:
            example = "the checkpoint's folder, which has its config" if self.is_trainers else "package.module:function"
            raise CheckpointError(
                f"The optimizer in {title} knows its parameters only by position. "
                f"Pass --model to name them, as with {example}. Or pass --no-optimizer for the weights alone."
            )
        if self.request.groups:
            return self._as_given(catalog, stored_groups, title)
        if self.is_trainers:
            grouping = self._as_trainer_does(model, catalog, stored_groups)
            if grouping is not None:
                return grouping
        grouping = _fitting(["*"], catalog, stored_groups)
        if grouping is None:
            raise CheckpointError(
                f"The optimizer in {title} has no names, and the shapes in its {len(stored_groups)} groups do not "
                "single out the parameters of this model. Name each group's members in order, as in "
                "--group 'body.*' --group 'head.*'. --model must build and freeze the model as in training. "
                "If there are several optimizers, --optimizer-key chooses among them. Or pass --no-optimizer."
            )
        _refuse_doubtful(grouping, stored_groups, catalog, title)
        return grouping

    def _as_given(self, catalog: Catalog, stored_groups: Sequence[StoredGroup], title: str) -> NameGroups:
        grouping = _fitting(self.request.groups, catalog, stored_groups)
        if grouping is not None:
            return grouping
        trainable = _matching(self.request.groups, [entry for entry in catalog if entry.trainable])
        saved = ["?" if one.shapes is None else str(len(one.shapes)) for one in stored_groups]
        raise CheckpointError(
            f"--group does not fit the shapes of the optimizer in {title}. Its groups have {', '.join(saved)} "
            f"members, and the patterns match {', '.join(str(len(names)) for names in trainable)}. "
            "Pass one --group for each, with the members in the optimizer's order."
        )

    def _as_trainer_does(
        self, model: nn.Module, catalog: Catalog, stored_groups: Sequence[StoredGroup]
    ) -> NameGroups | None:
        """None unless it looks like `Trainer.create_optimizer`'s: those shapes, and no decay of the second group."""
        find_decayed = require("transformers").Trainer.get_decay_parameter_names
        decayed, rest = trainers_groups(model, catalog, lambda model: find_decayed(None, model))
        grouping = [names for names in (decayed, rest) if names or not self.drops_empty_groups]
        if not _fits(grouping, stored_groups, catalog) or (rest and stored_groups[-1].weight_decay):
            return None
        return grouping


def _matching(groups: Sequence[str], entries: Sequence[Entry]) -> NameGroups:
    """A parameter goes to the first pattern that matches any of its names."""
    left = {entry.name: entry.aliases for entry in entries}
    grouping: NameGroups = []
    for group in groups:
        grouping.append([])
        for pattern in map(str.strip, group.split(",")):
            for name in [name for name, aliases in left.items() if fnmatch.filter(aliases, pattern)]:
                grouping[-1].append(name)
                del left[name]
    return grouping


def _fitting(groups: Sequence[str], catalog: Catalog, stored_groups: Sequence[StoredGroup]) -> NameGroups | None:
    """What the patterns match of the trainable parameters or of all, if it fits every shape."""
    shapes = [set(stored_group.shapes or ()) - {None} for stored_group in stored_groups]
    shapes_tell_groups = len(shapes) > 1 and sum(map(len, shapes)) == len(set().union(*shapes))
    for entries in ([entry for entry in catalog if entry.trainable], list(catalog)):
        grouping = _matching(groups, entries)
        if len(grouping) == 1 and shapes_tell_groups:
            grouping = [[name for name in grouping[0] if catalog[name].shape in some] for some in shapes]
        if _fits(grouping, stored_groups, catalog):
            return grouping
    return None


def _refuse_doubtful(grouping: NameGroups, stored_groups: Sequence[StoredGroup], catalog: Catalog, title: str) -> None:
    """Members would fit in each other's place if they have one shape, or if the state shows neither's."""
    doubtful: list[str] = []
    for names, stored_group in zip(grouping, stored_groups, strict=True):
        if stored_group.has_state:
            shown = stored_group.shapes or [None] * len(names)
            counts = Counter(catalog[name].shape for name in names)
            unshown = shown.count(None)
            for name, shape in zip(names, shown, strict=True):
                if counts[catalog[name].shape] > 1 or (shape is None and unshown > 1):
                    doubtful.append(name)
    if doubtful:
        raise CheckpointError(
            f"The optimizer in {title} has no names, and shapes do not tell {name_list(doubtful)} apart. "
            "If it was given them in the order of model.parameters(), pass --group '*'. "
            "Otherwise pass its order, as in --group 'head.*,body.*'. Or pass --no-optimizer."
        )


def trainers_groups(model: nn.Module, catalog: Catalog, find_decayed: Callable[[nn.Module], list[str]]) -> NameGroups:
    """The two groups that Trainer makes when it has no plan: what is decayed, and the rest."""
    decayed_names = set(find_decayed(model))
    decayed_ids = {id(param) for name, param in model.named_parameters() if name in decayed_names}
    params = LiveModel(model).parameters
    trainable = [entry.name for entry in catalog if entry.trainable and entry.name in params]
    return [
        [name for name in trainable if id(params[name].tensor) in decayed_ids],
        [name for name in trainable if id(params[name].tensor) not in decayed_ids],
    ]


def _fits(grouping: NameGroups, stored_groups: Sequence[StoredGroup], catalog: Catalog) -> bool:
    if len(grouping) != len(stored_groups):
        return False
    for names, stored_group in zip(grouping, stored_groups, strict=True):
        shapes = [catalog[name].shape for name in names]
        if stored_group.shapes is None:
            if sum(map(math.prod, shapes)) != stored_group.numel:
                return False
        elif len(shapes) != len(stored_group.shapes) or any(
            saved not in (None, shape) for saved, shape in zip(stored_group.shapes, shapes, strict=True)
        ):
            return False
    return True
