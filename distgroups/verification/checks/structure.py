"""The model must still be the one that was cataloged, with its ties whole."""

from __future__ import annotations

from collections.abc import Iterator

from distgroups.backends.libraries import transformers_internals
from distgroups.catalog.changes import RECATALOG, RETIE
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import CATALOG_STALE_NAME, Job, Needs

CATALOG_STALE = Code(CATALOG_STALE_NAME, "the model has changed since it was cataloged", RECATALOG)
TIE_BROKEN = Code("tie-broken", "one parameter in the catalog is now several", RETIE)
TIE_SPLIT = Code(
    "tie-split",
    "a tie is split between FSDP units or by tensor parallelism",
    "Put the tied modules in one unit, as in fully_shard([embedding, head]), or leave both to the root. "
    "Tie them before fully_shard: a later tie holds only for equal shards, and before the first forward pass. "
    "After tensor parallelism, give both the same sharding and assign head.weight = embedding.weight. "
    "transformers' DistributedConfig ties after it shards, so make the vocabulary a multiple of fsdp_size * tp_size.",
)
TIE_DECLARED = Code(
    "tie-declared",
    "the model's config declares a tie that the model lacks",
    "They would train apart, and reloading may drop one. With PEFT's modules_to_save pass ensure_weight_tying=True; "
    "otherwise call model.tie_weights(), or set config.tie_word_embeddings = False if they should differ.",
)
_TIES = "ties"


def _changes(job: Job) -> Iterator[Fault]:
    for change in job.stale_changes:
        yield CATALOG_STALE.fault(change.name, detail=change.what)


def _cataloged_ties(job: Job) -> Iterator[Fault | Checked]:
    if job.catalog.ties:
        yield Checked(_TIES)
    for tie in job.catalog.ties:
        refs = [job.live.parameters[name] for name in tie if name in job.live.parameters]
        is_apart = len({id(ref.tensor) for ref in refs}) > 1
        was_replaced = is_apart and not job.replaced_names.isdisjoint(tie)
        if job.live.splits_tie(refs) and not was_replaced:
            yield TIE_SPLIT.fault(*tie)
        elif is_apart:
            yield TIE_BROKEN.fault(*tie)


def _declared_ties(job: Job) -> Iterator[Fault | Checked]:
    first_names = {id(ref.tensor): name for name, ref in reversed(job.live.parameters.items())}
    for tie in transformers_internals.declared_ties(job.live):
        yield Checked(_TIES)
        source = first_names.get(id(tie.source))
        target = first_names.get(id(tie.target))
        if source is None or target is None or source == target:
            continue
        is_cataloged = source in job.catalog and target in job.catalog[source].aliases
        if not is_cataloged:  # one that is has been reported as broken
            yield TIE_DECLARED.fault(source, target)


CHECKS = (
    local_check([CATALOG_STALE], Needs.MODEL, _changes),
    local_check([TIE_BROKEN, TIE_SPLIT], Needs.MODEL, _cataloged_ties),
    local_check([TIE_DECLARED], Needs.MODEL, _declared_ties),
)
