"""Steps without a look are only counted, however they are taken, and a fault that begins among them is still named."""

import math
import sys

import pytest

import distgroups as dg
from tests.support import ranks
from tests.watching.stepping import KINDS

pytestmark = pytest.mark.slow


def heard_in_a_step(kind, tensors):
    """The hooks that run, and the steps that the watcher has counted in the end."""
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].endswith("quiet_hooks"):
            calls.append(frame.f_code.co_name)

    with dg.watch() as watcher:
        job = KINDS[kind](tensors)
        for step in range(1, 16):
            sys.setprofile(note if step == 14 else None)
            job.step()
        (history,) = watcher.auditor.recorder.histories
    assert watcher.report.findings == (), kind
    return calls, history.step


def heard_in_each_kind():
    return {kind: [heard_in_a_step(kind, tensors) for tensors in (2, 8)] for kind in KINDS}


def test_the_same_few_hooks_rest_at_any_number_of_tensors():
    for kind, (few, more) in ranks.run(1, heard_in_each_kind)[0].items():
        calls, steps = few
        assert few == more, kind
        assert (set(calls), steps) == ({"resting"}, 15), kind


def overflowing(kind, bad_steps, steps):
    with dg.watch(every=80) as watcher:
        job = KINDS[kind](2)
        for step in range(1, steps + 1):
            job.step(math.nan if step in bad_steps else 1.0)
    return [(finding.code, finding.step) for finding in watcher.report.findings]


def late_overflows():
    return [
        overflowing("GradScaler", range(21, 99), 70),
        overflowing("GradScaler", range(21, 99), 69),
        overflowing("GradScaler, fused", range(30, 99), 80),
        overflowing("GradScaler, fused", [*range(20, 40), *range(41, 99)], 80),
        overflowing("ZeRO-2", range(21, 99), 26),
        overflowing("ZeRO-2", [21, 22, 23, 24, 26, 27, 28, 29], 31),
    ]


def test_skipped_steps_are_counted_exactly():
    fifty, one_fewer, fused, fused_with_a_break, engine, engine_with_a_break = ranks.run(1, late_overflows)[0]
    assert (fifty, fused, engine) == ([("not-training", 20)], [("not-training", 80)], [("not-training", 26)])
    assert one_fewer == fused_with_a_break == engine_with_a_break == []


def test_a_rate_in_a_tensor_that_falls_to_zero_asks_for_a_look():
    with dg.watch() as watcher:
        job = KINDS["a rate that is a tensor"](2)
        for step in range(1, 26):
            job.optimizer.param_groups[0]["lr"].mul_(step <= 20)
            job.step()
    assert [finding.step for finding in watcher.report.findings] == [25]
