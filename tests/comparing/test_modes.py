"""Against another command, after a resume, and against a record."""

import os
import random
import shutil
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from distgroups.comparing import record_file
from distgroups.comparing.settings import CannotCompareError
from tests.comparing.harness import EVEN, Forked, Model, Run, against, codes_of, comparison, loader, resumed
from tests.comparing.test_frameworks import train_with_trainer
from tests.support import models

pytestmark = pytest.mark.slow


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return len(EVEN)

    def __getitem__(self, index):
        return EVEN[index].roll(random.randrange(7) + int(torch.randint(7, ())))


def trains(backend, seed=0, samples=12, weight_decay=0.1):
    sharers = 2 if backend.endswith("tp") else 1
    replicas = dist.get_world_size() // sharers
    sampler = torch.utils.data.DistributedSampler(Augmented(), replicas, dist.get_rank() // sharers)
    run = Run(backend, Model(seed), lambda model: torch.optim.AdamW(model.parameters(), weight_decay=weight_decay))
    run.train(loader(Augmented(), samples // replicas, sampler=sampler))


@pytest.mark.parametrize(
    ("backend", "world", "other", "other_world"), [("fsdp1_flat", 3, "zero3", 2), ("zero2", 2, "fsdp2_tp", 4)]
)
def test_two_backends_get_one_start_and_the_same_transforms(backend, world, other, other_world):
    verdict = against(partial(trains, backend), partial(trains, other, seed=1), world, other_world, steps=2)
    assert codes_of(verdict) == [], str(verdict)
    assert verdict.gradient_distance < 1e-5


def test_another_batch_size_is_other_data():
    verdict = against(partial(trains, "ddp"), partial(trains, "ddp", samples=6), other_world=1, steps=1)
    assert codes_of(verdict) == ["data-differs"], str(verdict)


def test_a_record_stands_for_its_run(tmp_path):
    with comparison(Forked(partial(trains, "fsdp2"), 2), steps=2) as one:
        record_file.write(one.record(), tmp_path / "good.rec")
    found = []
    for changes in ({}, {"weight_decay": 0.0}, {"seed": 1}):
        with comparison(Forked(partial(trains, "ddp", **changes), 1), steps=2) as one:
            found.append(codes_of(one.with_record(record_file.read(tmp_path / "good.rec"))))
    assert found == [[], ["update-differs"], ["start-differs"]]


def resumes(folder, forgotten=None):
    run, path = Run("ddp"), folder / f"{dist.get_rank()}.pt"
    scheduler = LambdaLR(run.optimizer, lambda step: (step + 1) / 10)
    parts = {"weights": run.module, "moments": run.optimizer, "schedule": scheduler}
    first = 0
    if path.exists():
        saved = torch.load(path)
        if forgotten == "moments":
            saved["moments"]["state"] = {}
        for name, part in parts.items():
            if name != forgotten or name == "moments":
                part.load_state_dict(saved[name])
        first = 0 if forgotten == "position" else 2
    order = list(range(dist.get_rank(), len(EVEN), 2))[4 * first :]
    batches = iter(loader(sampler=order))
    if path.exists() and forgotten != "random":
        torch.set_rng_state(saved["random"])
    for step, batch in enumerate(batches, start=first + 1):
        run.train([batch])
        scheduler.step()
        if step == 2:
            torch.save({"random": torch.get_rng_state(), **{name: parts[name].state_dict() for name in parts}}, path)


@pytest.mark.parametrize(
    ("forgotten", "codes"),
    [
        (None, []),
        ("weights", ["start-differs"]),
        ("moments", ["update-differs"]),
        ("schedule", ["schedule-differs"]),
        ("position", ["data-differs"]),
        ("random", ["random-differs"]),
    ],
)
def test_what_a_resume_forgets_is_named(tmp_path, forgotten, codes):
    verdict = resumed(partial(resumes, tmp_path), partial(resumes, tmp_path, forgotten))
    assert codes_of(verdict) == codes, str(verdict)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.pt", "1.pt"]
    assert "steps after" not in str(verdict)
    assert ("The resumed run computes what the uninterrupted run does, in steps 3-4" in str(verdict)) == (not codes)


OVERWRITES = {
    "rotates": lambda folder: shutil.rmtree(folder / "step-8"),
    "saves": lambda folder: torch.save({}, folder / "step-8" / "model.pt"),
    "renames": lambda folder: os.replace(folder / "new", folder / "step-8" / "model.pt"),
    "points": lambda folder: (folder / "latest").write_text("step-1"),
}


def overwrites(folder, how):
    (folder / "lock").write_text("")
    with open(folder / "log", "a") as log:
        log.write("more")
    Run("ddp").train(after_step=lambda: OVERWRITES[how](folder))


@pytest.mark.parametrize("how", OVERWRITES)
def test_the_run_that_saves_is_stopped_before_it_harms_an_earlier_checkpoint(tmp_path, how):
    (tmp_path / "step-8").mkdir()
    torch.save({"step": 8}, tmp_path / "step-8" / "model.pt")
    for name, text in {"latest": "step-8", "log": "so far", "lock": "", "new": ""}.items():
        (tmp_path / name).write_text(text)
    time.sleep(0.02)  # a file's time is that of the kernel's last tick
    verdict = resumed(partial(overwrites, tmp_path, how), None, world=1)
    assert codes_of(verdict) == ["not-compared"], str(verdict)
    assert f"remove {tmp_path}/{'latest' if how == 'points' else 'step-8'}" in str(verdict)
    assert torch.load(tmp_path / "step-8" / "model.pt") == {"step": 8}
    assert (tmp_path / "latest").read_text() == "step-8"


def with_trainer(folder, checkpoint=None):
    model = models.llama(attention_dropout=0.1)
    train_with_trainer(folder, model, "ddp", resume=checkpoint, save_strategy="steps", save_steps=1)


def test_trainer_resumes_exactly(tmp_path):
    resuming = partial(with_trainer, tmp_path, str(tmp_path / "checkpoint-1"))
    verdict = resumed(partial(with_trainer, tmp_path), resuming, steps=2)
    assert codes_of(verdict) == [], str(verdict)
    assert verdict.gradient_distance == 0
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]


def ends_after_one_step():
    Run("ddp").train(loader(EVEN[:4]))


@pytest.mark.parametrize(("times", "status", "reason"), [(1, 3, "status 3 after step 1"), (2, 0, "more than once")])
def test_a_job_that_fails_or_trains_twice_does_not_pass(times, status, reason):
    launches = Forked(ends_after_one_step, 1)
    launch = launches.job

    def job(settings):
        for _ in range(times):
            launch(settings)
        return status

    launches.job = job
    with comparison(launches) as one, pytest.raises(CannotCompareError, match=reason):
        one.with_one_process()


def test_a_job_that_is_shorter_than_the_record_does_not_pass():
    with comparison(Forked(partial(trains, "ddp"), 1), steps=2) as one:
        kept = one.record()
    with comparison(Forked(ends_after_one_step, 1), steps=2) as one, pytest.raises(CannotCompareError, match="goes on"):
        one.with_record(kept)
