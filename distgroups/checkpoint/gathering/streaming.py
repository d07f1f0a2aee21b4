"""Write a stream of tensors into a model as they come.

A parameter that comes under its own name and shape is checked and written with its batch. All else waits in host memory
for an ordinary load at the end: buffers, quantized weights, and keys that are converted or unknown.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from distgroups.backends.libraries import transformers_internals
from distgroups.base.errors import CheckpointError
from distgroups.base.text import name_list
from distgroups.checkpoint.gathering.batches import Batch, broadcast_batch, in_batches
from distgroups.checkpoint.gathering.under_way import (
    Pair,
    Poll,
    abandon_gathers,
    fetch_before_writing,
    release_other_ranks,
)
from distgroups.checkpoint.huggingface.keys import alias_finder
from distgroups.checkpoint.loading import fit
from distgroups.checkpoint.loading.casts import Cast, require_values_fit
from distgroups.checkpoint.loading.load import check_plan
from distgroups.checkpoint.loading.plan import Destination, LoadPlan, plan_weights
from distgroups.checkpoint.state.copies import Copy, differing_copies
from distgroups.checkpoint.state.inventory import refuse_opaque
from distgroups.checkpoint.state.job import Job, State
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import StoredRegion, stored_checksums
from distgroups.checkpoint.stored.source import Source
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import short_hash
from distgroups.sharding.all_to_all import AllToAll
from distgroups.sharding.checksum import LATEST
from distgroups.sharding.layout import Layout
from distgroups.sharding.transfer import BUCKET_BYTES


class StreamLoader:
    """Making one is collective, and so is `run`. In a trial it checks everything and writes nothing."""

    def __init__(self, job: Job, layout: Layout, ranks: Ranks, is_trial: bool = False) -> None:
        self.written: dict[str, str] = {}  # the names in the whole model, by key
        self._job = job
        self._layout = layout
        self._ranks = ranks
        self._is_trial = is_trial
        with ranks.fail_together(long_running=True):
            self.destination = Destination.of(job, layout, ranks, stored_keys=None)
            state, view, _ = self.destination
            self._targets = self.destination.targets()
            self._quantized = {name for names in view.collect(_quantized(state), ranks) for name in names}
            if not is_trial:
                state.live.free_gathered()
        self._find_alias = alias_finder(view.whole, transformers_internals.base_prefix(state.live))
        self._device = state.live.accelerator_device()
        self._seen: Batch = {}  # what waits, and a stand-in without memory for what is written
        self._checksums: dict[str, int] = {}  # of what is written, by name
        self._error: Exception | None = None  # that the other ranks have yet to hear of

    def run(self, pairs: Iterable[Pair], strict: bool) -> LoadPlan:
        """Returns the load of what has waited, checked."""
        for batch in self._on_all_ranks(in_batches(pairs)):
            self._load(batch)
            batch.clear()  # before the next is taken
        return self._plan_rest(strict)

    def _load(self, batch: Batch) -> None:
        checksums = {}
        with self._failing_at_next_poll():
            names = self._writable(batch)
            source = Source.given({key: batch[key] for key in names}, targets=())
            self._require_fit(names, source)
            checksums = self._checksum(names, source)
        self._require_same(checksums)
        if not self._is_trial:
            fetch_before_writing(self.destination.state.live, names.values())
        with self._failing_at_next_poll():
            self._write(names, source)
            self._remember(batch)

    def _on_all_ranks(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """If some ranks have no tensors at all, the lowest that has any sends its own. Others compare theirs."""
        ranks = self._ranks
        batch, having = self._take(batches)
        wire, sender = None, ranks.rank
        if 0 < having < ranks.size:
            sender = ranks.reduce(bool(batch), lambda has: min(rank for rank in has if has[rank]))
            wire = AllToAll(self._layout.group, BUCKET_BYTES, self._device)
        while having:
            sent = {} if wire is None else broadcast_batch(batch, sender, wire)
            yield batch or sent
            batch, having = self._take(batches)

    def _take(self, batches: Iterator[Batch]) -> tuple[Batch, int]:
        """This rank's next batch, and how many ranks have one."""
        batch: Batch = {}
        with self._failing_at_next_poll():
            if self._error is None:
                batch = next(batches, {})
        return batch, self._poll(Poll(having=bool(batch))).having

    @contextlib.contextmanager
    def _failing_at_next_poll(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error

    def _poll(self, own: Poll) -> Poll:
        """A rank that answers from a gather finds itself out of step. It leaves that, and comes here."""
        release_other_ranks()
        own = own._replace(failed=self._error is not None)
        while (poll := own.taken(self._ranks, self._device)).gathering:
            abandon_gathers()
        if poll.failed:
            with self._ranks.fail_together():
                if self._error is not None:
                    raise self._error
        return poll

    def _writable(self, batch: Batch) -> dict[str, str]:
        """The names of those that need not wait, by key."""
        catalog = self.destination.view.whole
        names = {}
        for key, tensor in batch.items():
            alias = self._find_alias(key)
            entry = catalog[alias] if alias is not None and alias in catalog else None
            if entry is not None and entry.shape == tuple(tensor.shape) and entry.name not in self._quantized:
                names[key] = entry.name
        return names

    def _require_fit(self, names: dict[str, str], source: Source) -> None:
        weights = self.destination.state.weights
        own = {name: key for key, name in names.items() if name in weights}
        fit.require_tensors_fit({name: [key] for name, key in own.items()}, (), weights, Checkpoint(source))
        refuse_opaque({name: weights[name].piece for name in own})
        targets = [(key, target) for name, key in own.items() for target in self._targets[name]]
        require_values_fit(
            [Cast(StoredRegion(source, key, target.region), target.data.dtype) for key, target in targets], source.title
        )

    def _checksum(self, names: dict[str, str], source: Source) -> dict[str, int]:
        """Those that must be the same on all ranks, by key. A tie's names are compared here."""
        catalog = self.destination.view.whole
        keys = [key for key, name in names.items() if self._ranks.size > 1 or catalog[name].tied]
        regions = [StoredRegion.whole(source, key) for key in keys]
        checksums = dict(zip(keys, stored_checksums(regions, LATEST), strict=True))
        for key, checksum in checksums.items():
            if self._checksums.setdefault(names[key], checksum) != checksum:
                raise CheckpointError(
                    f"{name_list(catalog[names[key]].aliases)} differ in the stream, but are one tensor in the model. "
                    "Build the model untied, or give only the value that should win."
                )
        return {key: checksum for key, checksum in checksums.items() if names[key] not in self.destination.local_names}

    def _require_same(self, checksums: dict[str, int]) -> None:
        mark = int(short_hash(sorted(checksums.items())), 16) % 2**62
        if self._poll(Poll(mark=mark)).mark != mark * self._ranks.size:
            differing = differing_copies(
                [Copy(key, None, checksum) for key, checksum in checksums.items()], self._ranks
            )
            raise CheckpointError(
                f"The ranks' streams differ in {name_list(differing)}. "
                "Give every rank the same tensors in the same order, or give them to one rank and None to the others."
            )

    @torch.no_grad()
    def _write(self, names: dict[str, str], source: Source) -> None:
        self.written |= names
        if not self._is_trial:
            for key, name in names.items():
                for target in self._targets.get(name, ()):
                    source.read_into({key: target})

    def _remember(self, batch: Batch) -> None:
        for key, tensor in batch.items():
            is_written = key in self.written
            stand_in = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
            self._seen[key] = stand_in if is_written else tensor.cpu()

    def _plan_rest(self, strict: bool) -> LoadPlan:
        """The names are matched as if the stream had been a mapping. Only what has waited is checked and copied."""
        ranks = self._ranks
        with ranks.fail_at_next_collective(long_running=True):
            source = Source.given(self._seen, targets=())
            destination = Destination.of(self._job, self._layout, ranks, self._seen)
            plan = plan_weights(destination, Checkpoint(source), strict, ranks)
            planned = plan.checkpoint.weights.tensors
            converted = [key for key in self.written if planned.get(key) is not source.tensors[key]]
            if converted:
                raise CheckpointError(
                    f"The stream's later keys show that it is in another format, in which {name_list(converted)} "
                    "must be converted too. Pass a mapping, as in dict(stream)."
                )
        waiting = {key: tensor for key, tensor in planned.items() if key not in self.written}
        waiting_keys = {name: [key for key in keys if key in waiting] for name, keys in plan.match.keys.items()}
        rest = replace(
            plan,
            checkpoint=Checkpoint(Source(source.title, waiting, is_in_memory=True)),
            match=plan.match._replace(keys={name: keys for name, keys in waiting_keys.items() if keys}),
            weight_reads=[read for read in plan.weight_reads if read.stored.key in waiting],
            copies={place: copy for place, copy in plan.copies.items() if copy.key in waiting},
        )
        return replace(check_plan(rest, True, ranks), match=plan.match)


def _quantized(state: State) -> list[str]:
    """The weights of the modules that put more into a state dict. That may be scales, which must come with them."""
    modules = {value.module for value in state.module_values.values() if not (value.is_extra_state or value.is_buffer)}
    return [name for name, weight in state.weights.items() if weight.refs[0].module in modules]
