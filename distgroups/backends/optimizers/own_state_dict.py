"""What an optimizer's `state_dict()` has besides its parameters' state and its groups, and how it takes that back."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

_STATE, _GROUPS = "state", "param_groups"


def additions(optimizer: Optimizer) -> dict[str, Any]:
    """A state dict without all that `optimizer.state` has for a parameter, and all that the groups have.

    Most optimizers add nothing. A wrapper, whose state dict is laid out in its own way, adds all of it.
    """
    is_torchs = _is_torchs(optimizer, "state_dict")
    if is_torchs and not shared_state(optimizer):
        return {}
    with _members_state_only(optimizer):
        own = dict(optimizer.state_dict())
    if not _is_laid_out_as_torchs(own):
        return own
    live_states = {}
    added_to_groups = []
    for packed, param_group in zip(own.pop(_GROUPS), optimizer.param_groups, strict=True):
        added_to_groups.append({key: value for key, value in packed.items() if key not in param_group})
        for index, param in zip(packed["params"], param_group["params"], strict=True):
            live_states[index] = optimizer.state.get(param, {})
    added_to_state = {
        key: entry
        for key, entry in own.pop(_STATE).items()
        if key not in live_states or not _only_rearranges(entry, live_states[key])
    }
    if added_to_state:
        own[_STATE] = added_to_state
    if any(added_to_groups):
        own[_GROUPS] = added_to_groups
    return own


def shared_state(optimizer: Optimizer) -> dict[Any, Any]:
    """What its `state` has under a name, and not for a parameter."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, torch.Tensor)}


def has_own_loader(optimizer: Optimizer) -> bool:
    """Whether its `load_state_dict` may do more than fill the state. That of bitsandbytes only copies all of it."""
    if type(optimizer).load_state_dict.__module__.startswith("bitsandbytes."):
        return False
    return not _is_torchs(optimizer, "load_state_dict")


def load(optimizer: Optimizer, added: Mapping[str, Any]) -> None:
    """Call `load_state_dict` with what the optimizer has now and what `additions` once gave.

    The parameters' state and the groups' options stay as they are. torch would cast the one and replace the other.
    """
    states = {key: dict(entry) for key, entry in optimizer.state.items() if isinstance(key, torch.Tensor)}
    param_groups = [dict(param_group) for param_group in optimizer.param_groups]
    with _members_state_only(optimizer):
        optimizer.load_state_dict(_merged(optimizer.state_dict(), added))
    for param, entry in states.items():
        optimizer.state.setdefault(param, {}).update(entry)
    for loaded, param_group in zip(optimizer.param_groups, param_groups, strict=True):
        loaded.update(param_group)


def _merged(own: Mapping[str, Any], added: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**own, **added}
    if _is_laid_out_as_torchs(own):
        merged[_STATE] = {**own[_STATE], **added.get(_STATE, {})}
        added_to_groups = added.get(_GROUPS, [{}] * len(own[_GROUPS]))
        merged[_GROUPS] = [packed | more for packed, more in zip(own[_GROUPS], added_to_groups, strict=True)]
    return merged


def _is_laid_out_as_torchs(state_dict: Mapping[str, Any]) -> bool:
    return isinstance(state_dict.get(_STATE), Mapping) and isinstance(state_dict.get(_GROUPS), list)


def _is_torchs(optimizer: Optimizer, method: str) -> bool:
    """Whether the method is `torch.optim.Optimizer`'s, with no hooks."""
    has_hooks = any(getattr(optimizer, f"_optimizer_{method}_{when}_hooks", None) for when in ("pre", "post"))
    return getattr(getattr(optimizer, method), "__func__", None) is getattr(Optimizer, method) and not has_hooks


@contextlib.contextmanager
def _members_state_only(optimizer: Optimizer) -> Iterator[None]:
    """torch's `state_dict` fails on the state of a tensor that is in no group, as all are between ZeRO-3's steps."""
    state = optimizer.state
    members = {id(param) for param_group in optimizer.param_groups for param in param_group["params"]}
    hidden = {key: state.pop(key) for key in list(state) if isinstance(key, torch.Tensor) and id(key) not in members}
    try:
        yield
    finally:
        state.update(hidden)


def _only_rearranges(entry: Any, live_state: Mapping[str, Any]) -> bool:
    """As bitsandbytes does, which moves some fields into a dict of their own."""
    if entry is live_state:
        return True
    known = {(key, id(leaf)) for key, leaf in leaves(live_state)}
    return all((key, id(leaf)) in known for key, leaf in leaves(entry))


def leaves(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    """All that is inside dicts and sequences, each with the key or the index that it has there."""
    if isinstance(value, Mapping | list | tuple | deque):
        for inner_key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(inner, inner_key)
    else:
        yield key, value
