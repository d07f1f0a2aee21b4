"""Give the modules back what their state dicts had besides a catalog's dense tensors."""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from distgroups.backends.models import module_state
from distgroups.backends.models.module_state import ModuleValue
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.format import values
from distgroups.checkpoint.split.global_view import GlobalView
from distgroups.checkpoint.state.job import State
from distgroups.checkpoint.state.module_values import EncodedValue, of_frozen_weights
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.own_files import StoredValue
from distgroups.checkpoint.stored.source import Source
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.sets import Replicas
from distgroups.sharding.pieces import as_bytes


class ValuesPlan(NamedTuple):
    """Which of a checkpoint's module values a load gives to this rank's modules."""

    places: dict[str, ModuleValue]  # with the values that they have now
    saved: dict[str, StoredValue]  # for some of `places`
    replicas: dict[str, Replicas]  # the ranks that read each of those too
    late: list[str]  # those of `saved` that their modules do not list yet, and may take
    missing: list[str]
    unexpected: list[str]  # that no rank has a place for
    device: torch.device | None  # for a buffer that has none yet


def plan_values(
    state: State, view: GlobalView, checkpoint: Checkpoint, unmatched_keys: Sequence[str], ranks: Ranks
) -> ValuesPlan:
    """Collective. `unmatched_keys` are the stored tensors that are none of the catalog's."""
    places = dict(state.module_values)
    # Another writer's files can hold only those values that are a tensor.
    stored = {key: values.reference(key) for key in [*unmatched_keys, *places] if key in checkpoint.weights.specs}
    stored |= checkpoint.module_values
    unlisted = [key for key in stored if key not in places and not view.is_elsewhere(key)]
    late = _late_places(unlisted, state, view)
    # Another writer's key may be anything, which only an unset buffer of its name is known to take.
    late = {key: place for key, place in late.items() if place.is_buffer or key in checkpoint.module_values}
    places |= late
    late_on_any_rank = view.find_replicas(list(late), ranks)

    left_out = set() if checkpoint.manifest is None else set(checkpoint.manifest.entries_left_out)
    if checkpoint.is_adapter or checkpoint.left_out:
        left_out |= of_frozen_weights(places, checkpoint.left_out)
        left_out |= {key for key, place in places.items() if place.is_buffer}
    saved = {key: StoredValue(data, checkpoint.weights) for key, data in stored.items() if key in places}
    encoded = [one.data for one in saved.values()]
    values.require_classes(encoded)
    lost = [key for key in values.tensor_keys(encoded) if key not in checkpoint.weights.specs]
    if lost:
        raise CheckpointError(f"{checkpoint.title} lacks {name_list(lost)}. Pass the whole checkpoint.")
    unstored = [key for key in places if key not in stored and key not in left_out]
    own = checkpoint.own_copies(ranks.members.index(ranks.rank), ranks.size) if unstored else {}
    return ValuesPlan(
        places=places,
        saved=saved,
        replicas={key: late_on_any_rank[key] if key in late else view.replicas(key) for key in saved},
        late=list(late),
        missing=[key for key in unstored if key not in own],
        unexpected=[key for key in unlisted if key not in late_on_any_rank],
        device=state.live.accelerator_device(),
    )


def with_own_values(plan: ValuesPlan, own: Mapping[str, StoredValue], state: State, view: GlobalView) -> ValuesPlan:
    """This rank's own take the place of the lowest rank's, which may have had none of that name."""
    late = _late_places([key for key in own if key not in plan.places], state, view)
    places = plan.places | late
    values.require_classes([stored.data for stored in own.values()])
    return plan._replace(
        places=places,
        saved=plan.saved | {key: stored for key, stored in own.items() if key in places},
        late=plan.late + list(late),
    )


def _late_places(keys: Sequence[str], state: State, view: GlobalView) -> dict[str, ModuleValue]:
    """A module may list a value only once it has run."""
    modules = {view.name(name): module for name, module in state.live.modules.items()} if keys else {}
    places = {}
    for key in keys:
        owner = key
        while owner and owner not in modules:
            owner = owner.rpartition(".")[0]
        local_key = key.removeprefix(owner).removeprefix(".")
        place = module_state.place_for(modules[owner], local_key) if owner in modules else None
        if place is not None:
            places[key] = place
    return places


