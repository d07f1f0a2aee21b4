"""Saving and loading 1.1 GB of fp32 weights and a tenth of that, beside each backend's way to a whole checkpoint."""

import functools
import itertools
import os
import tempfile
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from safetensors.torch import load_file

import distgroups as dg
from distgroups.checkpoint.inspecting.diff import compare
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from scripts.benchmarks.measuring import extra_megabytes, on_ranks, race, seconds
from tests.support import jobs, models

FILE_BYTES = 200_000_000
WIDTHS = (1024, 288)


def llama(width):
    sizes = {"vocab_size": 16000, "hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 15}
    return models.llama(**sizes, num_attention_heads=8, tie_word_embeddings=False)


def dcp_peers(job, fresh):
    def save():
        writer = dcp.HuggingFaceStorageWriter(
            str(folder := fresh("peer")), save_distributed=True, enable_consolidation=True
        )
        dcp.save(job.model.state_dict(), storage_writer=writer)
        return folder

    saved = save()
    return save, lambda: dcp.load(job.model.state_dict(), storage_reader=dcp.HuggingFaceStorageReader(str(saved)))


def deepspeed_peers(job, fresh):
    def save():
        job.model.save_checkpoint(folder := fresh("peer"))
        if dist.get_rank() == 0:
            convert_zero_checkpoint_to_fp32_state_dict(folder, folder / "whole", safe_serialization=True)
        return folder

    def load():
        """As transformers loads a whole checkpoint under ZeRO-3: gather a module, fill it on rank 0, scatter."""
        values = load_file(saved / "whole" / "model.safetensors") if dist.get_rank() == 0 else {}
        for name, param in job.module.named_parameters():
            with deepspeed.zero.GatheredParameters([param], modifier_rank=0):
                if values:
                    param.data.copy_(values[name])

    saved = save()
    dist.barrier()
    return save, load, lambda: job.model.load_checkpoint(saved)


def measure(backend, width, root):
    make = functools.partial(llama, width)
    config = dg.deepspeed_config(models.plan_of(make()), stage=3, micro_batch_size=1) if backend == "zero3" else None
    job, counter = jobs.Job(backend, make=make, config=config), itertools.count()

    def fresh(name):
        return root / f"{name}-{next(counter)}"

    def save(folder=None):
        dg.save(job.catalog, job.model, folder or fresh("ours"), max_file_bytes=FILE_BYTES)

    memory = [
        extra_megabytes(lambda: save(root / "kept")),
        extra_megabytes(lambda: dg.load(job.catalog, job.model, root / "kept")),
    ]
    dist.all_reduce(memory := torch.tensor(memory), dist.ReduceOp.MAX)
    peer_save, *peer_loads = (deepspeed_peers if backend == "zero3" else dcp_peers)(job, fresh)
    # A save of ours is on the disk when it returns, and a peer's may still be in the page cache.
    saves = race(
        {"ours": save, "peer": peer_save, "flushed": lambda: (peer_save(), dist.barrier(), os.sync())}, 3, os.sync
    )
    load = functools.partial(dg.load, job.catalog, job.model, root / "kept")
    loads = race({"ours": load, "unchecked": lambda: load(check_digests=False), **dict(enumerate(peer_loads))}, 7)
    return sum(4 * entry.numel for entry in job.catalog), memory.tolist(), saves, loads


def other_costs(root):
    """What must not grow faster than the job does."""
    for count in (300, 3000):
        pairs = torch.nn.ModuleList(torch.nn.ParameterList([torch.ones(1)] * 2) for _ in range(count))
        for pair in pairs:
            pair[1] = pair[0]
        dg.save(dg.Catalog.of(pairs), pairs, root / str(count))
        taken = seconds(functools.partial(diff, root / str(count)))
        print(f"diff of {count} tied tensors: {taken:.2f} s, {taken / count * 1e6:.0f} us each")

    model = torch.nn.ParameterList(torch.ones(1) for _ in range(50))
    plan = dg.Plan(dg.Catalog.of(model), dg.where().scale(lr=lambda entry: 1 + int(entry.name)), lr=1e-3)
    for step in (10, 1_000_000):
        optimizer, resumed = (torch.optim.AdamW(plan.groups(model)) for _ in range(2))
        scheduler, fresh = (torch.optim.lr_scheduler.CosineAnnealingLR(one, 2_000_000) for one in (optimizer, resumed))
        scheduler.step(step)
        dg.save(plan, model, root / "resumed", optimizer, scheduler=scheduler)
        taken = seconds(functools.partial(dg.load, plan, model, root / "resumed", resumed, scheduler=fresh))
        print(f"resuming 50 groups at step {fresh.last_epoch}: {taken:.3f} s")


def diff(folder):
    with Checkpoint.open(folder) as first, Checkpoint.open(folder) as second:
        assert not list(compare(first, second))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        other_costs(Path(folder))
    peers = {
        "fsdp2": ("torch.distributed.checkpoint, consolidated", ["its safetensors reader"]),
        "zero3": (
            "save_checkpoint and zero_to_fp32",
            ["GatheredParameters from that file", "load_checkpoint of its shards"],
        ),
    }
    for width, (backend, (saver, loaders)) in itertools.product(WIDTHS, peers.items()):
        with tempfile.TemporaryDirectory() as folder:
            size, memory, saves, loads = on_ranks(2, measure, backend, width, Path(folder))
        print(f"{backend}, {size / 1e9:.2f} GB in files of {FILE_BYTES / 1e6:.0f} MB")
        print(f"  extra memory on a rank: {memory[0]:.0f} MB to save, {memory[1]:.0f} MB to load")
        print(f"  save: {saves['ours']:.2f} s. Load: {loads['ours']:.2f} s, or {loads['unchecked']:.2f} s unchecked")
        for key, peer in (("peer", saver), ("flushed", "the same, flushed to the disk")):
            print(f"  {peer}: {saves[key]:.2f} s; ours is {saves[key] / saves['ours']:.2f}x as fast")
        for at, peer in enumerate(loaders):
            ratios = loads[at] / loads["ours"], loads[at] / loads["unchecked"]
            print(f"  {peer}: {loads[at]:.2f} s; ours is {ratios[0]:.2f}x as fast, or {ratios[1]:.2f}x unchecked")
