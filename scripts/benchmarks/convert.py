"""The memory and the time of `distgroups convert`, beside each format's own converter, on 1 GB and on a tenth of it."""

import contextlib
import functools
import io
import shutil
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import distgroups as dg
from distgroups.checkpoint.converting.convert import convert
from distgroups.checkpoint.foreign.contents import Request
from scripts.benchmarks.measuring import extra_megabytes, on_ranks, race

LAYERS = 4
WIDTHS = (1444, 4566)  # the tensors grow and not their number, so that holding even one would show
BYTES_A_PARAMETER = 12  # the weight and AdamW's two moments


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))

    def forward(self, tokens):
        return self.layers(torch.ones(1, self.width)).square().mean()


def write_sources(width, root):
    from tests.support.jobs import Job

    def trained(backend):
        return Job(backend, lambda: Stack(width), lambda model: dg.Plan(dg.Catalog.of(model), lr=1e-4)).train(1)

    job = trained("fsdp2")
    model_state, optimizer_state = get_state_dict(job.model, job.optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=root / "dcp")
    with dg.Checkpoints(root / "run", job.plan, job.model, job.optimizer) as run:
        run.save(1)
    trained("zero3").model.save_checkpoint(root / "zero3")


def contestants(root, out):
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as zero_to_fp32

    def ours(source, with_optimizer=True):
        convert(str(root / source), str(out), Request(with_optimizer=with_optimizer), 5_000_000_000, overwrite=False)

    return {
        "ZeRO-3": functools.partial(ours, "zero3"),
        "ZeRO-3, weights alone": functools.partial(ours, "zero3", with_optimizer=False),
        "  zero_to_fp32": lambda: zero_to_fp32(root / "zero3", out, safe_serialization=True),
        "DCP": functools.partial(ours, "dcp"),
        "  dcp_to_torch_save": lambda: dcp_to_torch_save(root / "dcp", out / "whole.pt"),
        "Checkpoints": functools.partial(ours, "run"),
    }


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def measure(root):
    """Megabytes and seconds for each contestant."""
    out = root / "out"
    by_name = contestants(root, out)
    seconds = race(by_name, rounds=3, between=lambda: empty(out))
    found = {}
    for name, work in by_name.items():
        empty(out)
        found[name] = (extra_megabytes(work), seconds[name])
    return found


if __name__ == "__main__":
    for width in WIDTHS:
        with tempfile.TemporaryDirectory() as folder:
            on_ranks(2, write_sources, width, Path(folder))
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                figures = measure(Path(folder))
        print(f"{LAYERS * width**2 * BYTES_A_PARAMETER / 1e9:.1f} GB")
        for name, (megabytes, seconds) in figures.items():
            print(f"  {name}: {megabytes:.0f} MB, {seconds:.2f} s", flush=True)