def missing_beside(plan: ValuesPlan, loaded_names: Iterable[str]) -> list[str]:
    """The missing values of the modules that have a tensor loaded."""
    prefixes = {name.removesuffix(name.rpartition(".")[2]) for name in loaded_names}
    return [key for key in plan.missing if key.removesuffix(plan.places[key].local_key) in prefixes]


def give_values(plan: ValuesPlan) -> None:
    _give_to_modules(plan, plan.saved)


@contextlib.contextmanager
def undone_on_error(plan: ValuesPlan) -> Iterator[None]:
    """If the block raises, the modules get back the values that they had, as far as they will take them."""
    before = {}
    for key, value in _encode_storable({key: plan.places[key] for key in plan.saved if key not in plan.late}).items():
        on_host = {its_key: tensor.to("cpu", copy=True) for its_key, tensor in value.tensors.items()}
        before[key] = StoredValue(value.data, Source.given(on_host, ()))
    before |= {key: StoredValue(None, plan.saved[key].source) for key in plan.late if plan.places[key].is_buffer}
    try:
        yield
    except Exception:
        with contextlib.suppress(CheckpointError):
            _give_to_modules(plan, before)
        raise


@torch.no_grad()
def _give_to_modules(plan: ValuesPlan, stored: Mapping[str, StoredValue]) -> None:
    by_module: dict[torch.nn.Module, list[str]] = defaultdict(list)
    for key in stored:
        by_module[plan.places[key].module].append(key)
    for module, keys in by_module.items():
        given = [(plan.places[key], _decode_beside(plan.places[key], key, stored[key])) for key in keys]
        try:
            module_state.restore_values(module, given, plan.device)
        except Exception as error:
            raise CheckpointError(
                f"A {type(module).__name__} refuses the saved {name_list(keys)}: {error!r}. "
                "Build it as it was when it was saved."
            ) from error


def _decode_beside(place: ModuleValue, key: str, stored: StoredValue) -> Any:
    """A module may keep its extra state as it is given. So each tensor goes to the device of the one it replaces."""
    present = _encode_storable({key: place}) if place.is_extra_state else {}
    devices = {its_key: tensor.device for value in present.values() for its_key, tensor in value.tensors.items()}
    return values.decode(stored.data, lambda its_key: stored.source.read(its_key).to(devices.get(its_key, "cpu")))


def _encode_storable(places: Mapping[str, ModuleValue]) -> dict[str, EncodedValue]:
    encoded = {}
    for key, place in places.items():
        with contextlib.suppress(values.UnstorableError):
            encoded[key] = EncodedValue.of(place.value, key)
    return encoded


class Answers(NamedTuple):
    not_taken: list[str]  # the modules do not list them
    changed: list[str]  # they list them with other values than they were given


def ask_modules(plan: ValuesPlan, state: State, view: GlobalView) -> Answers:
    """What has become of the values that were given. Every rank must ask, since a state dict may be collective."""
    given = {key: stored for key, stored in plan.saved.items() if not plan.places[key].is_buffer}
    listed = {view.name(key): value for key, value in module_state.module_values(state.live).items()}
    now = _encode_storable({key: listed[key] for key in given if key in listed})
    registered = {key for key in given if module_state.has_buffer(plan.places[key])}
    return Answers(
        not_taken=[key for key in given if key not in listed and key not in registered],
        changed=[key for key in given if key in listed and not (key in now and _is_alike(now[key], given[key]))],
    )


def _is_alike(live: EncodedValue, stored: StoredValue) -> bool:
    if json.dumps(live.data) != json.dumps(stored.data):
        return False
    return all(_holds(tensor, stored.source.read(key)) for key, tensor in live.tensors.items())


def _holds(live: torch.Tensor, saved: torch.Tensor) -> bool:
    return live.shape == saved.shape and torch.equal(as_bytes(live), as_bytes(saved.to(live)))
