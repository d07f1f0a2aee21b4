"""Run training scripts under `dg.watch`, many in one start of the ranks. A comment marks the cause of each fault."""

import contextlib
import gc
import io
import linecache

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import distgroups as dg
from distgroups.base.report import merged
from tests.support import jobs, models, ranks
from tests.support.backends import WORLDS

STEPS = 10
# A third rank makes shards uneven. These have none, or cut them as another backend does.
ON_TWO_RANKS = dict.fromkeys(["ddp", "ddp_unused", "fsdp1_NO_SHARD", "fsdp1_flat", "zero0", "zero1"], 2)
ROWS = torch.cat([models.batch(step) for step in range(4)])


def adamw(model, lr=1e-2, **options):
    return torch.optim.AdamW(model.parameters(), lr=lr, **options)


def own_batch(step, rank=None):
    return models.batch(1000 * (dist.get_rank() if rank is None else rank) + step)[:4]


def loader(batch_size=8, **options):
    sampler = DistributedSampler(ROWS, **options)  # cause: sampler-seeds-differ
    return DataLoader(ROWS, batch_size=batch_size, sampler=sampler)


def wrap(backend, model):
    if backend.startswith("ddp"):
        return DistributedDataParallel(model, find_unused_parameters=backend == "ddp_unused")
    if backend == "fsdp1_flat":
        return jobs.fsdp1(model, use_orig_params=False)
    if backend.startswith("fsdp1"):
        return jobs.fsdp1(model, backend[6:] or "FULL_SHARD")
    if backend == "fsdp2":
        return jobs.fsdp2(model)
    if backend == "hsdp":
        return jobs.fsdp2(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    for block in model.blocks:
        parallelize_module(block.mlp, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return jobs.fsdp2(model, mesh["dp"]) if backend == "fsdp2_tp" else model


class Run:
    """A model and its optimizer on a backend, as a script with no plan would set them up."""

    def __init__(self, backend, model=None, optimizer=adamw, accumulation=1, config=None):
        self.module = model = models.tiny() if model is None else model
        self.is_zero = backend.startswith("zero")
        whole = sum(getattr(param, "ds_numel", param.numel()) for param in model.parameters())
        if self.is_zero:
            config = jobs.zero_config(int(backend[4]), accumulation=accumulation) | (config or {})
            self.optimizer = optimizer(model)
            arguments = {"model": model, "optimizer": self.optimizer, "config": config}
            self.model, *_ = deepspeed.initialize(**arguments)  # cause: lr-flattened
            assert self.model.dp_world_size == dist.get_world_size()
        else:
            self.model = wrap(backend, model)
            self.optimizer = optimizer(self.model)
        held = [param for param_group in self.optimizer.param_groups for param in param_group["params"]]
        is_sharded = sum((one.to_local() if isinstance(one, DTensor) else one).numel() for one in held) < whole
        assert is_sharded or backend.startswith(("ddp", "zero0", "fsdp1_NO_SHARD")) or dist.get_world_size() == 1

    def backward(self, loss):
        self.model.backward(loss) if self.is_zero else loss.backward()  # cause: gradient-missing not-training

    def step(self):
        if self.is_zero:
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def train(self, batches=None):
        for batch in map(own_batch, range(STEPS)) if batches is None else batches:
            self.backward(self.model(batch))
            self.step()


def watched(script, *args, **options):
    """The report on this rank, and what it printed."""
    gc.collect()  # so that no model of an earlier script is mistaken for this one's
    with contextlib.redirect_stderr(io.StringIO()) as printed, dg.watch(**options) as watcher:
        _kept = script(*args)
        dist.barrier()
    report = watcher.report
    assert not [what for what in report.skipped if "distgroups failed" in what or what.startswith("some steps")], report
    return report, printed.getvalue()


def _watch_each(scripts, backend):
    return [watched(script, backend) for script in scripts]


def reports(scripts, backend, world=None):
    """By script. Just one rank must have said each finding."""
    by_rank = ranks.run(world or WORLDS.get(backend, 3), _watch_each, scripts, backend, timeout=200, store="tcp")
    found = {}
    for script, results in zip(scripts, zip(*by_rank, strict=True), strict=True):
        found[script] = merged(report for report, _ in results)
        printed = "".join(text for _, text in results)
        for finding in found[script].findings:
            assert printed.count(finding.message.splitlines()[0]) == 1, f"{script.__name__} printed:\n{printed}"
        assert found[script].findings or "distgroups: " not in printed, f"{script.__name__} printed:\n{printed}"
    return found


def cause_of(finding):
    """The codes that the comment on the finding's line lists."""
    if finding.line is None:
        return []
    file, _, number = finding.line.rpartition(":")
    return linecache.getline(file, int(number)).partition("# cause:")[2].split()
