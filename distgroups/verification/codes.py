"""Every finding of `verify`: what is wrong, and what to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from distgroups import _text
from distgroups._report import Finding, Severity
from distgroups.catalog.changes import RECATALOG, RETIE


class Fault(NamedTuple):
    """What one rank sees wrong with some tensors."""

    code: str
    names: tuple[str, ...]
    detail: str = ""


class _Code(NamedTuple):
    what: str
    remedy: str
    severity: Severity = "error"


_REBUILD = "Build the optimizer from plan.groups(model)."
CODES = {
    "rank-absent": _Code("", ""),
    "rank-failed": _Code("the check itself failed", "Fix that first; nothing else was checked."),
    "ranks-differ-arguments": _Code("verify was called differently", "Pass the same arguments on every rank."),
    "ranks-differ-model": _Code(
        "the model is not the same",
        "Wrapping it would hang or mix up tensors. Build it from the same config on every rank, in an order that "
        "no set decides. For pipeline stages pass stage=.",
    ),
    "ranks-differ-plan": _Code(
        "the plan is not the same",
        "The ranks would train apart. Make the rules and defaults independent of the rank.",
    ),
    "ranks-differ-optimizer": _Code(
        "the live optimizer is not the same",
        "Build it, and step its scheduler, the same way on every rank.",
    ),
    "catalog-stale": _Code("the model has changed since it was cataloged", RECATALOG),
    "tie-broken": _Code("one parameter in the catalog is now several", RETIE),
    "tie-split": _Code(
        "a tie is split between FSDP units or by tensor parallelism",
        "Put the tied modules in one unit, as in fully_shard([embedding, head]), or leave both to the root. "
        "After tensor parallelism, give both the same sharding and assign head.weight = embedding.weight.",
    ),
    "tie-declared": _Code(
        "the model's config declares a tie that the model lacks",
        "They would train apart, and reloading may drop one. With PEFT's modules_to_save pass ensure_weight_tying="
        "True; otherwise call model.tie_weights(), or set config.tie_word_embeddings = False if they should differ.",
    ),
    "memory-shared": _Code(
        "separate parameters cover the same memory",
        "It would be stepped twice, and wrappers split it silently. Tie the objects (b.weight = "
        "a.weight), or clone one.",
    ),
    "shared-values-differ": _Code(
        "copies that are tied across ranks hold different values",
        "Broadcast one copy before training, and sum their gradients before each step.",
    ),
    "shared-options-differ": _Code(
        "copies that are tied across ranks have different options", "Give every copy the same options."
    ),
    "replicas-differ": _Code(
        "replicas hold other values than the majority",
        "Seed or load all ranks alike (FSDP does not broadcast), and look for a write or a skipped step on those "
        "ranks. If the tensors rightly differ, pass them as local=.",
    ),
    "on-meta": _Code(
        "tensors are still on the meta device",
        "Call distgroups.materialize(model, device), then initialize or load them. Before that, pass values=False.",
    ),
    "buffer-unset": _Code(
        "buffers still hold what materialize filled them with",
        "No checkpoint has non-persistent buffers. Initialize them, as transformers' init_weights() does, "
        "before loading.",
    ),
    "master-differs": _Code(
        "DeepSpeed's master weights disagree with the model's",
        "The next step would undo the change. Write weights with distgroups.load or distgroups.update.",
    ),
    "param-missing": _Code("trainable tensors are in no optimizer group", f"They would never train. {_REBUILD}"),
    "param-duplicated": _Code("tensors are in the optimizer twice", f"They would be stepped twice. {_REBUILD}"),
    "param-excluded": _Code("tensors that the plan excludes are in the optimizer", _REBUILD),
    "excluded-gradient": _Code(
        "excluded tensors hold gradients",
        "optimizer.zero_grad() does not clear those, so they pile up and count in a clipped norm. Freeze the tensors "
        "before taking the catalog, or call model.zero_grad().",
        "warning",
    ),
    "optimizer-stale": _Code(
        "the optimizer holds tensors that the model does not use",
        "FSDP2, to_empty() and load_state_dict(assign=True) replace parameters. Build the optimizer after them.",
    ),
    "wrong-group": _Code("tensors sit in another group than planned", _REBUILD),
    "option-differs": _Code(
        "options differ from the plan",
        f"{_REBUILD} Check that no config block, scheduler or loaded state overwrites them.",
    ),
    "option-unused": _Code(
        "the optimizer does not know some planned options", "Check their spelling, or drop them.", "warning"
    ),
    "lr-flattened": _Code(
        "groups that the plan gives different learning rates all have one",
        "Use a scheduler that multiplies (LambdaLR, WarmupCosineLR), or give yours a list with a value for each group.",
    ),
    "lr-differs": _Code(
        "the learning rates are not in the planned ratios",
        f"{_REBUILD} Change learning rates only by a factor that is common to all groups.",
    ),
    "lr-bent": _Code(
        "a scheduler's floor bends the ratios between learning rates",
        "To keep them, make the floor a fraction of each group's lr, as LambdaLR can.",
        "warning",
    ),
    "optimizer-unsuited": _Code(
        "the optimizer cannot work on these shards",
        "One that needs whole matrices needs DDP or FSDP2. A fused or foreach one needs the groups of plan.groups.",
    ),
}


def finding(code: str, faults: Iterable[Fault], ranks: Iterable[int], note: str = "") -> Finding:
    faults, ranks = list(faults), tuple(sorted(set(ranks)))
    what, remedy, severity = CODES[code]
    lines = _text.by_reason(dict.fromkeys((" and ".join(fault.names), fault.detail) for fault in faults))
    lines = [line.removeprefix(": ") for line in lines]
    message = f"{what} on {_text.name_ranks(ranks)}{note}:{_text.bullets(lines, 6)}{remedy}"
    names = dict.fromkeys(name for fault in faults for name in fault.names)
    return Finding(code, severity, message, tuple(names), ranks)
