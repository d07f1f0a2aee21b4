"""Train a watched job, stop and resume it, and hold its weights to those of a run without distgroups' groups."""

import math

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import distgroups as dg
from distgroups.backends.libraries.torch_internals import local_tensor
from scripts.gpu_checks.jobs import FIRST_SCALE_POWER, Job, WholeByHand
from scripts.gpu_checks.watching import require_quiet
from tests.support import models

STEPS = 6
# A step moves a weight by about 1e-2, and weight decay moves one by about 1e-3.
TOLERANCE = 3e-4


def against_one_process(place, is_default_device=False, **kind):
    """Two steps, `save` and `load`, two steps, `Checkpoints`, and two more. Each resume is into a new job."""
    is_whole = kind.get("optimizer") == "whole"
    expected = models.reference(steps=STEPS, optimizer=WholeByHand if is_whole else models.adamw)
    expected_norm = _first_gradient_norm()
    if is_default_device:
        torch.set_default_device(place.device)
    with dg.watch() as watcher:
        job = Job(place.device, **kind)
        _require_placed(job, kind.get("offload", False))
        norm = _gradient_norm_of_first_step(job)
        job.train([1])
        dg.save(job.plan, job.model, place.folder / "saved", job.optimizer)

        job = Job(place.device, seed=1, **kind)
        dg.load(job.plan, job.model, place.folder / "saved", job.optimizer)
        job.train([2, 3])
        job = _resumed(job, 4, place, kind)
        job.train(range(4, STEPS))
    require_quiet(watcher)
    distance = models.distance(_checked_weights(job, place.folder / "end"), expected)
    assert math.isclose(norm, expected_norm, rel_tol=1e-4), f"the gradient norm is {norm}, not {expected_norm}"
    assert distance < TOLERANCE, f"weights are {distance:.1e} from one process's"
    return f"after two resumes, weights are {distance:.1g} from plain torch on the CPU"


def against_unbroken_run(place, **kind):
    """Half precision rounds differently on each device, so the reference is the same job with groups by hand."""
    steps, resumed_at = 12, 8
    unbroken = Job(place.device, by_hand=True, **kind)
    unbroken.train(range(steps))
    dg.save(unbroken.plan, unbroken.model, place.folder / "unbroken")
    with dg.watch() as watcher:
        job = Job(place.device, **kind)
        job.train(range(resumed_at))
        job = _resumed(job, resumed_at, place, kind)
        job.train(range(resumed_at, steps))
    require_quiet(watcher)
    expected = _weights_in(place.folder / "unbroken", job)
    distance = models.distance(_checked_weights(job, place.folder / "end"), expected)
    skipped = FIRST_SCALE_POWER - round(math.log2(unbroken.loss_scale()))
    assert 0 < skipped < resumed_at, f"{skipped} steps overflowed, so the loss scale was not put to the test"
    assert job.loss_scale() == unbroken.loss_scale(), f"the scale is {job.loss_scale()}, not {unbroken.loss_scale()}"
    assert distance < TOLERANCE, f"weights are {distance:.1e} from the unbroken run's"
    return f"after a resume, weights are {distance:.1g} from an unbroken run; both skipped {skipped} of {steps} steps"


def flipped_bit(place):
    job = Job(place.device, "ddp")
    job.train([0])
    assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
    name = "blocks.1.mlp.up.weight"
    if dist.get_rank() == 1:
        job.model.module.get_parameter(name).data.view(torch.int32)[3, 5] ^= 1
    try:
        findings = dg.verify(job.plan, job.model, job.optimizer).findings
    except dg.VerificationError as error:
        findings = error.report.findings
    assert [(one.code, one.names) for one in findings] == [("replicas-differ", (name,))], findings
    return "`verify` names the tensor in which one rank's lowest bit differs"


def _resumed(job, step, place, kind):
    with job.checkpoints(place.folder / "run") as run:
        run.save(step)
    job = Job(place.device, seed=2, **kind)
    with job.checkpoints(place.folder / "run") as run:
        assert run.resume() == step
    return job


def _require_placed(job, offload):
    """So that a silent fallback cannot pass."""
    stepped = [tensor for param_group in job.optimizer.param_groups for tensor in param_group["params"]]
    devices = {local_tensor(tensor).device for tensor in stepped if tensor.numel()}
    assert devices <= {torch.device("cpu") if offload else job.device}, f"the optimizer steps on {devices}"


def _first_gradient_norm():
    model = models.tiny()
    model(models.batch(0)).backward()
    return math.hypot(*(float(param.grad.norm()) for param in model.parameters()))


def _gradient_norm_of_first_step(job):
    stats = {}
    stop = dg.before_step(job.model, job.optimizer, lambda: stats.update(dg.group_stats(job.plan, job.model)))
    job.train([0])
    stop()
    return math.hypot(*(value for key, value in stats.items() if key.startswith("grad_norm/")))


def _checked_weights(job, folder):
    report = dg.verify(job.plan, job.model, job.optimizer)
    assert report.findings == (), report
    dg.save(job.plan, job.model, folder)
    assert dg.digest(job.plan, job.model, version=2) == dg.digest(job.plan, folder, version=2), "the digests differ"
    return _weights_in(folder, job)


def _weights_in(folder, job):
    """As safetensors itself reads them."""
    with torch.device("cpu"):
        stored = {key: tensor for path in folder.glob("model*.safetensors") for key, tensor in load_file(path).items()}
    return {entry.name: stored[entry.name] for entry in job.plan.catalog}
