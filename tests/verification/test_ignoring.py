import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.support import models, ranks
from tests.verification.faults import codes_of, raised


def with_wrong_decay():
    model = models.tiny()
    plan = models.plan_of(model, momentum=0.9)
    optimizer = models.adamw(plan.groups(model))
    optimizer.param_groups[0]["weight_decay"] = 0.5
    return plan, model, optimizer


def test_ignored_codes_are_left_out_and_listed():
    job = with_wrong_decay()
    assert codes_of(*job) == ["option-differs", "option-unused"]
    assert codes_of(*job, ignore="option-differs") == ["option-unused"]
    report = dg.verify(*job, ignore=iter(["option-unused", "option-differs"]))
    assert report.findings == ()
    assert {"option-differs (ignored)", "option-unused (ignored)"} < set(report.skipped)


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        ("option-difers", "Did you mean option-differs"),
        (["lr-bent", 3], "not 3"),
        (True, "not True"),
        ("rank-absent", "nothing was checked"),
        (["rank-failed"], "nothing was checked"),
    ],
)
def test_what_cannot_be_ignored_is_refused(ignore, message):
    with pytest.raises(dg.ConfigError, match=message):
        dg.verify(*with_wrong_decay(), ignore=ignore)


def test_an_ignored_stale_catalog_hides_nothing():
    plan, model, optimizer = with_wrong_decay()
    model.extra = nn.Linear(2, 2)
    optimizer.param_groups[0]["params"].append(model.extra.weight)
    model.norm.requires_grad_(False)
    del model.blocks[1].gain
    assert codes_of(plan, model, optimizer) == ["catalog-stale"]
    assert "option-differs" in codes_of(plan, model, optimizer, ignore="catalog-stale")


def differences():
    rank = dist.get_rank()
    model = models.tiny(seed=rank, layers=1 + rank)
    found = [codes_of(dg.Catalog.of(model), model, ignore=ignore) for ignore in ((), "ranks-differ-model")]

    model = models.tiny()
    plan = models.plan_of(model, lr=0.1 + rank)
    optimizer = torch.optim.AdamW(plan.groups(model))
    found += [codes_of(plan, model, optimizer, ignore=ignore) for ignore in ((), "ranks-differ-plan")]

    layout = dg.Layout(stage=rank, shared={"table": "embed.weight"})
    found += [codes_of(plan, model, ignore=ignore, layout=layout) for ignore in ((), "shared-options-differ")]
    return found, raised(plan, ignore=["lr-bent"] if rank else []).findings[0].code


def test_an_ignored_difference_does_not_hide_what_it_would_explain():
    found, with_other_arguments = ranks.same(ranks.run(2, differences))
    assert found == [
        ["ranks-differ-model"],
        ["replicas-differ"],
        ["ranks-differ-plan"],
        ["ranks-differ-optimizer"],
        ["shared-options-differ"],
        [],
    ]
    assert with_other_arguments == "ranks-differ-arguments"
