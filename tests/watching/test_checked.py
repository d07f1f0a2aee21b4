"""The summary lists as checked only what a check had something to look at for, and says why of the rest."""

import contextlib
import io
import json
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import destroy_process_group

import distgroups as dg
from distgroups.verification.coverage import Checked, Coverage, NotChecked
from tests.support import ranks
from tests.support.deepspeed_splits import PipelineJob
from tests.watching.faulty import LossWithHead, train_with_head, wrap_body
from tests.watching.harness import Run, adamw, own_batch

ACROSS_RANKS = {"agreement between ranks", "replicas", "replicas' gradients", "gradient reduction"}


def omissions(watcher):
    """Why, by what."""
    return {what: why for what, _, why in (text.partition(" (") for text in watcher.report.skipped)}


def fit(model, optimizer, steps, before_step=lambda: None):
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def test_an_omission_stands_until_a_look_covers_its_tensors():
    coverage = Coverage()
    coverage.add([NotChecked("updates", "too early"), NotChecked("replicas", "unwrapped", ["a", "b"])])
    coverage.add([Checked("updates"), Checked("replicas", ["a"]), NotChecked("replicas", "unwrapped", ["c"])])
    coverage.add([NotChecked("updates", "too early"), Checked("replicas", ["d"])])
    assert coverage.checked == ["updates", "replicas"]
    assert list(map(str, coverage.not_checked)) == ["replicas of b, c (unwrapped)"]


def test_a_longer_job_has_more_checked():
    seen = {}
    for steps in (1, 3):
        with dg.watch() as seen[steps]:
            model = nn.Linear(2, 2)
            fit(model, adamw(model), steps)
    takes_time = {"discarded gradients", "reused gradients", "updates"}
    assert takes_time.isdisjoint(seen[1].checked)
    assert takes_time <= omissions(seen[1]).keys()
    assert takes_time <= set(seen[3].checked)
    assert takes_time.isdisjoint(omissions(seen[3]))


def test_what_a_job_does_not_have_is_not_listed_as_checked():
    with dg.watch() as watcher:
        model = nn.Linear(2, 2)
        fit(model, adamw(model), 10)
    absent = {"ties", "master weights", "resuming", "clipping", "copies that stages share", *ACROSS_RANKS}
    assert absent.isdisjoint(watcher.checked)
    assert {"resuming", "clipping", "agreement between ranks"} <= omissions(watcher).keys()
    assert "distgroups compare" in watcher.report.skipped[-1]


def test_resuming_and_clipping_are_checked_where_they_are_seen():
    model = nn.Linear(2, 2)
    earlier = adamw(model)
    fit(model, earlier, 1)
    with dg.watch() as watcher:
        optimizer = adamw(model)
        optimizer.load_state_dict(earlier.state_dict())
        fit(model, optimizer, 3, lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    assert {"resuming", "clipping"} <= set(watcher.checked)
    assert {"resuming", "clipping"}.isdisjoint(omissions(watcher))


def test_clipping_as_torchtitan_does_it_is_not_checked():
    def clip():
        norm = nn.utils.get_total_norm([param.grad for param in model.parameters()])
        nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)

    with dg.watch() as watcher:
        model = nn.Linear(2, 2)
        fit(model, adamw(model), 3, clip)
    assert "clipping" not in watcher.checked
    assert "clipping" in omissions(watcher)


def test_a_warning_about_a_late_optimizer_is_withdrawn_aloud(capsys):
    with dg.watch() as watcher:
        model = nn.Linear(2, 2)
        early, late = torch.optim.SGD([model.weight], lr=0.1), torch.optim.SGD([model.bias], lr=0.1)
        fit(model, early, 50)
        assert "not-training" not in capsys.readouterr().err
        fit(model, early, 50)
        assert "distgroups: not-training (warning)" in capsys.readouterr().err
        late.step()
    assert "the warning not-training is withdrawn" in capsys.readouterr().err
    assert watcher.report.findings == ()


def test_nan_after_the_last_look_is_named_although_the_model_is_gone_by_the_end():
    def main():
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        fit(model, optimizer, 16)
        fit(model, optimizer, 4, lambda: model.weight.grad.fill_(torch.nan))
        return weakref.ref(optimizer)

    torch.optim.SGD([torch.ones(1)])  # a process's first optimizer may be caught in a cycle
    with dg.watch() as watcher:
        assert main()() is None
    assert [(finding.code, finding.step) for finding in watcher.report.findings] == [("not-finite", 20)]
    assert "steps 11 to 20" in omissions(watcher)


