"""`gather` and `update` on the device, and what NCCL keeps outside torch's allocator for their connections."""

import torch
import torch.distributed as dist

import distgroups as dg
from scripts.gpu_checks.jobs import Job
from tests.support import models


def round_trip(place):
    job = Job(place.device, "fsdp2")
    job.train([0])
    expected = {name: param.full_tensor().detach() for name, param in job.model.named_parameters()}
    gathered = dict(dg.gather(job.plan, job.model, select=dg.where("*")))
    torch.testing.assert_close(gathered, expected, rtol=0, atol=0)  # it compares the devices too

    engine = models.tiny(seed=1).to(place.device, torch.bfloat16)
    dg.update(job.plan, engine, dg.gather(job.plan, job.model, dtype=torch.bfloat16))
    halved = dg.digest(job.plan, job.model, dtype=torch.bfloat16)
    assert dg.digest(job.plan, engine.state_dict()) == halved, "the bf16 copy does not have the trainer's weights"

    copy = Job(place.device, "fsdp2", seed=1)
    dg.update(copy.plan, copy.model, {name: tensor.cpu() for name, tensor in dg.gather(job.plan, job.model, to=0)})
    assert dg.digest(copy.plan, copy.model) == dg.digest(job.plan, job.model), "rank 0's tensors have not arrived"
    return f"{len(gathered)} tensors equal full_tensor()'s, and reach a bf16 copy as a stream and shards from rank 0"


def connections(place):
    """Rank 0 owns the one file and is connected to all, so the last rank stands for the others."""
    job = Job(place.device, "fsdp2")
    job.train([0])
    dg.digest(job.plan, job.model)  # it loads the kernels that a save needs too
    numbers = torch.zeros(dist.get_world_size(), device=place.device)
    calls = {
        "the first save": lambda: dg.save(job.plan, job.model, place.folder / "saved"),
        "the first gather": lambda: list(dg.gather(job.plan, job.model)),
        "torch's all-to-all after them": lambda: dist.all_to_all_single(torch.empty_like(numbers), numbers),
    }
    figures = []
    for title, call in calls.items():
        before = _megabytes_outside_allocator(place.device)
        call()
        rises = [None] * dist.get_world_size()
        dist.all_gather_object(rises, _megabytes_outside_allocator(place.device) - before)
        figures.append(f"{title} {rises[0]:.0f} and {rises[-1]:.0f}")
    assert dg.digest(job.plan, place.folder / "saved") == dg.digest(job.plan, job.model), "the files differ"
    if place.device.type != "cuda":
        return "the calls ran; a CPU has no such memory to measure"
    return f"MB more outside torch's allocator, on the first and the last rank: {'; '.join(figures)}"


def _megabytes_outside_allocator(device):
    """Of the whole card, so other processes on it count."""
    if device.type != "cuda":
        return 0.0
    torch.cuda.synchronize(device)
    free, total = torch.cuda.mem_get_info(device)
    return (total - free - torch.cuda.memory_reserved(device)) / 1e6
