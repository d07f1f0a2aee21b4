"""Run a list of checks across ranks.

Each rank sends a hash of each observation. On a sound job that one exchange is all. Otherwise a second
fetches the observations in question, from one rank of each variant.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pydantic

from distgroups.base.errors import DistgroupsError
from distgroups.base.report import Finding, Report, report_from
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import ranks_by_value, short_hash
from distgroups.verification.check import Check, Code, Fault, Variant, When
from distgroups.verification.coverage import Checked, NotChecked
from distgroups.verification.findings import make_finding
from distgroups.verification.job import Job

# However many ranks there are, values are fetched for this many variants of a topic, and for this many
# topics on which ranks differ.
_MAX_VARIANTS = 8
_MAX_TOPICS = 8


class Question(NamedTuple):
    """What one observation answers. The answers of all ranks to one question are compared."""

    check_number: int  # in the list of checks
    topic: str


class Observed(NamedTuple):
    """All that one rank has observed."""

    values: dict[Question, Any]
    checked: dict[int, list[Checked]]  # by the check's number
    not_checked: list[NotChecked]


class Outcome(NamedTuple):
    report: Report
    tentative: Report  # the findings of tentative codes, which `report` lacks
    compared: list[int]  # the numbers of the checks in which one rank's observation was held to another's


class _Summary(NamedTuple):
    """What a rank sends first. Its size does not depend on the number of tensors."""

    texts: list[tuple[Question, str]]  # the hash of each value; or its JSON, if the check is always compared
    not_checked: list[str]


class _Comparison(NamedTuple):
    """A question that must be compared, and its variants."""

    question: Question
    variants: list[list[int]]  # the ranks of each, the majority first
    senders: list[int]  # the ranks whose values are fetched


class _Triage(NamedTuple):
    """The reply to the first exchange."""

    report: dict[str, Any]  # as far as it can be made without fetching values
    tentative: dict[str, Any]  # likewise
    pending: list[_Comparison]
    compared: list[int]  # as in `Outcome`


def observe(checks: Sequence[Check[Any]], job: Job, goes_on_after_errors: bool = False) -> Observed:
    observed = Observed({}, defaultdict(list), list(job.not_checked))
    for number, check in enumerate(checks):
        if not applies(check, job):
            continue
        try:
            results = list(check.observe(job))
        except Exception as error:
            if not goes_on_after_errors:
                raise
            codes = ", ".join(dict.fromkeys(code.name for code in check.codes))
            results = [NotChecked(codes, describe_error(error))]
        for result in results:
            if isinstance(result, Checked):
                observed.checked[number].append(result)
            elif isinstance(result, NotChecked):
                observed.not_checked.append(result)
            else:
                observed.values[Question(number, result.topic)] = result.value
    return observed


def applies(check: Check[Any], job: Job) -> bool:
    """A check that observes nothing explains nothing, so the checks behind an ignored one are still compared."""
    is_ignored = all(code.name in job.ignored for code in check.codes)
    return check.needs in job.has and not is_ignored


def describe_error(error: Exception) -> str:
    if isinstance(error, DistgroupsError):
        return str(error)
    return f"distgroups failed with {type(error).__name__}: {error}"


def compare(checks: Sequence[Check[Any]], observed: Observed, ignored: frozenset[str], ranks: Ranks) -> Report:
    """Collective. Every rank gets the same report."""
    summary = _summarize(checks, observed)
    triage = _parse(_Triage, ranks.reduce(summary, functools.partial(_triage, checks, ignored)))
    if not triage.pending:
        return report_from(triage.report)
    requested = [observed.values[one.question] if ranks.rank in one.senders else None for one in triage.pending]
    return report_from(ranks.reduce(requested, functools.partial(_complete_report, checks, ignored, triage)))


def pack(checks: Sequence[Check[Any]], observed: Observed) -> tuple[Any, dict[str, Any]]:
    """For ranks that will not be there to be asked again: the summary, and the values by their hashes."""
    summary = _summarize(checks, observed)
    hashed = [(question, text) for question, text in summary.texts if not _is_sent_whole(checks, question)]
    return summary, {text: observed.values[question] for question, text in hashed}


def compare_packed(
    checks: Sequence[Check[Any]],
    ignored: frozenset[str],
    reworded: Mapping[str, Code],
    summaries: dict[int, Any],
    fetch: Callable[[str], Any],
) -> Outcome:
    """On one rank: both exchanges of `compare` at once.

    `fetch` gives the value with a hash, or None. `reworded` replaces some of the checks' codes, by key.
    """
    triage = _triage(checks, ignored, summaries)
    results = _Results(checks, ignored)
    for question, variants, senders in triage.pending:
        values = {rank: fetch(_text_of(question, _Summary(*summaries[rank]))) for rank in senders}
        results.add(question, variants, {rank: value for rank, value in values.items() if value is not None})
    report = results.report(report_from(triage.report), reworded)
    return Outcome(report, results.tentative(report_from(triage.tentative)), triage.compared)


def _text_of(question: Question, summary: _Summary) -> str:
    return next(text for other, text in summary.texts if Question(*other) == question)


def _is_sent_whole(checks: Sequence[Check[Any]], question: Question) -> bool:
    return checks[question.check_number].when is When.ALWAYS


def _summarize(checks: Sequence[Check[Any]], observed: Observed) -> _Summary:
    texts = []
    for question, value in observed.values.items():
        texts.append((question, json.dumps(value) if _is_sent_whole(checks, question) else short_hash(value)))
    return _Summary(texts, list(map(str, observed.not_checked)))


def _triage(checks: Sequence[Check[Any]], ignored: frozenset[str], received: dict[int, Any]) -> _Triage:
    """On one rank: compare the values that came whole, and decide which others to fetch."""
    texts: dict[Question, dict[int, str]] = defaultdict(dict)
    not_checked: dict[str, None] = {}
    for rank, data in received.items():
        summary = _Summary(*data)
        not_checked.update(dict.fromkeys(summary.not_checked))
        for question, text in summary.texts:
            texts[Question(*question)][rank] = text
    variants = {question: ranks_by_value(texts[question]) for question in sorted(texts)}

    results = _Results(checks, ignored)
    for question, its_variants in variants.items():
        if _is_sent_whole(checks, question):
            values = {ranks[0]: json.loads(texts[question][ranks[0]]) for ranks in its_variants}
            results.add(question, its_variants, values)
    pending = list(_pending_comparisons(checks, variants))
    hidden = (checks[one.question.check_number].hides for one in pending)
    not_checked.update(dict.fromkeys(str(what) for what in hidden if what is not None))
    report = results.report(Report(skipped=tuple(not_checked)))
    return _Triage(
        dataclasses.asdict(report),
        dataclasses.asdict(results.tentative(Report())),
        pending,
        _compared_checks(checks, variants),
    )


def _disputed_checks(checks: Sequence[Check[Any]], variants: Mapping[Question, list[list[int]]]) -> set[Check[Any]]:
    return {checks[question.check_number] for question, its_variants in variants.items() if len(its_variants) > 1}


def _compared_checks(checks: Sequence[Check[Any]], variants: Mapping[Question, list[list[int]]]) -> list[int]:
    disputed = _disputed_checks(checks, variants)
    shared = {question.check_number for question, its_variants in variants.items() if sum(map(len, its_variants)) > 1}
    return sorted(number for number in shared if disputed.isdisjoint(checks[number].explained_by))


def _pending_comparisons(
    checks: Sequence[Check[Any]], variants: Mapping[Question, list[list[int]]]
) -> Iterator[_Comparison]:
    disputed = _disputed_checks(checks, variants)
    topics_fetched = 0
    for question, its_variants in variants.items():
        check = checks[question.check_number]
        fetched_variants = its_variants if check.needs_all_variants else its_variants[:_MAX_VARIANTS]
        senders = [ranks[0] for ranks in fetched_variants]
        if check.when is When.ANY_OBSERVED:
            yield _Comparison(question, its_variants, senders)
        elif check.when is When.RANKS_DIFFER and len(its_variants) > 1 and disputed.isdisjoint(check.explained_by):
            yield _Comparison(question, its_variants, senders if topics_fetched < _MAX_TOPICS else [])
            topics_fetched += 1


def _complete_report(
    checks: Sequence[Check[Any]], ignored: frozenset[str], triage: _Triage, received: dict[int, Any]
) -> dict[str, Any]:
    """On one rank: compare the values that were fetched."""
    results = _Results(checks, ignored)
    for number, comparison in enumerate(triage.pending):
        values = {rank: received[rank][number] for rank in comparison.senders}
        results.add(comparison.question, comparison.variants, values)
    return dataclasses.asdict(results.report(report_from(triage.report)))


class _Results:
    """Collects what the checks' `compare` halves say."""

    def __init__(self, checks: Sequence[Check[Any]], ignored: frozenset[str]) -> None:
        self._checks = checks
        self._ignored = ignored
        self._faults: dict[str, list[Fault]] = defaultdict(list)
        self._sampled_codes: set[str] = set()
        self._not_checked: list[str] = []

    def add(self, question: Question, variant_ranks: list[list[int]], values: Mapping[int, Any]) -> None:
        """`values` are by the first rank of each variant whose value is at hand."""
        check = self._checks[question.check_number]
        parsed = {rank: _parse(check.value_type, value) for rank, value in values.items()}
        variants = [Variant(ranks, parsed.get(ranks[0])) for ranks in variant_ranks]
        for result in check.compare(question.topic, variants):
            if isinstance(result, NotChecked):
                self._not_checked.append(str(result))
                continue
            if result.is_among(self._ignored):
                continue
            self._faults[result.code].append(result)
            if len(values) < len(variants):
                self._sampled_codes.add(result.code)

    def report(self, earlier: Report, reworded: Mapping[str, Code] | None = None) -> Report:
        """These results, in the order of the checks' codes, followed by those of `earlier`."""
        codes = [(reworded or {}).get(code.key, code) for code in self._codes() if not code.is_tentative]
        return Report((*map(self._finding, codes), *earlier.findings), (*self._not_checked, *earlier.skipped))

    def tentative(self, earlier: Report) -> Report:
        codes = [code for code in self._codes() if code.is_tentative]
        return Report((*map(self._finding, codes), *earlier.findings))

    def _codes(self) -> list[Code]:
        codes = dict.fromkeys(code for check in self._checks for code in check.codes if code.key in self._faults)
        unlisted = self._faults.keys() - {code.key for code in codes}
        if unlisted:
            raise LookupError(f"a check gives {', '.join(sorted(unlisted))} and does not list it among its codes")
        return list(codes)

    def _finding(self, code: Code) -> Finding:
        return make_finding(code, self._faults[code.key], code.key in self._sampled_codes)


def _parse(value_type: Any, data: Any) -> Any:
    return _type_adapter(value_type).validate_python(data)


_type_adapter = functools.cache(pydantic.TypeAdapter)
