import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.support import models, ranks
from tests.support.jobs import Job
from tests.verification.faults import codes_of, only_finding, raised


def summary(*args):
    report = dg.verify(*args, raise_on_error=False)
    return [(finding.code, finding.severity, finding.names) for finding in report.findings]


def local_values(tensor):
    return getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor)).data.view(-1)


def spoilt(backend):
    """The first group, and so its flat master copy and moments, holds the embedding alone."""
    job = Job(backend).train(1)
    (stepped,) = job.client.param_groups[0]["params"] or [job.optimizer.fp32_partitioned_groups_flat[0]]
    found = {}
    for where, tensor in (("stepped", stepped), ("moment", job.client.state[stepped]["exp_avg_sq"])):
        values = local_values(tensor)
        for value in (math.nan, math.inf):
            before = values.clone()
            if dist.get_rank() == 0:
                values[0] = value
            report = dg.verify(
                job.plan, job.model, job.optimizer, raise_on_error=False, ignore=["replicas-differ", "master-differs"]
            )
            found[where, str(value)] = [(one.code, one.severity, one.names, one.ranks) for one in report.findings]
            values.copy_(before)
    return found


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_nan_is_an_error_and_inf_a_warning(backend):
    assert ranks.same(ranks.run(2, spoilt, backend)) == {
        (where, value): [("not-finite", severity, ("embed.weight",), (0,))]
        for where in ("stepped", "moment")
        for value, severity in (("nan", "error"), ("inf", "warning"))
    }


def materialized():
    with torch.device("meta"):
        model = models.tiny()
    return dg.materialize(model, "cpu")


def never_loaded(backend):
    job = Job(backend, make=materialized, bf16=True)
    before = summary(job.plan, job.model, job.optimizer)
    if job.is_zero:  # it may skip a step whose gradients are NaN
        return before, None
    return before, raised(job.plan, job.train(1).model, job.optimizer).findings[0].code


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero0", "zero2", "zero3"])
def test_what_materialize_left_is_a_warning_until_it_is_stepped(backend):
    ((code, severity, names),), after = ranks.same(ranks.run(2, never_loaded, backend))
    assert (code, severity) == ("not-finite", "warning")
    assert set(names) == {"temperature", *dict(models.tiny().named_parameters())}
    assert after == (None if backend.startswith("zero") else "not-finite")


def test_other_nan_is_an_error_and_buffers_may_hold_inf():
    model = models.tiny()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    catalog = dg.Catalog.of(model)
    assert codes_of(catalog, model) == []
    model.norm.bias.data.fill_(math.nan)
    model.temperature.fill_(math.nan)
    expected = [("not-finite", "error", ("norm.bias",)), ("not-finite", "warning", ("temperature",))]
    assert summary(catalog, model) == expected
    assert codes_of(catalog, model, ignore="not-finite") == []


def swapped_rows():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2).flip(0) if dist.get_rank() else torch.eye(2)
    return dg.verify(dg.Catalog.of(model), model, raise_on_error=False)


def test_replicas_whose_rows_are_swapped():
    found = only_finding(2, swapped_rows)
    assert (found.code, found.names) == ("replicas-differ", ("weight",))
