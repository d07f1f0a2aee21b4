"""The curves of a watched job's report."""

import contextlib
import io
import itertools
import json
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.backends.libraries.torch_internals import collectives_so_far
from tests.support import ranks
from tests.verification.test_step_norms import GROUP_IDS, by_hand, clipped_step, clipping_job

STEPS = 2


def watched_job(backend, report):
    """How many collectives its steps made."""
    with contextlib.redirect_stderr(io.StringIO()), dg.watch(report=report):
        job = clipping_job(backend)
        before = collectives_so_far(dist.group.WORLD)
        for _ in range(STEPS):
            clipped_step(job)
        collectives = collectives_so_far(dist.group.WORLD) - before
        dist.barrier()
    return collectives


def watch_each(backends, folder):
    with_report = {backend: watched_job(backend, folder / f"{backend}.json") for backend in backends}
    return with_report["fsdp2"], watched_job("fsdp2", None)


@pytest.mark.slow
def test_sharded_and_replicated_jobs_have_the_curves_of_one_process_at_no_cost_in_collectives(tmp_path):
    backends = ["fsdp2", "zero0", "zero2"]
    with_report, without = ranks.same(ranks.run(2, watch_each, backends, tmp_path, timeout=200))
    assert with_report == without > 0
    rows = by_hand(STEPS)
    for backend in backends:
        report = json.loads((tmp_path / f"{backend}.json").read_text())
        assert (report["backend"], report["ranks"], report["steps"], report["finished"]) == (backend, 2, STEPS, True)
        assert [curve["group"] for curve in report["curves"]] == GROUP_IDS
        for title, curve in zip(GROUP_IDS, report["curves"], strict=True):
            ratios = [row[f"update_norm/{title}"] / row[f"weight_norm/{title}"] for row in rows]
            assert curve["step"] == [1, 2]
            assert curve["lr"] == [row[f"lr/{title}"] for row in rows]
            assert curve["gradient_norm"] == pytest.approx([row[f"grad_norm/{title}"] for row in rows], rel=1e-4)
            assert curve["update_ratio"] == pytest.approx(ratios, rel=1e-4)


def train_line(steps, report, every):
    """The gradient's norm is the number of the step, until it is clipped to 0.5."""
    with dg.watch(report=report, every=every):
        model = nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, steps + 1):
            model(step * torch.tensor([0.6, 0.8])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    (curve,) = json.loads(report.read_text())["curves"]
    return curve


def test_a_step_without_a_look_reads_no_gradient(tmp_path, monkeypatch):
    calls = []
    original = torch._foreach_norm

    def counting(*args, **kwargs):
        calls.append(sys._getframe(1).f_globals["__name__"].partition(".")[0])
        return original(*args, **kwargs)

    monkeypatch.setattr(torch, "_foreach_norm", counting)
    curve = train_line(45, tmp_path / "report.json", every=20)
    assert curve["step"] == [*range(1, 11), 20, 40]
    assert curve["gradient_norm"] == pytest.approx(curve["step"])
    assert calls.count("distgroups") == 2 * len(curve["step"])


def test_a_long_run_keeps_its_first_steps_its_last_and_an_even_spread(tmp_path, monkeypatch):
    monkeypatch.setattr("distgroups.watching.curves._MOST_STEPS", 32)
    steps = train_line(100, tmp_path / "report.json", every=2)["step"]
    assert (steps[:10], steps[-1]) == (list(range(1, 11)), 100)
    assert 20 < len(steps) <= 32
    assert max(later - earlier for earlier, later in itertools.pairwise(steps)) <= 8


def test_a_group_goes_by_the_scripts_name_unless_another_has_it_too(tmp_path):
    with dg.watch(report=tmp_path / "report.json"):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        labels = [{"name": "encoder"}, {"name": "rest"}, {"name": "rest"}, {}]
        groups = [{"params": [param], **label} for param, label in zip(model.parameters(), labels, strict=True)]
        optimizer = torch.optim.SGD(groups, lr=0.1)
        model(torch.ones(2)).backward()
        optimizer.step()
    report = json.loads((tmp_path / "report.json").read_text())
    assert [group["title"] for group in report["groups"]] == ["encoder", "1", "2", "3"]
    assert [curve["group"] for curve in report["curves"]] == ["encoder", "1", "2", "3"]
