"""Optimizer state by parameter name: describing it for a save, and placing it on a load."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distgroups._errors import CheckpointError, warn
from distgroups._exchange import Ranks
from distgroups._pieces import Piece, dtype_name
from distgroups._text import bullets, by_reason, name_list
from distgroups.backends import LiveOptimizer, Slot
from distgroups.catalog import Catalog
from distgroups.checkpoint.tensor_files import Item

MASTER = "master"
# For a 0-dimensional parameter, shape alone cannot tell these from moments.
_SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
_ADAMS = frozenset({"Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"})
Named = list[tuple[str, LiveOptimizer, Slot]]


def state_key(name: str, field: str) -> str:
    return f"{name}/{field}"


def named_slots(tensors: Mapping[str, torch.Tensor], optimizers: list[LiveOptimizer]) -> Named:
    names = {id(tensor): name for name, tensor in tensors.items()}
    for optimizer in optimizers:
        if optimizer.unreachable:
            raise CheckpointError(
                f"The optimizer's state and master weights cannot be reached: {optimizer.unreachable}."
            )
    slots = [(names.get(id(slot.param), ""), optimizer, slot) for optimizer in optimizers for slot in optimizer.slots]
    if len({name for name, _, _ in slots} - {""}) < len(slots):
        raise CheckpointError(
            "The optimizer holds tensors twice, or ones that are not this model's, so its state has no names. "
            "distgroups.verify(catalog, model, optimizer) says which."
        )
    return slots


def describe_state(slots: Named, ranks: Ranks) -> dict[str, Any]:
    """The fields of each parameter's state, told by the one rank that has its first element.

    FSDP1 creates no state where a shard is empty, so no single rank knows it all.
    """
    described, stuck = {}, []
    for optimizer in {id(optimizer): optimizer for _, optimizer, _ in slots}.values():
        loose: list[Any] = [key for key in optimizer.inner.state if not isinstance(key, torch.Tensor)]
        loose += [
            key
            for group in optimizer.groups
            for key, value in group.items()
            if torch.is_tensor(value) and value.numel() > 1
        ]
        stuck += [(str(key), f"kept by {type(optimizer.inner).__name__} for no one parameter") for key in loose]
    for name, optimizer, slot in slots:
        own = slot.locate(slot.key)
        if not own.region.numel or any(own.region.offsets) or not ranks.leads(own.holders):
            continue
        fields: dict[str, Any] = {}
        for field, value in optimizer.inner.state.get(slot.key, {}).items():
            is_tensor = isinstance(value, torch.Tensor)
            if is_tensor and value.shape == slot.key.shape and field not in _SCALARS:
                fields[field] = {"kind": "elementwise", "dtype": dtype_name(value.dtype)}
            elif is_tensor and value.ndim == 0:
                fields[field] = {"kind": "scalar", "dtype": dtype_name(value.dtype), "value": value.item()}
            elif isinstance(value, bool | int | float | None):
                fields[field] = {"kind": "scalar", "dtype": None, "value": value}
            elif is_tensor and _is_whole(optimizer, slot):
                fields[field] = {
                    "kind": "whole",
                    "dtype": dtype_name(value.dtype),
                    "shape": list(value.shape),
                }
            else:
                stuck.append((name, f"{field} of {type(optimizer.inner).__name__}"))
        master = slot.key.dtype != slot.param.dtype
        described[name] = {"dtype": dtype_name(slot.key.dtype), MASTER: master, "fields": fields}
    if stuck:
        raise CheckpointError(
            f"This optimizer state is neither one value for each element nor one for the tensor, so it cannot move "
            f"between layouts:{bullets(by_reason(stuck))}Save without optimizer=, and use the backend's own "
            "checkpoint for it."
        )
    return described


def _is_whole(optimizer: LiveOptimizer, slot: Slot) -> bool:
    piece = slot.locate(slot.key)
    return not optimizer.flat and not hasattr(slot.key, "placements") and piece.region.is_whole


def state_items(catalog: Catalog, slots: Named, described: Mapping[str, Any], ranks: Ranks) -> Iterator[Item]:
    for name, optimizer, slot in slots:
        about = described.get(name, {MASTER: False, "fields": {}})
        state, own = optimizer.inner.state.get(slot.key, {}), slot.locate(slot.key)
        speaks = own.region.numel > 0 and ranks.leads(own.holders)
        if about[MASTER]:
            yield Item(state_key(name, MASTER), catalog[name].shape, slot.key.dtype, own if speaks else None)
        for field, facts in about["fields"].items():
            if facts["kind"] == "scalar":
                continue
            if speaks and field not in state:
                raise CheckpointError(f"{name} has {field} on some ranks only. Step the optimizer on every rank.")
            locate = Piece.whole if facts["kind"] == "whole" else slot.locate
            shape = tuple(facts.get("shape", catalog[name].shape))
            yield Item(
                state_key(name, field),
                shape,
                getattr(torch, facts["dtype"]),
                locate(state[field]) if speaks else None,
            )


def describe_groups(optimizers: list[LiveOptimizer], slots: Named) -> list[dict[str, Any]]:
    names = defaultdict(list)
    for name, optimizer, slot in slots:
        names[id(optimizer), slot.group].append(name)
    return [
        {
            "class": type(optimizer.inner).__name__,
            "options": optimizer.options(at),
            "names": names[id(optimizer), at],
        }
        for optimizer in optimizers
        for at in range(len(optimizer.groups))
    ]


class Placement:
    """Where saved state will go. Making one checks all that can be checked, and changes nothing."""

    def __init__(self, saved: Mapping[str, Any], slots: Named, saved_as: Mapping[str, str]) -> None:
        """`saved_as` maps each live name to the name that it had in the checkpoint."""
        self.state = {
            name: saved["state"][saved_as[name]] for name, _, _ in slots if saved_as.get(name) in saved["state"]
        }
        self.fresh = [name for name, _, _ in slots if name not in self.state]
        used = {saved_as[name] for name in self.state}
        self.dropped = [name for name in saved["state"] if name not in used]
        self._saved_as = saved_as
        self._sharing: dict[int, Named] = defaultdict(list)
        classes = {name: group["class"] for group in saved["groups"] for name in group["names"]}
        refused = []
        for name, optimizer, slot in slots:
            self._sharing[id(slot.key)].append((name, optimizer, slot))
            if not self._fields(name):
                continue
            was, now = classes[saved_as[name]], type(optimizer.inner).__name__
            if was != now and not {was, now} <= _ADAMS:
                refused.append((name, f"saved from {was}, but now in {now}; use the same kind of optimizer"))
            elif "max_exp_avg_sq" not in self._fields(name) and optimizer.groups[slot.group].get("amsgrad"):
                refused.append((name, "saved without amsgrad; turn it off"))
            elif any(f["kind"] == "whole" for f in self._fields(name).values()) and not _is_whole(optimizer, slot):
                refused.append((name, f"{was}'s state describes the whole tensor, which is now sharded; use DDP"))
        self.lagging: list[str] = []
        for sharing in self._sharing.values():
            scalars = {name: self._scalars(name) for name, _, _ in sharing if self._fields(name)}
            if len({tuple(sorted(some.items())) for some in scalars.values()}) > 1:
                why = "but ZeRO keeps one count for the whole group; give them a group of their own with a rule"
                refused += [(name, f"at step {some.get('step')}, {why}") for name, some in scalars.items()]
            elif any(scalars.values()):
                self.lagging += [name for name, _, _ in sharing if name not in scalars]
        if refused:
            raise CheckpointError(
                f"This optimizer state cannot be moved:{bullets(by_reason(refused))}Or load without optimizer=."
            )

    def _fields(self, name: str) -> dict[str, Any]:
        return self.state[name]["fields"] if name in self.state else {}

    def _scalars(self, name: str) -> dict[str, Any]:
        return {field: facts["value"] for field, facts in self._fields(name).items() if facts["kind"] == "scalar"}

    def tensors(self, name: str) -> Iterator[tuple[str, str, bool]]:
        """The field, the key in the checkpoint, and whether it is stored whole, for each saved state tensor."""
        for field, facts in self._fields(name).items():
            if facts["kind"] != "scalar":
                yield field, state_key(self._saved_as[name], field), facts["kind"] == "whole"

    def allocate(self) -> None:
        """Give each parameter zeroed state of the saved kind, with the scalars in place."""
        for sharing in self._sharing.values():
            _, optimizer, slot = sharing[0]
            about = next((self.state[name] for name, _, _ in sharing if self._fields(name)), None)
            if about is None or not slot.key.numel():
                if not isinstance(optimizer.inner, torch.optim.Adagrad):  # which creates its state only once
                    optimizer.inner.state.pop(slot.key, None)
                continue
            state = optimizer.inner.state[slot.key]
            for field, facts in about["fields"].items():
                dtype = facts["dtype"] and getattr(torch, facts["dtype"])
                if facts["kind"] == "scalar":
                    state[field] = _scalar(field, facts["value"], dtype, optimizer, slot)
                elif isinstance(state.get(field), torch.Tensor):
                    state[field].zero_()  # in place: DeepSpeed keeps views of it
                else:
                    dtype = slot.key.dtype if facts["dtype"] == about["dtype"] else dtype
                    whole = facts["kind"] == "whole"
                    state[field] = (
                        slot.key.new_zeros(facts["shape"], dtype=dtype)
                        if whole
                        else torch.zeros_like(slot.key, dtype=dtype)
                    )

    def warn_of_lag(self) -> None:
        if self.lagging:
            warn(
                f"{name_list(self.lagging)} start with zero moments but their ZeRO group's step count, so Adam's first "
                "updates of them are several times too large. Give them a group of their own with a rule."
            )


def _scalar(field: str, value: Any, dtype: torch.dtype | None, optimizer: LiveOptimizer, slot: Slot) -> Any:
    family, group = type(optimizer.inner).__module__.partition(".")[0], optimizer.groups[slot.group]
    if field == "step" and family == "deepspeed":
        return int(value)
    if dtype is None and not (field == "step" and family == "torch"):
        return value
    device = slot.key.device if group.get("fused") or group.get("capturable") else "cpu"
    return torch.tensor(value, dtype=dtype or torch.float32, device=device)