def test_a_cuda_graph_that_is_captured_between_looks_is_not_checked():
    capturing = mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True)
    with mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", lambda: None), dg.watch() as watcher:
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        fit(model, optimizer, 11)
        torch.cuda.CUDAGraph.capture_begin()
        with capturing:
            fit(model, optimizer, 1)
    assert "what is captured in a CUDA graph" in watcher.report.skipped


def with_compiled_steps():
    results = []
    for eager_steps in (0, 2):
        with dg.watch() as watcher:
            model = nn.Linear(2, 2)
            optimizer = adamw(model)
            fit(model, optimizer, eager_steps)
            compiled_step = torch.compile(lambda optimizer: optimizer.step(), backend="eager")
            for _ in range(12):
                model(torch.ones(2)).sum().backward()
                compiled_step(optimizer)
                optimizer.zero_grad()
        codes = [finding.code for finding in watcher.report.findings]
        results.append((codes, "steps inside compiled code" in omissions(watcher), "updates" in watcher.checked))
    return results


@pytest.mark.slow
def test_compiled_steps_are_not_checked_and_not_taken_for_missing():
    assert ranks.run(1, with_compiled_steps) == [[(["nothing-watched"], True, False), ([], True, True)]]


def covered(script, *args):
    with contextlib.redirect_stderr(io.StringIO()), dg.watch() as watcher:
        script(*args)
    return set(watcher.checked), omissions(watcher)


def train_on(backend):
    Run(backend).train(map(own_batch, range(3)))


def train_with_an_unused_head():
    model = wrap_body("ddp")
    train_with_head(LossWithHead(model, dist.get_rank(), first_use=100), model)


def train_models_that_differ():
    model = nn.Linear(2, 2 + dist.get_rank())
    fit(model, adamw(model), 3)


def covered_on_ranks():
    found = {backend: covered(train_on, backend) for backend in ("ddp", "fsdp2", "zero3")}
    return found | {"head": covered(train_with_an_unused_head), "apart": covered(train_models_that_differ)}


@pytest.mark.slow
def test_each_backend_lists_what_it_has():
    found = ranks.run(2, covered_on_ranks, store="tcp")[0]
    checked = {name: its_checked for name, (its_checked, _) in found.items()}
    left_out = {name: its_omissions for name, (_, its_omissions) in found.items()}
    assert ACROSS_RANKS | {"ties", "reused gradients"} <= checked["ddp"]
    assert checked["fsdp2"] & ACROSS_RANKS == {"agreement between ranks", "gradient reduction"}
    assert "replicas of sharded tensors and experts" in left_out["fsdp2"]
    assert "master weights" in checked["zero3"] - checked["ddp"]
    assert "reused gradients" not in checked["zero3"]
    assert {"replicas of head.bias, head.weight", "gradient reduction of head.weight, head.bias"} <= set(
        left_out["head"]
    )
    assert ACROSS_RANKS.isdisjoint(checked["apart"])
    assert "agreement between ranks" in left_out["apart"]


def one_step_and_no_barrier():
    """Rank 0 posts first, and must still learn the outcome before its process group goes."""
    with contextlib.redirect_stderr(io.StringIO()), dg.watch() as watcher:
        run = Run("ddp")
        run.backward(run.module(own_batch(0)))
        store = dist.group.WORLD.get_group_store()
        if dist.get_rank() == 1:
            store.wait(["rank 0 has stepped"])
        run.step()
        store.set(f"rank {dist.get_rank()} has stepped", "")
        destroy_process_group()
    return [finding.code for finding in watcher.report.findings]


def test_a_job_that_destroys_its_process_group_at_once_learns_of_its_last_look():
    assert ranks.run(2, one_step_and_no_barrier, env={"RANKS_LEAVE_ALONE": "1"}) == [["gradients-differ"]] * 2


def pipeline_report(path):
    with contextlib.redirect_stderr(io.StringIO()) as printed, dg.watch(report=path):
        job = PipelineJob(2, 0).train(range(2))
    return printed.getvalue(), len(job.plan.catalog)


@pytest.mark.slow
def test_a_deepspeed_pipeline_is_shown_with_all_of_its_stages(tmp_path):
    (summary, first_size), (_, second_size) = ranks.run(2, pipeline_report, tmp_path / "audit.json", store="tcp")
    groups = json.loads((tmp_path / "audit.json").read_text())["groups"]
    sizes = [sum(group["tensors"] for group in groups if group["stage"] == stage) for stage in (0, 1)]
    assert sizes == [first_size, second_size]
    assert "PipelineModule in 2 stages" in summary
