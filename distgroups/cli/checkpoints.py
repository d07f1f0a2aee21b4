"""`digest` and `diff`."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from distgroups.base import text
from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.inspecting.completeness import why_incomplete
from distgroups.checkpoint.inspecting.diff import Difference, compare
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.checkpoint.stored.digests import stored_digests
from distgroups.sharding.checksum import ALGORITHMS

_MAX_LINES = 20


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


def diff(first: str, second: str, as_json: bool) -> int:
    with Checkpoint.open(first) as one, Checkpoint.open(second) as other:
        differences = list(compare(one, other))
    if as_json:
        print(json.dumps({"same": not differences, "differences": [_as_json(one) for one in differences]}, indent=2))
    elif differences:
        _print_differences(differences)
    else:
        print("The same names, shapes, ties and values.")
    return 1 if differences else 0


def _as_json(difference: Difference) -> dict[str, Any]:
    is_number = difference.largest is not None and math.isfinite(difference.largest)  # JSON has no NaN
    return {"name": difference.name, "what": difference.what, "largest": difference.largest if is_number else None}


def _print_differences(differences: Sequence[Difference]) -> None:
    print(text.listing(text.by_reason((one.name, one.what) for one in differences), _MAX_LINES, "\n"))
    sizes = {one.name: one.largest for one in differences if one.largest is not None}
    if sizes:
        worst = max(sizes, key=lambda name: math.inf if math.isnan(sizes[name]) else sizes[name])
        print(f"Values differ in {len(sizes)} tensors, most in {worst}: by {sizes[worst]:.3g}.")
