"""`verify`: one exchange of hashes, and a second of details only if something is wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch.distributed as dist
from torch import nn

from distgroups._errors import DistgroupsError, RankError, warn
from distgroups._exchange import TIMEOUT, Ranks
from distgroups._report import Finding, Report, VerificationError, report_from
from distgroups.catalog import Catalog, Entry
from distgroups.planning import Plan
from distgroups.verification import verdict
from distgroups.verification.codes import Fault, finding
from distgroups.verification.observation import Observation


def verify(
    plan_or_catalog: Plan | Catalog,
    model: nn.Module | None = None,
    optimizer: Any = None,
    *,
    values: bool = True,
    timeout: float = TIMEOUT,
    raise_on_error: bool = True,
    group: dist.ProcessGroup | None = None,
    stage: int | str | None = None,
    shared: Mapping[str, str] | None = None,
    local: Callable[[Entry], Any] | None = None,
) -> Report:
    """Check the job against the catalog and the plan. Collective; it changes nothing.

    Every rank gets the same report, or raises the same `VerificationError`. Call it with the plan alone
    before wrapping, since ranks that differ hang inside a wrapper, and then between steps with the model
    and the optimizer (or a list or dict of several).

    Args:
        values: Whether to read the weights, to compare replicas and master copies.
        timeout: Seconds to wait for the other ranks before naming the absent ones.
        stage: This rank's pipeline stage. Only ranks of one stage must have the same model.
        shared: Ties across ranks, as a label that they agree on and this rank's name for its copy.
        local: A selector of parameters that rightly differ between ranks, such as hand-placed experts.
    """
    ranks = Ranks("verify", group, timeout)
    seen: list[Observation] = []

    def summarize() -> dict[str, Any]:
        seen.append(Observation(ranks, plan_or_catalog, stage))
        seen[0].look(model, optimizer, values, local, shared or {})
        return seen[0].summary()

    try:
        first = ranks.combine(_as_rank_failure(summarize), _first_verdict)
        report, asked = report_from(first["report"]), first["asked"]
        if asked:
            known = {**seen[0].outlines, **seen[0].faults}
            second = ranks.combine(
                lambda: {key: known[key] for key in verdict.asked_of(ranks.rank, asked)},
                lambda details: asdict(Report((*verdict.answer(asked, details), *report.findings), report.skipped)),
            )
            report = report_from(second)
    except RankError as error:
        failed = finding("rank-failed", [Fault("rank-failed", (), str(error))], error.ranks)
        absent = Finding("rank-absent", "error", str(error), (), error.ranks)
        report = Report((absent if error.absent else failed,), ("everything (the ranks could not compare)",))
        if raise_on_error:
            raise VerificationError(report) from error.__cause__
    if raise_on_error and not report.ok:
        raise VerificationError(report)
    if raise_on_error and ranks.is_first:  # a caller who relies on errors may never read the report
        for warning in report.findings:
            warn(str(warning))
    return report


def _as_rank_failure(work: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        try:
            return work()
        except DistgroupsError as error:
            raise RankError(str(error)) from error

    return run


def _first_verdict(summaries: dict[int, Any]) -> dict[str, Any]:
    findings, skipped = verdict.compare_shared(summaries)
    skipped += dict.fromkeys(what for summary in summaries.values() for what in summary["skipped"])
    asked = verdict.questions(summaries)
    if any(key.startswith(("arguments", "catalog/", "model/")) for key in asked):
        skipped.append("agreement of options and values between ranks (their models or arguments differ)")
    return {"report": asdict(Report(tuple(findings), tuple(skipped))), "asked": asked}
