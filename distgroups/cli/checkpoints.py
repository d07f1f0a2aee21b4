"""`digest` and `diff`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from distgroups.base import text
from distgroups.base.errors import CheckpointError, ConfigError
from distgroups.checkpoint.inspecting.completeness import why_incomplete
from distgroups.checkpoint.inspecting.diff import Difference, compare
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import stored_digests
from distgroups.reporting.outcome import finite_or_none
from distgroups.sharding.checksum import ALGORITHMS

_MAX_LINES = 20
_WIDTH = 140


def digest(path: str, version: int, as_json: bool) -> int:
    algorithm = ALGORITHMS[version]
    with Checkpoint.open(path) as checkpoint:
        weights = checkpoint.weights
        digests = stored_digests(weights, weights.specs, algorithm)
        as_saved = digests
        if checkpoint.manifest is not None and checkpoint.digest_algorithm is not algorithm:
            as_saved = stored_digests(weights, weights.specs, checkpoint.digest_algorithm)
        problems = _mismatches(as_saved, checkpoint.saved_digests)
        incomplete = why_incomplete(checkpoint, path)
    if incomplete is not None:
        problems.append(incomplete)
    problems += _optimizer_problems(path)
    if as_json:
        print(json.dumps(digests, indent=2))
    else:
        print("\n".join(f"{value}  {key}" for key, value in digests.items()))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def _optimizer_problems(path: str) -> list[str]:
    try:
        with Checkpoint.open(path, with_optimizer=True) as checkpoint:
            state = checkpoint.optimizer_state
            if state is None or checkpoint.manifest is None:
                return []
            found = stored_digests(state, state.specs, checkpoint.digest_algorithm)
            return _mismatches(found, checkpoint.manifest.optimizer_digests)
    except CheckpointError as error:
        return [str(error)]


def _mismatches(found: Mapping[str, str], saved: Mapping[str, str]) -> list[str]:
    damaged = [key for key in found if key in saved and found[key] != saved[key]]
    if not damaged:
        return []
    return [f"{text.name_list(damaged)} do not match the digests that were saved with them."]


def diff(first: str, second: str, tolerance: float | None, as_json: bool) -> int:
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ConfigError(f"--tolerance is a share of a tensor's norm, such as 1e-3, and not {tolerance}.")
    with Checkpoint.open(first) as one, Checkpoint.open(second) as other:
        found = list(compare(one, other, tolerance))
    differences = [one for one in found if not one.is_tolerated]
    tolerated = [one for one in found if one.is_tolerated]
    if as_json:
        listed = {"differences": list(map(_as_json, differences)), "tolerated": list(map(_as_json, tolerated))}
        print(json.dumps({"same": not differences, **listed}, indent=2))
    else:
        print("\n".join(_diff_lines(found)))
    return 1 if differences else 0


def _as_json(difference: Difference) -> dict[str, Any]:
    """JSON has no NaN."""
    numbers = {"largest": finite_or_none(difference.largest), "relative": finite_or_none(difference.relative)}
    return {"name": difference.name, "what": difference.what, **numbers}


def _diff_lines(found: Sequence[Difference]) -> Iterator[str]:
    others = text.by_reason((one.name, one.what) for one in found if one.relative is None)
    if others:
        yield text.listing(others, _MAX_LINES, "\n")
    in_values = sorted((one for one in found if one.relative is not None), key=_relative_change, reverse=True)
    beyond = [one for one in in_values if not one.is_tolerated]
    within = [one for one in in_values if one.is_tolerated]
    if beyond:
        rows = [[one.name, f"{one.relative:.3g}", f"{one.largest:.3g}"] for one in beyond[:_MAX_LINES]]
        yield text.table(["tensor", "relative change", "largest difference"], rows, _WIDTH)
        more = " --json lists all." if len(beyond) > _MAX_LINES else ""
        yield f"Values differ in {text.counted(len(beyond), 'tensor')}.{more}"
    if within:
        most = f"most in {within[0].name}: by {within[0].relative:.3g}"
        yield f"Values differ within the tolerance in {text.counted(len(within), 'tensor')}, {most}."
    if all(one.is_tolerated for one in found):
        yield "The same names, shapes and ties." if within else "The same names, shapes, ties and values."


def _relative_change(difference: Difference) -> float:
    """A NaN comes first."""
    relative = finite_or_none(difference.relative)
    return math.inf if relative is None else relative
