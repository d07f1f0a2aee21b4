"""`load` and `update`: check everything on every rank, and only then write."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import nn

from distgroups._checksum import checksums, finish, holders_key
from distgroups._errors import CheckpointError, ConfigError, warn
from distgroups._exchange import TIMEOUT, Ranks, short_hash
from distgroups._pieces import Piece, dtype_name
from distgroups._text import bullets, by_reason, name_list, suggest
from distgroups.backends import LiveModel, conventions
from distgroups.catalog import Catalog
from distgroups.catalog.catalog import split_buffers
from distgroups.checkpoint import group_options, optimizer_state
from distgroups.checkpoint.digests import all_agree, real_tensors, require_coverage, stored_digests
from distgroups.checkpoint.keys import match_keys
from distgroups.checkpoint.progress import Progress
from distgroups.checkpoint.sources import Files, Given, Paths, Source, open_checkpoint
from distgroups.planning import Plan, catalog_of

_BLOCK = 1 << 22


@dataclass(frozen=True)
class LoadResult:
    """What a load did besides copying values. The same on every rank."""

    missing: tuple[str, ...] = ()  # in the model only; left as they were
    unexpected: tuple[str, ...] = ()  # in the checkpoint only
    fresh: tuple[str, ...] = ()  # in the optimizer, with no saved state
    dropped: tuple[str, ...] = ()  # with saved state, but in the optimizer no longer
    options: tuple[str, ...] = ()  # for each option that differed, whose value won
    extra: Mapping[str, Any] = field(default_factory=dict)


def load(
    catalog: Catalog | Plan,
    model: nn.Module,
    path: Paths,
    optimizer: Any = None,
    *,
    scheduler: Any = None,
    strict: bool = True,
    options: group_options.Winner = "auto",
    check_digests: bool = True,
    group: dist.ProcessGroup | None = None,
    timeout: float = TIMEOUT,
) -> LoadResult:
    """Load a safetensors folder, file or list of files into a model, in place. Collective.

    Each rank reads only its own pieces. If anything does not fit, every rank raises before any weight
    changes. Ties and parameter objects are kept, and DeepSpeed's master weights follow.

    Args:
        optimizer: Also restore its state and its groups' options, by name.
        scheduler: A new scheduler, to be stepped to where the saved one stood.
        strict: If False, missing and unexpected names are returned instead of refused.
        options: Whose group options win. With "auto" the checkpoint's do, except those that the plan has
            changed since the save; pass the plan to both calls for that to be known exactly.
        check_digests: If False, skip the pass that reads everything once to compare it with the saved digests.
    """
    ranks = Ranks("load", group, timeout)

    def prepare() -> _Load:
        if options not in get_args(group_options.Winner):
            raise ConfigError(f'options is "auto", "checkpoint" or "optimizer", not {options!r}.')
        job = _Load(catalog, model, optimizer, ranks)
        source = open_checkpoint(path)
        job.check_digests = check_digests
        job.add_weights(source, strict)
        job.add_schedulers(source, scheduler)
        if optimizer is not None:
            job.add_optimizer(source, options)
        return job

    return _run(prepare, ranks)


def update(
    catalog: Catalog | Plan,
    model: nn.Module,
    tensors: Mapping[str, torch.Tensor],
    *,
    strict: bool = True,
    group: dist.ProcessGroup | None = None,
    timeout: float = TIMEOUT,
) -> LoadResult:
    """As `load`, from a mapping of whole tensors that every rank passes. For only some, pass ``strict=False``."""
    ranks = Ranks("update", group, timeout)

    def prepare() -> _Load:
        job = _Load(catalog, model, None, ranks)
        job.add_weights(Given(tensors, (piece.data for piece in job.pieces.values())), strict)
        return job

    return _run(prepare, ranks)


def _run(prepare: Callable[[], _Load], ranks: Ranks) -> LoadResult:
    job = ranks.together(prepare, same=_Load.agreement, slow=True)
    if not ranks.combine(job.measure, all_agree, slow=True):
        raise CheckpointError(
            f"Ranks read different values from {job.source.title}. If each node has its own copy, one is damaged; "
            "update() needs the same tensors on every rank. Nothing was loaded."
        )
    job.judge()
    ranks.together(job.apply, slow=True)
    return job.report()


class _Load:
    check_digests = True

    def __init__(self, subject: Catalog | Plan, model: nn.Module, optimizer: Any, ranks: Ranks) -> None:
        self._catalog, self._plan = catalog_of(subject), subject if isinstance(subject, Plan) else None
        self._live, self._ranks = LiveModel(model), ranks
        self._tensors = real_tensors(self._catalog, self._live)
        self.pieces = {name: self._live.piece(tensor) for name, tensor in self._tensors.items()}
        self._buffer_copies = split_buffers(self._catalog, self._live)
        opened = self._live.optimizers(optimizer)
        self._slots = optimizer_state.named_slots(self._tensors, opened)
        masters = optimizer_state.named_slots(self._tensors, self._live.masters(opened))
        self._masters = {name: master for name, _, slot in masters if (master := slot.master) is not None}
        # For each tensor that is read, a piece whose place says which part of it this rank checks.
        self._checks: dict[tuple[Source, str], Piece] = {}
        self._copies: dict[tuple[Source, str], list[Piece]] = defaultdict(list)
        self._placement: optimizer_state.Placement | None = None
        self._decisions: list[group_options.Decision] = []
        self._schedulers: list[Any] = []

    def add_weights(self, source: Source, strict: bool) -> None:
        self.source, live = source, self._live
        self._match = match = match_keys(
            self._catalog, source, conventions.base_prefix(live), conventions.obsolete_keys(live)
        )
        if (strict and (match.missing or match.unexpected)) or (source.tensors and not match.keys):
            lines = [
                f"{what}: {name_list(names)}"
                for what, names in (("missing", match.missing), ("unexpected", match.unexpected))
                if names
            ]
            close = suggest(match.unexpected[0], match.missing) if match.unexpected else ""
            remedy = "Pass strict=False to load the rest." if match.keys else "No name matches: is it another model?"
            raise CheckpointError(f"The names in {source.title} do not fit the model:{bullets(lines)}{remedy}{close}")
        misfits = [(key, why) for name, keys in match.keys.items() for key in keys if (why := self._misfit(name, key))]
        if misfits:
            raise CheckpointError(
                f"Tensors in {source.title} do not fit the model:{bullets(by_reason(misfits))}Nothing was loaded."
            )
        for name, keys in match.keys.items():
            self._checks.update({(source, key): self.pieces[name] for key in keys})
            self._copies[source, keys[0]] += self._targets(name)

    def _targets(self, name: str) -> list[Piece]:
        """Master copies take their values from the checkpoint too, not from the model's rounded ones."""
        masters = [self._masters[name]] if name in self._masters else []
        return [self.pieces[name], *masters, *map(Piece.whole, self._buffer_copies.get(name, ()))]

    def _misfit(self, name: str, key: str) -> str | None:
        (shape, dtype), tensor = self.source.tensors[key], self._tensors[name]
        if shape != (wanted := self._live.shape(tensor)):
            if shape == (0,):
                return "an empty ZeRO-3 placeholder, saved without gathering; save again with distgroups.save"
            return f"shape {shape}, but the model's is {wanted}; build the model with the checkpoint's sizes"
        if dtype != tensor.dtype and (
            dtype.is_complex or (dtype.is_floating_point != tensor.dtype.is_floating_point and name in self._catalog)
        ):
            return f"{dtype}, which a cast to the model's {tensor.dtype} would not preserve; is one of them quantized?"
        return None

    def add_schedulers(self, source: Source, scheduler: Any) -> None:
        self._schedulers = group_options.schedulers_of(scheduler)
        self._positions = (source.manifest or {}).get("schedulers", [])
        group_options.check_schedulers(self._schedulers, self._positions)

    def add_optimizer(self, source: Files, winner: group_options.Winner) -> None:
        self._state, manifest = source.optimizer_state(), source.manifest or {}
        saved_as = {name: keys[0] for name, keys in self._match.keys.items()}
        self._placement = placement = optimizer_state.Placement(manifest["optimizer"], self._slots, saved_as)
        self._decisions = group_options.decide(manifest, self._slots, saved_as, self._plan, winner)
        for name, _, slot in self._slots:
            own = slot.locate(slot.key)
            for _, key, whole in placement.tensors(name):
                shape = self._state.tensors[key].shape
                self._checks[self._state, key] = (
                    Piece.whole(torch.empty(shape, device="meta"), own.holders) if whole else own
                )
            if name in placement.state and placement.state[name][optimizer_state.MASTER]:
                key = optimizer_state.state_key(saved_as[name], optimizer_state.MASTER)
                self._checks[self._state, key] = own
                # Without master copies of its own, a model in full precision takes them as its weights.
                if slot.key.dtype.itemsize > source.tensors[saved_as[name]].dtype.itemsize:
                    self._copies[self._state, key] += self._targets(name)

    def agreement(self) -> object:
        stored = [
            (key, source.tensors[key].shape, dtype_name(source.tensors[key].dtype)) for source, key in self._checks
        ]
        return stored, self.check_digests, (self.source.manifest or {}).get("id")

    def _by_source(self, wanted: Mapping[tuple[Source, str], Any], what: str, size: Callable[[Any], int]) -> Any:
        """Yield each wanted tensor with what is wanted of it. Weights come before master copies."""
        total = sum(size(value) * source.tensors[key].dtype.itemsize for (source, key), value in wanted.items())
        progress = Progress(f"{what} {self.source.title}", total, self._ranks.is_first)
        for source in dict.fromkeys(source for source, _ in wanted):
            for key, tensor in source.read([key for one, key in wanted if one is source]):
                yield (source, key), tensor
                progress.advance(size(wanted[source, key]) * tensor.element_size())

    def measure(self) -> dict[str, str]:
        """Take the checksums of what this rank will read, and return hashes that the same part's holders compare."""
        twins = {key for keys in self._match.keys.values() if len(keys) > 1 for key in keys}
        several = len(self._ranks.members) > 1
        needed = {
            (source, key): piece
            for (source, key), piece in self._checks.items()
            if piece.region.numel
            and (key in twins or (self.check_digests and (key in source.digests or (several and piece.is_replicated))))
        }
        self._sums: dict[tuple[Source, str], int] = {}
        read = defaultdict(list)
        for at, tensor in self._by_source(needed, "checking", lambda piece: piece.region.numel):
            piece = needed[at]._replace(data=needed[at].region.cut(tensor))
            (self._sums[at],) = checksums([piece])
            if piece.is_replicated:
                read[piece.holders].append((at[1], self._sums[at]))
        hashes = {holders_key(holders): short_hash(sums) for holders, sums in read.items()}
        if several and isinstance(self.source, Given):  # in memory anyway, so compare the whole of each
            hashes["given"] = short_hash(stored_digests(self.source, sorted(self.source.tensors)))
        return hashes

    def judge(self) -> None:
        """Add up the checksums. Every rank gets the same totals, and so comes to the same end."""
        mine: list[int] = []
        for at, piece in self._checks.items():
            mine += (self._sums.get(at, 0), piece.region.numel) if self._ranks.leads(piece.holders) else (0, 0)
        totals = self._ranks.add(mine, self._live.accelerator)
        found, uncovered = {}, []
        for (source, key), checksum, count in zip(self._checks, totals[::2], totals[1::2], strict=True):
            shape, dtype = source.tensors[key]
            found[source, key] = finish(checksum, dtype_name(dtype), shape)
            uncovered += [key] * (count != math.prod(shape))
        require_coverage(uncovered)
        damaged = [key for (source, key), digest in found.items() if source.digests.get(key, digest) != digest]
        if damaged and self.check_digests:
            raise CheckpointError(
                f"{name_list(damaged)} in {self.source.title} do not match the digests that were saved with them. "
                "The files were damaged or edited; use another copy. Nothing was loaded."
            )
        for keys in self._match.keys.values():
            if len({found[self.source, key] for key in keys}) > 1:
                raise CheckpointError(
                    f"{' and '.join(keys)} differ in {self.source.title}, but are one tensor in the model. Build the "
                    "model untied, or pass the value that should win to update(). Nothing was loaded."
                )

    @torch.no_grad()
    def apply(self) -> None:
        self._live.release()
        if self._placement is not None:
            self._placement.allocate()
            for name, optimizer, slot in self._slots:
                for part, key, whole in self._placement.tensors(name) if slot.key.numel() else ():
                    tensor = optimizer.inner.state[slot.key][part]
                    self._copies[self._state, key].append(Piece.whole(tensor) if whole else slot.locate(tensor))
        copies = {at: pieces for at, pieces in self._copies.items() if any(piece.region.numel for piece in pieces)}
        for at, tensor in self._by_source(copies, "loading", lambda pieces: pieces[0].region.numel):
            tensor = tensor.contiguous()
            for block in (block for piece in copies[at] for block in piece.blocks(_BLOCK)):
                block.data.copy_(block.region.cut(tensor))
        group_options.replay(self._schedulers, self._positions if self._schedulers else [])
        for decision in self._decisions:
            group_options.restore_options(decision)

    def report(self) -> LoadResult:
        notes = [note for decision in self._decisions for note in decision.notes]
        placement = self._placement
        if self._ranks.is_first and placement is not None:
            placement.warn_of_lag()
            if notes:
                warn(
                    f"Options differ from those in {self.source.title}:{bullets(notes)}load's options= "
                    "chooses the winner."
                )
        return LoadResult(
            tuple(self._match.missing),
            tuple(self._match.unexpected),
            tuple(placement.fresh if placement else ()),
            tuple(placement.dropped if placement else ()),
            tuple(notes),
            (self.source.manifest or {}).get("extra", {}),
        )
