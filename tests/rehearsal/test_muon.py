"""A plan with Muon is rehearsed on every backend, to the same tolerance as any other."""

import pytest
import torch

import distgroups as dg
from distgroups.rehearsal import run
from distgroups.rehearsal.exact_muon import ExactMuon
from distgroups.rehearsal.models import EMBEDDED, load_task
from distgroups.rehearsal.training import Job, train_alone
from tests.rehearsal.test_rehearsal import without_options


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "muon.yaml"
    path.write_text("version: 1\ndefaults: {lr: 1.0e-3, weight_decay: 0.1}\nrecipes: [no_decay, muon]\n")
    return str(path)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_it_passes_on_flat_shards_where_sums_round_differently(cli, recipe):
    status, text = cli("rehearse", "--backend", "zero3", "--ranks", 3, "--recipe", recipe)
    assert status == 0, text
    assert "zero3 x3" in text, text
    assert "The updates are within" in text, text


@pytest.mark.parametrize("fault", [{"lr": 1}, {"weight_decay": 0}, {"lr": 1.02}], ids=str)
def test_the_tolerance_fails_muons_dropped_decay_and_wrong_lr(recipe, fault):
    rehearsal, task = run.Rehearsal(Job(EMBEDDED, recipe)), load_task(EMBEDDED, False)
    rules = [dg.recipes.no_decay(), dg.recipes.muon(), dg.where(role="attention", ndim=2).scale(**fault)]
    plan = dg.Plan(rehearsal.plan.catalog, *rules, lr=1e-3, weight_decay=0.1)
    verdict = rehearsal.references.judge(without_options(train_alone(task, plan, rehearsal.job, rehearsal.device)))
    assert [finding.code for finding in verdict.report.findings] == ([] if fault == {"lr": 1} else ["update-differs"])


@pytest.mark.parametrize(("optimizer_class", "rounds"), [(ExactMuon, False), (torch.optim.Muon, True)])
def test_the_rehearsals_muon_does_not_round(optimizer_class, rounds):
    weight = torch.nn.Parameter(torch.zeros(8, 12))
    weight.grad = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    # Newton-Schulz applies a polynomial to each singular value.
    left, values, right = torch.linalg.svd(weight.grad.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    optimizer_class([weight], lr=1.0, weight_decay=0.0).step()
    assert ((weight + left @ values.diag() @ right).abs().max() > 1e-5) == rounds
