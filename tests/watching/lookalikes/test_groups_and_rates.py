"""`decay-misfiled` by name, and `schedule-overrun`."""

import argparse
import itertools
import weakref

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from tqdm import tqdm

import distgroups as dg
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.support import models, trainers
from tests.watching.harness import ROWS, Run, adamw, own_batch
from tests.watching.lookalikes.cases import QUIET, Said, call, require

pytestmark = pytest.mark.slow


def sparing(backend, make, *patterns):
    def by_name(model):
        named = list(model.named_parameters())
        spared = [param for name, param in named if any(pattern in name for pattern in patterns)]
        others = [param for name, param in named if not any(pattern in name for pattern in patterns)]
        groups = [{"params": others, "weight_decay": 0.1}, {"params": spared, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups)  # cause: decay-misfiled

    run, tokens = Run(backend, make(), by_name), own_batch(0)
    run.backward(run.model(tokens, labels=tokens).loss if make is models.llama else run.model(tokens))
    run.step()


def test_norms_that_the_spared_names_miss():
    gains = {"norm.weight", "blocks.0.norm.weight", "blocks.1.norm.weight"}
    usual = ("bias", "layer_norm.weight")
    require(
        sparing,
        {
            ("fsdp2", models.tiny, *usual): Said("decay-misfiled", "warning", names=gains),
            ("zero2", models.llama, *usual): Said("decay-misfiled", "warning", words="input_layernorm"),  # none spared
            ("ddp", models.llama, "layernorm"): Said("decay-misfiled", "warning", names={"model.norm.weight"}),
            ("ddp", models.tiny, "bias", "norm"): QUIET,
            ("ddp", models.tiny, "embed"): QUIET,
            ("ddp", models.tiny, "blocks.1"): QUIET,
            ("ddp", models.lora, *usual): QUIET,
        },
    )


def prepared(kind, length):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    optimizer = adamw(model)
    if kind == "torch":
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, length)  # cause: schedule-overrun
    elif kind == "transformers":
        scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 2, length)  # cause: schedule-overrun
    else:
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=20), lr_scheduler.CosineAnnealingLR(optimizer, length)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [20])  # cause: schedule-overrun
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, DataLoader(ROWS, 2), scheduler)
    assert (len(batches), accelerator.num_processes) == (24, dist.get_world_size())
    steps = itertools.count(1)

    def train_on(batch):
        accelerator.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()
        if next(steps) == 5:
            raise InterruptedError

    return train_on, batches, scheduler


def in_epochs(kind, length):
    """It would take 96 steps."""
    train_on, batches, scheduler = prepared(kind, length)
    options = argparse.Namespace(epochs=4)
    with pytest.raises(InterruptedError):
        for _epoch in range(options.epochs):
            for batch in tqdm(batches, disable=True):
                train_on(batch)
                scheduler.step()


def up_to_a_limit(limit, length):
    train_on, batches, scheduler = prepared("transformers", length)
    done = 0
    with pytest.raises(InterruptedError):
        for _epoch in range(4):
            for _number, batch in enumerate(batches):
                train_on(batch)
                scheduler.step()
                done += 1
                if done >= limit:
                    break


def decaying_for_a_while(length):
    train_on, batches, scheduler = prepared("torch", length)
    with pytest.raises(InterruptedError):
        for step, batch in enumerate(batches):
            train_on(batch)
            if step < length // 2:
                scheduler.step()


def by_hand(stride, length, steps):
    """Its loop's length cannot be read."""
    run = Run("fsdp2")
    scheduler = lr_scheduler.CosineAnnealingLR(run.optimizer, length)  # cause: schedule-overrun
    for batch in map(own_batch, range(steps)):
        run.train([batch])
        for _ in range(stride):
            scheduler.step()


class Lit(lightning.LightningModule):
    def __init__(self, length):
        super().__init__()
        self.net, self.length = models.tiny(), length

    def training_step(self, batch):
        self.trainer.should_stop = self.global_step == 4
        return self.net(batch)

    def configure_optimizers(self):
        optimizer = adamw(self)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, self.length)  # cause: schedule-overrun
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def in_lightning(length):
    """It would take 20 epochs of 12 steps."""
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    place = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "plugins": [TorchElasticEnvironment()]}
    trainer = lightning.Trainer(max_epochs=20, accumulate_grad_batches=2, **place, **quiet)
    trainer.fit(Lit(length), DataLoader(ROWS, 2))


class Stopping(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == 4


def in_trainer(folder):
    model = models.llama()
    optimizer = adamw(model)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 0, 10)  # cause: schedule-overrun
    arguments = trainers.arguments("ddp", folder, max_steps=50, save_strategy="no")
    trainer = transformers.Trainer(model, arguments, train_dataset=trainers.DATA, optimizers=(optimizer, scheduler))
    trainer.add_callback(Stopping())
    engage_cpu_ranks(trainer)
    trainer.train()


def test_a_cosine_that_passes_its_end(tmp_path):
    foreseen = Said("schedule-overrun", words="2 at a time; the loop will step it about 192 times")
    require(
        call,
        {
            (in_epochs, "torch", 96): foreseen,
            (in_epochs, "sequential", 76): foreseen,
            (up_to_a_limit, 50, 50): Said("schedule-overrun", words="about 100 times"),
            (by_hand, 2, 30, 19): Said("schedule-overrun", words="34 times, 2 at a time", by_step=18),
            (by_hand, 1, 2, 5): Said("schedule-overrun", "warning"),
            (in_lightning, 20): Said("schedule-overrun", "warning", words="about 240 times"),
            (in_trainer, tmp_path): Said("schedule-overrun", "warning", words="about 50 times"),
            (in_lightning, 240): QUIET,
            (in_epochs, "transformers", 192): QUIET,
            (up_to_a_limit, 48, 96): QUIET,
            (decaying_for_a_while, 24): QUIET,
            (by_hand, 2, 6, 5): QUIET,  # a step beyond the end
        },
    )


def test_to_read_a_loops_length_keeps_none_of_its_tensors():
    def train():
        model, references = models.tiny(), []
        optimizer = adamw(model)
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 12)
        for step in range(12):
            batch = models.batch(step)
            references.append(weakref.ref(batch))
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        return [step for step, reference in enumerate(references) if reference() is not None]

    with dg.watch() as watcher:
        assert train() == [11]
    assert "that the cosine schedule lasts to the end" in watcher.checked
