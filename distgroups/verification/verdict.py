"""From the ranks' summaries to findings. This runs on one rank, which tells the others."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from distgroups._checksum import MODULUS
from distgroups._exchange import classes
from distgroups._report import Finding
from distgroups._text import name_ranks
from distgroups.catalog import changes
from distgroups.verification.codes import CODES, Fault, finding

# Details come from one rank of each kind, for this many kinds, however many ranks there are.
_KINDS = 8
_DIFFERENCES = {
    "arguments": "ranks-differ-arguments",
    "catalog": "ranks-differ-model",
    "model": "ranks-differ-model",
    "plan": "ranks-differ-plan",
    "optimizer": "ranks-differ-optimizer",
}
Questions = dict[str, list[list[int]]]  # for each key, the ranks grouped by what they hold


def _by_key(summaries: dict[int, Any], section: str) -> dict[str, dict[int, Any]]:
    found: dict[str, dict[int, Any]] = defaultdict(dict)
    for rank, summary in summaries.items():
        for key, value in summary[section].items():
            found[key][rank] = value
    return found


def questions(summaries: dict[int, Any]) -> Questions:
    """What needs details: local faults, and keys on which ranks disagree. Empty on a clean run."""
    disputed = {key: kinds for key, hashes in _by_key(summaries, "hashes").items() if len(kinds := classes(hashes)) > 1}
    # A difference in the model explains one in the plan, and so on down: report the first only.
    cause = next((topic for topic in _DIFFERENCES if any(_topic(key) == topic for key in disputed)), None)
    wanted = {cause, "replicas"} if cause in (None, "plan", "optimizer") else {cause}
    disputed = {key: kinds for key, kinds in disputed.items() if _topic(key) in wanted}
    return disputed | {code: classes(hashes) for code, hashes in _by_key(summaries, "faults").items()}


def _topic(key: str) -> str:
    return key.partition("/")[0]


def asked_of(rank: int, asked: Questions) -> list[str]:
    """The keys whose details this rank should send."""
    keys = [key for key in asked if key in CODES] + [key for key in asked if key not in CODES][:_KINDS]
    return [key for key in keys if any(ranks[0] == rank for ranks in asked[key][:_KINDS])]


def answer(asked: Questions, details: dict[int, dict[str, Any]]) -> Iterator[Finding]:
    faults: dict[str, list[Fault]] = defaultdict(list)
    ranks: dict[str, set[int]] = defaultdict(set)
    sampled = set()
    for key, kinds in asked.items():
        code = key if key in CODES else _DIFFERENCES.get(_topic(key), "replicas-differ")
        told = [(kind, details[kind[0]][key]) for kind in kinds if key in details[kind[0]]]
        if len(told) < len(kinds):
            sampled.add(code)
        if key in CODES:
            faults[code] += [Fault(code, tuple(names), detail) for _, some in told for _, names, detail in some]
            ranks[code].update(*kinds)
        elif code == "replicas-differ" and len(told) == len(kinds):
            for name, minority, majority in _minorities(told):
                faults[code].append(Fault(code, (name,), f"{name_ranks(minority)} against {name_ranks(majority)}"))
                ranks[code].update(minority)
        else:
            for kind, outline in told[1:]:
                sides = f"on {name_ranks(kinds[0])}", f"on {name_ranks(kind)}"
                for name, what in changes.between(told[0][1], outline, *sides):
                    faults[code].append(Fault(code, (name,) if name else (), "" if code == "replicas-differ" else what))
            ranks[code].update(*kinds[1:])
    for code in CODES:
        if code in ranks:
            yield finding(code, faults[code], ranks[code], " (details from some of them)" * (code in sampled))


def _minorities(told: list[tuple[list[int], Any]]) -> Iterator[tuple[str, list[int], list[int]]]:
    """The vote is taken for each tensor: two ranks may each be wrong in a different one."""
    for name in dict.fromkeys(name for _, outline in told for name in outline):
        held = [outline.get(name, {}).get("checksum") for _, outline in told]
        if len(set(held)) > 1:
            majority, *others = classes(
                {rank: value for (kind, _), value in zip(told, held, strict=True) for rank in kind}
            )
            yield name, [rank for kind in others for rank in kind], majority


def compare_shared(summaries: dict[int, Any]) -> tuple[list[Finding], list[str]]:
    """Compare the copies of each tie that spans ranks. Returns findings, and what could not be compared."""
    findings, skipped = [], []
    stages = {summary["stage"] for summary in summaries.values()}
    for label, told in _by_key(summaries, "shared").items():
        if len(told) == 1 or (len(stages) > 1 and len({summaries[rank]["stage"] for rank in told}) == 1):
            skipped.append(f"the shared tensor {label!r} (only {name_ranks(told)} declared it)")
            continue
        names = tuple(dict.fromkeys(one["name"] for one in told.values()))
        totals: dict[str, int] = defaultdict(int)
        for one in told.values():
            totals[one["copy"]] += one["checksum"]
        values = {rank: totals[one["copy"]] % MODULUS for rank, one in told.items() if one["copy"]}
        options = {rank: json.dumps(dict(one["options"])) for rank, one in told.items()}
        for code, held in (("shared-values-differ", values), ("shared-options-differ", options)):
            if len(kinds := classes(held)) > 1:
                sides = (name_ranks(kind) + f" {options[kind[0]]}" * (held is options) for kind in kinds[:3])
                minority = (rank for kind in kinds[1:] for rank in kind)
                findings.append(finding(code, [Fault(code, names, " against ".join(sides))], minority))
    return findings, skipped
