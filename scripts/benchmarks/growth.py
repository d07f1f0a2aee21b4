"""How the time of a save grows with the steps that it keeps, and that of a `WholeTensorOptimizer` with its groups."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import distgroups as dg
from distgroups.checkpoint.format.run_manifest import MANIFEST, RunManifest, step_folder
from tests.support import models

TRIES = 5


def median_seconds(call):
    times = []
    for _ in range(TRIES):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_step(source, step):
    """The tensors are hard links."""
    manifest = RunManifest.from_bytes((source / MANIFEST).read_bytes(), "")
    target = shutil.copytree(source, source.with_name(step_folder(step, manifest.model.id)), copy_function=os.link)
    (target / MANIFEST).unlink()
    (target / MANIFEST).write_bytes(manifest.model_copy(update={"step": step}).to_bytes())


def save_seconds(count, keep):
    model = models.tiny()
    with tempfile.TemporaryDirectory() as folder, dg.Checkpoints(folder, dg.Catalog.of(model), model, keep=keep) as run:
        steps = iter(range(count, 2 * count))

        def save():
            run.save(next(steps))
            run.wait()

        save()
        first = Path(run.path())
        for step in range(1, count):
            copy_step(first, step)
        save()
        return median_seconds(save)


def build_seconds(count, maker):
    model = nn.ParameterList(torch.zeros(2, 2) for _ in range(count))
    rules = [dg.where(str(index)).set(lr=1 / (2 + index)) for index in range(count)]
    plan = dg.Plan(dg.Catalog.of(model), rules, lr=1.0)
    assert len(plan.planned_groups) == count
    return median_seconds(lambda: dg.WholeTensorOptimizer(plan, model, maker))


if __name__ == "__main__":
    for count in (200, 2000):
        below, reached = save_seconds(count, keep=2 * count), save_seconds(count, keep=count)
        print(f"A save beside {count} steps: {below:.3f} s below keep, {reached:.3f} s once it is reached")
    for count in (300, 3000):
        whole, in_place = build_seconds(count, torch.optim.Muon), build_seconds(count, torch.optim.AdamW)
        print(f"A WholeTensorOptimizer of {count} groups: {whole:.3f} s with Muon, {in_place:.3f} s with AdamW")
