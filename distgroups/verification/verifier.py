"""`verify`: observe on each rank, compare across ranks, and end the same way on all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.base.errors import ConfigError, DistgroupsError, RankError, warn
from distgroups.base.report import Finding, Report, VerificationError
from distgroups.base.text import suggest
from distgroups.catalog import Catalog
from distgroups.planning import Plan
from distgroups.sharding.layout import Layout, resolve_layout
from distgroups.verification import comparison
from distgroups.verification.check import Code
from distgroups.verification.checks import CHECKS
from distgroups.verification.findings import make_finding
from distgroups.verification.job import Job

RANK_ABSENT = Code("rank-absent", "some ranks did not call verify in time", "Call it on every rank.")
RANK_FAILED = Code("rank-failed", "the check itself failed", "Fix that first; nothing else was checked.")
CODES = {code.name: code for code in (RANK_ABSENT, RANK_FAILED, *(code for check in CHECKS for code in check.codes))}


def verify(
    plan_or_catalog: Plan | Catalog,
    model: nn.Module | None = None,
    optimizer: Any = None,
    *,
    values: bool = True,
    timeout: float | None = None,
    raise_on_error: bool = True,
    ignore: str | Iterable[str] = (),
    layout: Layout | None = None,
) -> Report:
    """Check the job against the catalog and the plan. Collective; it changes nothing.

    Every rank gets the same report, or raises the same `VerificationError`. Call it with the plan alone
    before wrapping, since ranks that differ hang inside a wrapper, and then between steps with the model
    and the optimizer (or a list or dict of several).

    Args:
        values: Whether to read the weights, to compare replicas and master copies.
        timeout: Seconds to wait for the other ranks before naming the absent ones. By default, the process group's.
        ignore: A finding's code, or several, to leave out. The report lists them as not checked.
        layout: How the ranks rightly differ.

    Example:
        >>> dg.verify(plan, model, optimizer).ok
        True
    """
    layout = resolve_layout(layout)
    ignored = ignored_codes(ignore)
    ranks = open_ranks("verify", layout.group, timeout)
    cause = None
    try:
        with ranks.fail_at_next_collective(long_running=True):
            try:
                job = Job(plan_or_catalog, model, optimizer, values, ignored, layout, ranks)
                observed = comparison.observe(CHECKS, job)
            except DistgroupsError as error:  # whatever its class, it becomes a finding that names the ranks
                raise RankError(str(error)) from error
        report = comparison.compare(CHECKS, observed, ignored, ranks)
    except RankError as error:
        report = _report_of_failure(error)
        cause = error.__cause__

    if raise_on_error:
        raise_or_warn(report, layout, cause)
    return report


def raise_or_warn(report: Report, layout: Layout, cause: BaseException | None = None) -> None:
    """A caller who relies on errors may never read the report, so the first rank says its warnings."""
    if not report.ok:
        raise VerificationError(report) from cause
    if not dist.is_initialized() or dist.get_rank(layout.group) == 0:
        for warning in report.findings:
            warn(str(warning))


def ignored_codes(ignore: str | Iterable[str]) -> frozenset[str]:
    """The codes that an `ignore` argument names. Raises ConfigError if `verify` cannot leave one of them out."""
    is_several = isinstance(ignore, Iterable) and not isinstance(ignore, str)
    codes = list(ignore) if is_several else [ignore]
    for code in codes:
        if not isinstance(code, str):
            raise ConfigError(f'ignore takes a code such as "lr-bent", or a list of codes, not {code!r}.')
        if code not in CODES:
            raise ConfigError(f"verify has no finding called {code!r} to ignore.{suggest(code, CODES)}")
        if code in (RANK_ABSENT.name, RANK_FAILED.name):
            raise ConfigError(f"{code} cannot be ignored, since it means that nothing was checked.")
    return frozenset(map(str, codes))


def _report_of_failure(error: RankError) -> Report:
    if error.absent:
        finding = Finding(RANK_ABSENT.name, RANK_ABSENT.severity, str(error), (), error.ranks)
    else:
        finding = make_finding(RANK_FAILED, [RANK_FAILED.fault(detail=str(error), ranks=error.ranks)])
    return Report((finding,), ("everything (the ranks could not compare)",))
