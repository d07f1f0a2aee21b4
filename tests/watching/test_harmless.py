"""A watched job is the same job."""

import contextlib
import gc
import os
import random
import sys
import warnings
import weakref
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

import distgroups as dg
from distgroups.backends.libraries import transformers_internals
from tests.support import jobs, models, ranks
from tests.watching.harness import Run, adamw, loader, own_batch, watched


def train_with_dropout(backend, outcomes):
    model = models.tiny()
    model.norm = nn.Sequential(model.norm, nn.Dropout(0.3))
    run = Run(backend, model)
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(dist.get_rank())
    run.train(loader(batch_size=4))
    weights = {name: weight.tolist() for name, weight in jobs.whole_weights(run.model).items()}
    outcomes.append((weights, torch.get_rng_state().tolist(), random.random(), numpy.random.random()))


def with_and_without(backends):
    for backend in backends:
        outcomes = []
        train_with_dropout(backend, outcomes)
        report, _ = watched(train_with_dropout, backend, outcomes, every=4)
        assert report.findings == ()
        assert outcomes[0] == outcomes[1], backend


@pytest.mark.slow
def test_weights_and_random_state_are_the_same_bit_for_bit():
    ranks.run(2, with_and_without, ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"], timeout=200)


def plain_steps(model, optimizer, steps):
    for step in steps:
        model(models.batch(step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


class HostReads(TorchFunctionMode):
    """What would wait for a GPU."""

    count = 0

    def __torch_function__(self, operator, types, args=(), kwargs=None):
        self.count += operator.__name__ in ("item", "tolist", "equal", "__bool__", "__float__", "__int__", "nonzero")
        return operator(*args, **(kwargs or {}))


def test_only_a_look_reads_values():
    model = models.tiny()
    with dg.watch(every=20):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        plain_steps(model, optimizer, range(10))
        with HostReads() as between, mock.patch.object(torch.Tensor, "cpu", autospec=True) as copies:
            plain_steps(model, optimizer, range(10, 19))
        with HostReads() as at_look:
            plain_steps(model, optimizer, [19])
    assert (between.count, copies.call_count) == (0, 0)
    assert at_look.count > 0


def calls_in_a_step_without_a_look(tensors):
    """Of our own functions."""
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("distgroups"):
            calls.append(frame.f_code.co_name)

    with dg.watch() as watcher:
        model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(tensors // 2)))
        optimizer = torch.optim.SGD([{"params": [param]} for param in model.parameters()], lr=0.1)
        for step, batch in enumerate(DataLoader(torch.randn(30, 2)), start=1):
            sys.setprofile(note if step == 20 else None)
            model(batch).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert watcher.report.findings == ()
    return calls


def test_a_step_without_a_look_makes_the_same_few_calls_at_any_number_of_tensors():
    few = calls_in_a_step_without_a_look(2)
    assert 0 < len(few) < 20
    assert calls_in_a_step_without_a_look(40) == few


def registration_hooks_after_ten_steps():
    with dg.watch():
        Run("fsdp1").train()
        return len(nn.modules.module._global_parameter_registration_hooks)


def test_fsdp1_which_registers_each_tensor_in_each_step_is_soon_not_heard():
    assert ranks.run(2, registration_hooks_after_ten_steps) == [0, 0]


class Doubled(torch.optim.SGD):
    """Its step runs the closure, and then has another step of the same optimizer inside it."""

    def step(self, closure):
        closure()
        super().step()


def test_steps_that_are_only_counted_are_counted_exactly(capsys):
    with dg.watch(every=30):
        model = nn.Linear(2, 2)
        plain, doubled = torch.optim.SGD([model.weight], lr=0.1), Doubled([model.bias], lr=0.1)
        for step in range(50):
            model.zero_grad()
            doubled.step(lambda: model(torch.ones(2)).sum().backward())
            if step % 2:
                plain.step()
                model.zero_grad()
                get_optimizer_state_dict(model, plain)  # it takes a step of its own
    summary = capsys.readouterr().err
    assert "50 steps of Doubled, last checked at step 30" in summary
    assert "25 steps of SGD, last checked at step 10" in summary


def warnings_of_torch():
    """Each comes from a function that is hooked, and is laid to a caller of it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD([model.weight], lr=0.1)
        optimizer.add_param_group({"params": [model.bias, model.bias]})
        torch.autograd.backward(model(torch.ones(2)).sum(), grad_variables=[None])
        model._is_replica = True
        model.zero_grad()
    return [(one.filename, one.lineno) for one in caught]


def test_torchs_warnings_are_laid_to_the_same_lines():
    unwatched, with_watch = [], []
    for found, context in ((unwatched, contextlib.nullcontext), (with_watch, dg.watch)):
        with context():
            found += warnings_of_torch()
    assert len(unwatched) == 3
    assert with_watch == unwatched


def test_steps_leaves_the_block_and_the_test_goes_on():
    model, taken = models.tiny(), []
    with dg.watch(steps=5) as watcher:
        optimizer = adamw(model)
        for step in range(20):
            plain_steps(model, optimizer, [step])
            taken.append(step)
    assert (taken, watcher.report.findings) == ([0, 1, 2, 3], ())
    assert optimizer.state[model.embed.weight]["step"] == 5


def test_steps_without_a_block_ends_only_the_watching_of_a_test(capsys):
    model, backward = models.tiny(), torch.autograd.backward
    dg.watch(steps=2)
    plain_steps(model, adamw(model), range(4))
    assert torch.autograd.backward is backward
    assert "2 steps of AdamW" in capsys.readouterr().err


def status_of_a_script_with_steps():
    model = models.tiny()
    dg.watch(steps=2)
    try:
        plain_steps(model, adamw(model), range(4))
    except SystemExit as ending:
        return ending.code
    return "it went on"


def test_steps_without_a_block_ends_a_script():
    assert ranks.run(1, status_of_a_script_with_steps) == [0]


def compile_counts(is_watched):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    graphs = []

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    with dg.watch() if is_watched else contextlib.nullcontext() as watcher:
        model = models.tiny()
        optimizer = adamw(model)
        compiled = torch.compile(model, backend=backend, fullgraph=True)

        @torch.compile(backend=backend)
        def backward_and_clip(tokens):
            compiled(tokens).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        for step in range(12):  # the hooks rest after ten
            backward_and_clip(models.batch(step))
            optimizer.step()
            optimizer.zero_grad()
    assert not is_watched or watcher.report.findings == ()
    return graphs, sum(torch._dynamo.utils.counters["graph_break"].values())


def compiled_both_ways():
    return compile_counts(False), compile_counts(True)


@pytest.mark.slow
def test_torch_compile_sees_the_same_graphs_and_breaks():
    plain, with_watch = ranks.run(2, compiled_both_ways)[0]
    assert plain[0]
    assert with_watch == plain


def test_a_backend_that_was_launched_and_did_not_run_is_not_passed(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    model = models.tiny()
    with dg.watch() as watcher:
        plain_steps(model, torch.optim.SGD(model.parameters(), lr=0.1), [0])
    assert watcher.report.skipped[0].startswith("FSDP (the launcher asked for it, and no wrapper ran instead")


def test_a_check_that_raises_is_listed_and_the_others_go_on(monkeypatch):
    monkeypatch.setattr(transformers_internals, "declared_ties", lambda live: 1 / 0)
    model = models.tiny()
    with dg.watch() as watcher:
        optimizer = adamw(model)
        for step in range(3):
            model(models.batch(step)).backward()
            optimizer.step()
    assert [finding.code for finding in watcher.report.findings] == ["gradients-reused"]
    assert "tie-declared (distgroups failed with ZeroDivisionError: division by zero)" in watcher.report.skipped


def test_it_keeps_no_model_alive_and_closing_removes_every_hook():
    def hooked():
        return torch.autograd.backward, nn.Module.zero_grad, dict(nn.modules.module._global_forward_pre_hooks)

    before = hooked()
    with dg.watch():
        model = models.tiny()
        plain_steps(model, adamw(model), range(3))
        assert hooked() != before
        weight = weakref.ref(model.embed.weight)
        del model
        gc.collect()
        assert weight() is None
    assert hooked() == before


def outlive_the_other(dying_rank):
    with dg.watch() as watcher:
        run = Run("ddp")
        run.train([own_batch(0)])
        dist.barrier()
        if dist.get_rank() == dying_rank:
            os._exit(1)
        for step in range(4):
            with run.model.no_sync():
                run.backward(run.module(own_batch(step)))
            run.optimizer.step()
    return [finding.code for finding in watcher.report.findings]


@pytest.mark.slow
@pytest.mark.parametrize("dying_rank", [0, 1], ids=["the store's host", "another"])
def test_a_rank_that_dies_does_not_hold_up_the_other(dying_rank):
    results = ranks.run(
        2, outlive_the_other, dying_rank, may_die=[dying_rank], store="tcp", env={"RANKS_LEAVE_ALONE": "1"}
    )
    assert results[1 - dying_rank] == ["gradients-reused"]


def keys_left_by_looks():
    run = Run("ddp")
    store = dist.group.WORLD.get_group_store()
    counts = []
    for _ in range(2):
        watched(run.train, every=1)
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
    return counts


def test_looks_leave_nothing_in_the_store():
    first, second = ranks.same(ranks.run(2, keys_left_by_looks, store="tcp"))
    assert first == second
