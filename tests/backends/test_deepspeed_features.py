"""DeepSpeed's features that change where tensors are kept."""

import pytest

import distgroups as dg
from distgroups.backends import LiveModel
from tests.support import models, ranks
from tests.support.jobs import Job, zero_config


def autocast_job(seed, threshold):
    config = zero_config(3, accumulation=2, stage3_param_persistence_threshold=threshold)
    config["torch_autocast"] = {
        "enabled": True,
        "dtype": "bfloat16",
        "lower_precision_safe_modules": ["torch.nn.Linear", "torch.nn.LayerNorm"],
    }
    return Job("zero3", make=lambda: models.tiny(seed, tied=False), accumulation=2, config=config)


def resume_under_autocast(folder, threshold):
    job = autocast_job(0, threshold).train(2)
    dg.save(job.plan, job.model, folder, job.optimizer)
    resumed = autocast_job(1, threshold)
    dg.load(resumed.plan, resumed.model, folder, resumed.optimizer)
    resumed.steps = job.steps
    resumed.train(2)
    assert not any(param.is_external_param for param in resumed.module.parameters())
    return models.distance(resumed.weights(), job.train(2).weights())


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [20, 100_000])
def test_zero3_resumes_exactly_under_autocast(threshold, tmp_path):
    assert ranks.run(2, resume_under_autocast, tmp_path, threshold) == [0, 0]


def gradient_storages():
    job = Job("zero3", bf16=True)
    job.backward()
    live = LiveModel(job.model)
    pieces = [live.adapter(param).gradient(param) for param in job.module.parameters()]
    return {piece.data.untyped_storage().data_ptr() for piece in pieces} == {
        job.optimizer.grad_partitions_flat_buffer.untyped_storage().data_ptr()
    }


def test_zero3_gradients_are_read_where_they_lie():
    assert ranks.run(2, gradient_storages) == [True, True]


def marked_as_zenflow(folder):
    job = Job("zero3").train(1)
    job.optimizer.zenflow = True  # as its config does, which needs a compiled optimizer; the class stays the same
    assert any("ZenFlow" in reason for reason in dg.verify(job.plan, job.model, job.optimizer).skipped)
    with pytest.raises(dg.CheckpointError, match="ZenFlow"):
        dg.save(job.plan, job.model, folder, job.optimizer)


def test_zenflow_under_zero3_is_refused_by_name(tmp_path):
    ranks.run(2, marked_as_zenflow, tmp_path)
