import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.support import models, ranks
from tests.verification.faults import only_finding, raised


def reorder(mapping, key):
    mapping[key] = mapping.pop(key)


MODEL_FAULTS = {
    "layers": (lambda model: model.blocks.append(models.Block()), "blocks.2.gain"),
    "shape": (lambda model: setattr(model, "norm", nn.LayerNorm(11)), "norm.weight"),
    "dtype": (lambda model: model.norm.half(), "norm.weight"),
    "tie": (lambda model: setattr(model.head, "weight", nn.Parameter(model.embed.weight.data.clone())), "head.weight"),
    "frozen": (lambda model: model.norm.bias.requires_grad_(False), "norm.bias"),
    "parameter order": (lambda model: reorder(model.norm._parameters, "weight"), "norm.weight"),
    "buffer order": (lambda model: reorder(model._buffers, "temperature"), "temperature"),
}


def model_differs(fault, odd):
    model = models.tiny()
    model.register_buffer("cache", torch.zeros(()), persistent=False)
    if dist.get_rank() == odd:
        MODEL_FAULTS[fault][0](model)
    return raised(models.plan_of(model))


@pytest.mark.parametrize(("fault", "odd"), [*((fault, 2) for fault in MODEL_FAULTS), ("shape", 0)])
def test_a_rank_with_another_model_is_named(fault, odd):
    found = only_finding(3, model_differs, fault, odd)
    assert (found.code, found.ranks) == ("ranks-differ-model", (odd,))
    assert MODEL_FAULTS[fault][1] in found.names


def live_order_differs():
    model = models.tiny()
    plan = models.plan_of(model)
    if dist.get_rank() == 1:
        reorder(model.norm._parameters, "weight")
    return raised(plan, model)


def test_the_live_models_are_compared_too_not_only_their_catalogs():
    found = only_finding(3, live_order_differs)
    assert (found.code, found.ranks) == ("ranks-differ-model", (1,))


def plan_differs(fault):
    odd = dist.get_rank() == 1
    plan = models.plan_of(models.tiny(), **(fault if odd else {}))
    if odd and not fault:
        plan._planned_groups = plan.planned_groups[::-1]
    return raised(plan)


@pytest.mark.parametrize(
    ("fault", "said"),
    [({"lr": 0.03}, "lr 0.01 on ranks 0, 2, 0.03 on rank 1"), ({"betas": (0.9, 0.95)}, "betas"), ({}, "another order")],
)
def test_a_rank_with_other_options_or_another_group_order_is_named(fault, said):
    found = only_finding(3, plan_differs, fault)
    assert (found.code, found.ranks) == ("ranks-differ-plan", (1,))
    assert said in found.message


def absent(missing):
    plan = models.plan_of(models.tiny())
    dist.barrier()
    report = None if dist.get_rank() in missing else raised(plan, timeout=2)
    dist.barrier()  # the job's own group still works, and so does the next check
    assert dg.verify(plan, timeout=30).ok
    return report


@pytest.mark.slow
@pytest.mark.parametrize("missing", [(2,), (0, 3)])
def test_ranks_that_never_arrive_are_named(missing):
    (found,) = ranks.same([report for report in ranks.run(4, absent, missing) if report]).findings
    assert (found.code, found.ranks) == ("rank-absent", missing)


def fails_inside():
    model = models.tiny()
    return raised(models.plan_of(model), model, layout=dg.Layout(local=lambda entry: 1 / (dist.get_rank() - 1) > 5))


def test_a_rank_that_fails_inside_the_check_fails_all():
    found = only_finding(3, fails_inside)
    assert (found.code, found.ranks) == ("rank-failed", (1,))
    assert "ZeroDivisionError" in found.message


def other_arguments():
    model = models.tiny()
    return raised(models.plan_of(model), model, values=dist.get_rank() != 2)


def test_ranks_that_ask_for_different_checks_are_named():
    found = only_finding(3, other_arguments)
    assert (found.code, found.ranks) == ("ranks-differ-arguments", (2,))


def test_a_report_on_a_large_model_fits_a_screen_and_its_json_has_the_rest():
    model = models.tiny(layers=100)
    plan = models.plan_of(model)
    model.blocks.requires_grad_(False)
    report = raised(plan, model)
    assert len(str(report).splitlines()) < 12
    assert "blocks.{0..99}.gain" in str(report)
    assert len(json.loads(report.to_json())["findings"][0]["names"]) == 700
