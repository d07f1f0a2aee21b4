"""Find the model that an optimizer trains, among all the modules of the process."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from distgroups.backends import LiveModel
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.base.errors import DistgroupsError


class _Candidate(NamedTuple):
    module: nn.Module
    param_ids: set[int]
    wrapped_ids: set[int]  # of the parameters that a backend has taken over
    shapes_with_gradient: set[tuple[int, ...]]


class FoundModel:
    """One outermost module, or several if the optimizer trains them together. They are held weakly."""

    def __init__(self, roots: list[nn.Module], params: list[torch.Tensor]) -> None:
        self._roots = [weakref.ref(root) for root in roots]
        self._param_ids = list(map(id, params))

    def is_current(self, params: list[torch.Tensor]) -> bool:
        return self._param_ids == list(map(id, params)) and all(root() is not None for root in self._roots)

    def module(self) -> nn.Module | None:
        roots = [root for root in (reference() for reference in self._roots) if root is not None]
        if len(roots) < 2:
            return next(iter(roots), None)
        titles = [f"{type(LiveModel(root).root.module).__name__}_{number}" for number, root in enumerate(roots)]
        return nn.ModuleDict(dict(zip(titles, roots, strict=True)))


_frozen_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def all_modules() -> list[nn.Module]:
    # Not isinstance, which would wake every lazy proxy in the process.
    found = {id(one): one for one in gc.get_objects() if issubclass(type(one), nn.Module) and "_modules" in vars(one)}
    return list((dict(_frozen_modules.items()) | found).values())


def remember_modules_before_freezing(hooks: QuietHooks) -> None:
    """After ``gc.freeze()`` the garbage collector no longer lists them."""
    hooks.surround(gc, "freeze", before=lambda: _frozen_modules.update({id(one): one for one in all_modules()}))


def find_model(params: list[torch.Tensor], engine: nn.Module | None) -> FoundModel:
    """`params` are an optimizer's, and `engine` is the DeepSpeed engine that runs it, if one does."""
    if engine is not None:
        return FoundModel([engine], params)
    positions = {id(param): position for position, param in enumerate(params)}
    unplaced = set(positions)
    candidates = list(_candidates())
    chosen = []
    while candidates:
        best = max(
            candidates, key=lambda one: (len(one.param_ids & unplaced), len(one.wrapped_ids), -len(one.param_ids))
        )
        if best.param_ids.isdisjoint(unplaced):
            break
        chosen.append(best)
        unplaced -= best.param_ids
    chosen = [*_wrappers_around(chosen, candidates, set(positions)), *chosen]
    # In an order that is the same on every rank.
    chosen.sort(key=lambda one: min(positions[param_id] for param_id in one.param_ids & positions.keys()))
    if not chosen:
        chosen = _replacements(params, candidates)
    return FoundModel([one.module for one in chosen], params)


def _wrappers_around(chosen: list[_Candidate], candidates: list[_Candidate], param_ids: set[int]) -> list[_Candidate]:
    """A loss module may hold the bare model beside a head of its own, while a wrapper elsewhere holds the model too."""
    bare_ids = param_ids.difference(*(one.wrapped_ids for one in chosen))
    wrappers = []
    for candidate in candidates:
        if candidate.wrapped_ids & bare_ids:
            wrappers.append(candidate)
            bare_ids -= candidate.wrapped_ids
    return wrappers


def _replacements(params: list[torch.Tensor], candidates: list[_Candidate]) -> list[_Candidate]:
    """The model that gets the gradients in place of tensors that it no longer uses. Master copies do get some."""
    if any(param.grad is not None for param in params):
        return []
    shapes = {tuple(param.shape) for param in params if param.requires_grad}
    alike = [one for one in candidates if one.shapes_with_gradient & shapes]
    return sorted(alike, key=lambda one: (len(one.shapes_with_gradient & shapes), len(one.wrapped_ids)))[-1:]


def _candidates() -> Iterator[_Candidate]:
    modules = all_modules()
    inner_ids = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner_ids:
            # It may be half built, or what is left of a wrapper that is gone.
            with contextlib.suppress(DistgroupsError, AttributeError, RecursionError):
                yield _candidate(module)


def _candidate(module: nn.Module) -> _Candidate:
    live = LiveModel(module)
    tensors = {id(ref.tensor): ref.tensor for ref in live.parameters.values()}
    wrapped_ids = {id(tensor) for tensor in tensors.values() if live.handling(tensor).is_wrapped}
    shapes = {live.shape(tensor) for tensor in tensors.values() if tensor.is_leaf and tensor.grad is not None}
    return _Candidate(module, set(tensors), wrapped_ids, shapes)
