"""A watched job is the same job."""

import contextlib
import gc
import os
import random
import weakref
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

import distgroups as dg
from distgroups.backends.models.adapter import Adapter
from tests.support import jobs, models, ranks
from tests.support.backends import WORLDS
from tests.watching.harness import Run, adamw, loader, own_batch, watched


def train_with_dropout(backend, outcomes):
    model = models.tiny()
    model.norm = nn.Sequential(model.norm, nn.Dropout(0.3))
    run = Run(backend, model)
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(dist.get_rank())
    run.train(loader(batch_size=2))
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
    ranks.run(WORLDS["ddp"], with_and_without, ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"], timeout=200)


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

        for step in range(4):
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
    monkeypatch.setattr(Adapter, "is_merged", lambda adapter, tensor: 1 / 0)
    model = models.tiny()
    with dg.watch() as watcher:
        optimizer = torch.optim.AdamW([{"params": model.parameters()}, {"params": [], "weight_decay": 0.0}])
        for step in range(3):
            model(models.batch(step)).backward()
            optimizer.step()
    assert [finding.code for finding in watcher.report.findings] == ["gradients-reused"]
    assert "decay-misfiled (distgroups failed with ZeroDivisionError: division by zero)" in watcher.report.skipped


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
