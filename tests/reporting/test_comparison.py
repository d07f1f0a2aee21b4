"""What a report shows of a comparison."""

import pytest

from distgroups.comparing.judging import judge
from distgroups.comparing.outcome import completed
from distgroups.reporting.outcome import Ending
from tests.comparing.recorded import adamw, record
from tests.reporting.outcomes import outcome


def compared(steps=2, **changes):
    job = record(2, steps=2, **changes)
    for tensor in job.tensors.values():
        tensor.group = "all"
    return completed(outcome(tool="compare"), judge(job, record(steps=2)), job, 0, steps)


def test_only_the_faulty_tensors_place_is_beyond_rounding():
    def after_passes(model, number):
        model.head.weight.grad *= 1.5 if number == 2 else 1

    found = compared(after_passes=after_passes)
    (wrong,) = [distance for distance in found.distances if distance.is_outside]
    assert (wrong.quantity, wrong.name, wrong.step) == ("gradient", "head.weight", 2)
    assert wrong.distance == pytest.approx(0.5, rel=1e-3)
    assert len(found.distances) > 5


def test_an_update_that_the_verdict_blames_is_marked():
    found = compared()
    assert (found.report.ok, [one for one in found.distances if one.is_outside]) == (True, [])

    def overshooting(params):
        optimizer = adamw(params)
        optimizer.register_step_post_hook(lambda *args: params[-1].data.mul_(1.01))
        return optimizer

    found = compared(optimizer=overshooting)
    assert [(one.quantity, one.name) for one in found.distances if one.is_outside] == [("update", "head.weight")]


def test_the_curves_are_the_jobs_to_within_the_sketches_error():
    norms, ratios = [], []

    def after_passes(model, number):
        norms.append(sum(float(param.grad.square().sum()) for param in model.parameters()) ** 0.5)
        weights = sum(float(param.detach().square().sum()) for param in model.parameters())
        moving = sum(int(param.grad.abs().gt(1e-7).sum()) for param in model.parameters())
        ratios.append(1e-3 * (moving / weights) ** 0.5)  # Adam's first step moves each element by the rate

    found = compared(after_passes=after_passes)
    (curve,) = found.curves
    assert [(point.step, point.lr) for point in curve.points] == [(1, 1e-3), (2, 1e-3)]
    assert [point.gradient_norm for point in curve.points] == pytest.approx(norms, rel=0.15)
    assert curve.points[0].update_ratio == pytest.approx(ratios[0], rel=0.15)
    assert (found.ranks, found.steps, found.ending, found.exit_status) == (2, 2, Ending.STOPPED, None)
    assert compared(steps=5).ending is Ending.FINISHED
