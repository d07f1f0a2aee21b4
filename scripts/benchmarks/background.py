"""`Checkpoints` beside torch.distributed.checkpoint and torch-checkpointing: a Llama and AdamW under FSDP2."""

import functools
import itertools
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

import distgroups as dg
from scripts.benchmarks.measuring import on_ranks, race
from tests.support import jobs, models

# The width, and the rounds. The tensors are as many at both sizes.
SIZES = {"1 GB": (768, 5), "a tenth": (240, 15)}


def make(width):
    sizes = {"vocab_size": 10 * width, "hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 8}
    return models.llama(**sizes, num_attention_heads=8, tie_word_embeddings=False)


def blocked_and_whole(start):
    """The slowest rank's seconds until `start` returns, and until the function that it returns does."""
    dist.barrier()
    began = time.perf_counter()
    wait = start()
    blocked = time.perf_counter() - began
    wait()
    taken = torch.tensor([blocked, time.perf_counter() - began])
    dist.all_reduce(taken, dist.ReduceOp.MAX)
    return taken.tolist()


def clear_up(root):
    dist.barrier()
    if dist.get_rank() == 0:
        for folder in [*root.glob("peer-*"), *root.glob("run/*")]:
            if folder.is_dir():  # the run keeps its claim
                shutil.rmtree(folder)
        os.sync()


def stepped_job(width):
    job = jobs.Job("fsdp2", make=lambda: make(width))
    for param in job.model.parameters():
        param.grad = torch.ones_like(param)
    job.optimizer.step()
    job.optimizer.zero_grad()
    return job


def state_of(job):
    return dict(zip(("model", "optimizer"), get_state_dict(job.model, job.optimizer), strict=True))


def torch_checkpointing_manager():
    """It resumes only the same layout, since its resharder needs CUDA. Its direct writes fail on some file systems."""
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    return CheckpointManager.Config(storage_config=LocalFileSystemStorageConfig(use_direct_io=False)).build()


def measure(width, rounds, root):
    job, counter = stepped_job(width), itertools.count(1)
    moments = [state[name] for state in job.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    own = [tensor.detach().to_local() for tensor in [*job.model.parameters(), *moments]]
    buffers = [tensor.clone() for tensor in own]
    peers_group = dist.new_group()

    manager = torch_checkpointing_manager()
    state = functools.partial(state_of, job)

    def managed():
        written = manager.save(str(root / f"peer-{next(counter)}"), state())
        with manager.lock():  # which the next optimizer step would wait for
            return written.result

    def ours():
        run.save(next(counter))
        return run.wait

    def peer():
        return dcp.async_save(state(), checkpoint_id=root / f"peer-{next(counter)}", process_group=peers_group).result

    def blocking_peer():
        dcp.save(state(), checkpoint_id=root / f"peer-{next(counter)}")
        return lambda: None

    def copy():
        for buffer, tensor in zip(buffers, own, strict=True):
            buffer.copy_(tensor)
        return lambda: None

    def clone():
        return [tensor.clone() for tensor in own].clear

    contestants = {
        "ours": ours,
        "async_save": peer,
        "save": blocking_peer,
        "copy": copy,
        "clone": clone,
        "torch-checkpointing": managed,
    }
    with dg.Checkpoints(root / "run", job.plan, job.model, job.optimizer) as run:
        first, *later = [
            {name: clear_up(root) or blocked_and_whole(start) for name, start in contestants.items()}
            for _ in range(rounds + 1)
        ]
        ours()()
        dcp.save(state(), checkpoint_id=root / "kept")
        manager.save(str(root / "managed"), state()).result()
        loads = {
            "ours": run.resume,
            "dcp.load": lambda: dcp.load(state(), checkpoint_id=root / "kept"),
            "torch-checkpointing": lambda: manager.load(root / "managed", into=state()),
        }
        resumes = race(loads, rounds)
    manager.close()
    blocked, whole = ({name: statistics.median(one[name][at] for one in later) for name in first} for at in (0, 1))
    return 2 * sum(tensor.nbytes for tensor in own), len(own), first, blocked, whole, resumes


if __name__ == "__main__":
    for width, rounds in SIZES.values():
        with tempfile.TemporaryDirectory() as folder:
            size, tensors, first, blocked, whole, resumes = on_ranks(2, measure, width, rounds, Path(folder))
        print(f"{size / 1e9:.2f} GB in {tensors} tensors")
        print(f"  training is blocked for {blocked['ours'] * 1e3:.1f} ms")
        for name in ("async_save", "torch-checkpointing", "copy", "clone"):
            print(f"    {name}: {blocked[name] * 1e3:.1f} ms; ours is {blocked['ours'] / blocked[name]:.2f}x as long")
        print(
            f"    by the first save: {first['ours'][0] * 1e3:.0f} ms; async_save: {first['async_save'][0] * 1e3:.0f} ms"
        )
        print(f"  a whole save takes {whole['ours']:.3f} s")
        for name in ("async_save", "save", "torch-checkpointing"):
            print(f"    {name}: {whole[name]:.3f} s; ours is {whole[name] / whole['ours']:.2f}x as fast")
        print(f"  a resume takes {resumes['ours']:.3f} s")
        for name in ("dcp.load", "torch-checkpointing"):
            print(f"    {name}: {resumes[name]:.3f} s; ours is {resumes[name] / resumes['ours']:.2f}x as fast")
