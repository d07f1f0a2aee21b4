"""Convert from inside a job, and compare the result with what `save` writes of the same live state."""

import json

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import distgroups as dg
from distgroups.checkpoint.converting.convert import convert as convert_checkpoint
from distgroups.checkpoint.foreign.contents import Request
from tests.support import models


def convert(source, destination, **request):
    """On the first rank alone."""
    if dist.is_initialized():
        dist.barrier()
    if not dist.is_initialized() or dist.get_rank() == 0:
        convert_checkpoint(str(source), str(destination), Request(**request), 4000, overwrite=False)
    if dist.is_initialized():
        dist.barrier()
    return destination


def tensors_in(folder):
    return {key: tensor for file in folder.rglob("*.safetensors") for key, tensor in load_file(file).items()}


def manifest_in(folder):
    return json.loads(next(folder.glob("distgroups-*/manifest.json")).read_text())


def assert_as_saved(converted, job):
    """Weights, moments and master copies bit for bit, and each parameter's step and options."""
    saved = converted.with_name(f"{converted.name} saved")
    dg.save(job.plan, job.model, saved, job.optimizer)
    found, expected = tensors_in(converted), tensors_in(saved)
    if "head.weight" in found.keys() - expected.keys():  # the source does not show the tie
        assert torch.equal(found.pop("head.weight"), found["embed.weight"])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    found, expected = manifest_in(converted)["optimizer"], manifest_in(saved)["optimizer"]
    assert found["state"] == expected["state"]
    assert rates_by_name(found) == rates_by_name(expected)


def rates_by_name(optimizer):
    groups = optimizer["groups"]
    return {name: [one["options"][key] for key in ("lr", "weight_decay")] for one in groups for name in one["names"]}


def tiny_task():
    return models.tiny(), None, None


def other_task():
    return models.tiny(layers=3), None, None
