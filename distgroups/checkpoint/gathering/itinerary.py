"""What the ranks agree on before a gather: which tensors, in which buckets, and who has their pieces.

A loop gathers the same way at every step, so that is kept for as long as no rank's model changes in more than values.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distgroups.base.errors import CheckpointError, PlanError
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, Entry
from distgroups.checkpoint.format.tensor_files import Specs, TensorSpec, pack, specs_from_json, specs_to_json
from distgroups.checkpoint.gathering.kept import Kept
from distgroups.checkpoint.huggingface.original_format import plan_writing
from distgroups.checkpoint.split.agreement import owned
from distgroups.checkpoint.split.viewing import make_view
from distgroups.checkpoint.state.exact_values import cast_dtype
from distgroups.checkpoint.state.inventory import require_storable
from distgroups.checkpoint.state.job import State
from distgroups.planning import Selector
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.all_to_all import AllToAll
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece, has_own_memory
from distgroups.sharding.tiles import Tiling, split_pieces
from distgroups.sharding.transfer import BUCKET_BYTES, Route, Transfer

BATCH_BYTES = 16 << 20  # of the tensors that travel together. On a CPU, larger buffers are fresh pages at every use.

Select = Callable[[Entry], Any]
Pieces = Mapping[str, list[Piece]]  # those that this rank sends, by the key of the tensor that they go into


class Request(NamedTuple):
    """The arguments of a gather, but for its selector."""

    dtype: torch.dtype | None
    receiver: int  # that puts the tensors together
    is_for_all: bool
    original_format: bool
    layout: Layout


class Itinerary:
    """Making one is collective. It holds no tensor."""

    def __init__(self, state: State, request: Request, select: Select | None, ranks: Ranks) -> None:
        self.request = request
        self._outline = _outline(state)
        self._view = view = make_view(state, request.layout, ranks)
        with ranks.fail_at_next_collective():
            self._selected = _select(view.whole, select)
            state = view.rename(state)
            own_specs = specs_to_json(_specs(state))
        arguments = [str(request.dtype), request.receiver, request.is_for_all, request.original_format, self._selected]
        view.require_same(arguments, own_specs, ranks)
        specs = specs_from_json(itertools.chain(*view.collect(own_specs, ranks)))
        with ranks.fail_at_next_collective():
            self._choose_tensors({entry.name: specs[entry.name] for entry in view.whole} | specs, state)
            pieces = self._pieces(state, ranks)
        self.id = ranks.broadcast(secrets.randbits(62))

        routes = {key: Route.of(*spec, request.receiver, pieces.get(key, ())) for key, spec in self.specs.items()}
        group, device = request.layout.group, state.live.accelerator_device()
        self.transfer = Transfer(routes, group, bucket_bytes=BUCKET_BYTES, model_device=device)
        self.wire = AllToAll(group, BUCKET_BYTES, device)
        self.buckets = pack(self.specs, BATCH_BYTES)
        numbers = {key: number for number, bucket in enumerate(self.buckets) for key in bucket}
        # For each of the model's tensors that is read, the number of the last bucket that has some of it.
        self.last_reads = {name: max(numbers[key] for key in keys) for name, keys in self._keys_by_name.items()}

    def serves(self, state: State, request: Request, select: Select | None) -> bool:
        if request != self.request or _outline(state) != self._outline:
            return False
        return _select(self._view.whole, select) == self._selected

    def pieces(self, state: State, ranks: Ranks) -> Pieces:
        """They are the live memory, in its own dtype."""
        return self._pieces(self._view.rename(state), ranks)

    def _choose_tensors(self, all_specs: Specs, state: State) -> None:
        """In the original format a tensor can be made of several, and comes whole if any of them is selected."""
        specs = all_specs
        self._tilings: dict[str, Tiling] = {}
        if self.request.original_format:
            specs, self._tilings = plan_writing(self._view.whole, state.live, all_specs)
        keys_by_name = {name: [name] for name in all_specs}
        keys_by_name |= {name: list(tiling.source_shapes) for name, tiling in self._tilings.items()}
        keys = dict.fromkeys(key for name in self._selected or all_specs for key in keys_by_name[name])
        self.specs = {key: specs[key]._replace(dtype=cast_dtype(specs[key].dtype, self.request.dtype)) for key in keys}
        wanted = {name: [key for key in its_keys if key in keys] for name, its_keys in keys_by_name.items()}
        self._keys_by_name = {name: its_keys for name, its_keys in wanted.items() if its_keys}

    def _pieces(self, state: State, ranks: Ranks) -> Pieces:
        weights = {name: weight for name, weight in state.weights.items() if name in self._keys_by_name}
        held = {name: weight.piece for name, weight in weights.items()}
        uncataloged = {name: one.value for name, one in state.module_values.items() if name in self._keys_by_name}
        held |= {name: Piece.whole(buffer, self._view.replicas(name)) for name, buffer in uncataloged.items()}
        _require_plain(held)
        require_storable(weights)
        return split_pieces(owned(held, ranks), self._tilings)


_KEPT = Kept[Itinerary]()


def find_itinerary(state: State, request: Request, select: Select | None, ranks: Ranks) -> tuple[Itinerary, Pieces]:
    """Collective, with one exchange where an earlier one serves on all ranks."""

    def apply(earlier: Itinerary) -> tuple[Itinerary, Pieces] | None:
        return (earlier, earlier.pieces(state, ranks)) if earlier.serves(state, request, select) else None

    model = state.live.root.module
    found = _KEPT.reuse(model, apply, ranks)
    if found is not None:
        return found
    itinerary = Itinerary(state, request, select, ranks)
    _KEPT.add(model, itinerary, ranks)
    return itinerary, itinerary.pieces(state, ranks)


def _outline(state: State) -> list[Any]:
    """All that an itinerary depends on besides the arguments."""
    parts = [(one.piece.region, one.piece.replicas) for one in state.weights.values()]
    return [dist.group.WORLD, state.live.accelerator_device(), state.catalog, _specs(state), parts]


def _select(catalog: Catalog, select: Select | None) -> list[str] | None:
    if select is None:
        return None
    names = [entry.name for entry in catalog.select(select)]
    if not names:
        hint = select.near_misses(catalog) if isinstance(select, Selector) else ""
        raise PlanError(f"select={select!r} matches no parameter.{hint}")
    return names


def _specs(state: State) -> Specs:
    specs = {name: weight.spec for name, weight in state.weights.items()}
    return specs | {name: TensorSpec.of(one.value) for name, one in state.module_values.items()}


def _require_plain(pieces: Mapping[str, Piece]) -> None:
    opaque = [name for name, piece in pieces.items() if not has_own_memory(piece.data)]
    if opaque:
        raise CheckpointError(
            f"{name_list(opaque)} are sparse, quantized or made of other tensors, and gather yields only plain ones. "
            'Leave them out with select=, as in where(role="adapter"). With where("*") it leaves out the buffers.'
        )
