"""What distgroups does not know of another library, it says that it does not know."""

import warnings

import pytest
import torch

import distgroups as dg
from distgroups.backends.upstream import reads
from tests.support import ranks
from tests.support.jobs import Job


@pytest.mark.parametrize("owner", [torch.nn.PReLU(), torch.ones(1), torch.optim, torch.optim.SGD], ids=type)
def test_an_attribute_that_the_library_lacks_names_its_version(owner):
    with pytest.raises(dg.BackendError, match="internals of torch 2"):
        reads("torch")(lambda: owner._moved)()


@pytest.mark.parametrize("owner", [None, {}, dg.Report(), dg.Report, dg.recipes], ids=type)
def test_our_own_attribute_error_is_not_blamed_on_the_library(owner):
    with pytest.raises(AttributeError, match="misspelled"):
        reads("torch")(lambda: owner.misspelled)()


def subclassed(backend, folder):
    job = Job(backend, bf16=True).train(1)
    dg.save(job.plan, job.model, folder, job.optimizer)
    job.optimizer.__class__ = type("Elsewhere", (type(job.optimizer),), {})
    before = dg.digest(job.plan, job.model, version=2)
    for call in (dg.save, dg.load):
        with pytest.raises(dg.CheckpointError, match="Elsewhere"):
            call(job.plan, job.model, folder, job.optimizer)
    with pytest.raises(dg.CheckpointError, match="Elsewhere"):  # its master weights would undo the load
        dg.load(job.plan, job.model, folder)
    dg.save(job.plan, job.model, folder / "weights")
    assert dg.digest(job.plan, folder / "weights", version=2) == before
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stats = dg.group_stats(job.plan, job.model, job.optimizer)
    assert all(key.startswith("weight_norm") for key in stats)
    assert "Elsewhere" in str(caught[0].message)
    return dg.verify(job.plan, job.model, job.client)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero0", "zero2", "zero3"])
def test_a_subclass_of_a_deepspeed_optimizer_is_not_taken_for_its_parent(backend, tmp_path):
    report = ranks.same(ranks.run(2, subclassed, backend, tmp_path))
    assert report.findings == ()
    unknown = [what.partition(" (")[0] for what in report.skipped if "Elsewhere" in what]
    assert {"the optimizer", "master weights"} <= set(unknown)


def hooked_twice():
    job, calls = Job("zero2"), []
    stop_first = dg.before_step(job.model, job.optimizer, lambda: calls.append("first"))
    stop_second = dg.before_step(job.model, job.optimizer, lambda: calls.append("second"))
    for stop in (stop_first, stop_second):
        job.train(1)
        stop()
    job.train(1)
    return calls, "step" in vars(job.optimizer)


def test_step_hooks_on_deepspeed_leave_no_trace():
    assert ranks.same(ranks.run(2, hooked_twice)) == (["second", "first", "second"], False)
