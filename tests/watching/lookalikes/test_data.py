"""`data-skipped` and `noise-repeated`."""

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler

import distgroups as dg
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.support import models, trainers
from tests.watching.harness import ROWS, Run, adamw
from tests.watching.lookalikes.cases import QUIET, Said, call, require

pytestmark = pytest.mark.slow


def with_a_sampler(way):
    options = accelerate.DataLoaderConfiguration(dispatch_batches=way == "dispatched", split_batches=way == "split")
    accelerator = dg.create_accelerator(dataloader_config=options)
    model = models.tiny()
    model, optimizer = accelerator.prepare(model, adamw(model))
    rows = torch.cat([torch.arange(8)[:, None], ROWS[:8]], dim=1)
    sampler = DistributedSampler(rows, **({"num_replicas": 1, "rank": 0} if way == "one replica" else {}))
    batches = DataLoader(rows, batch_size=2, sampler=sampler)
    if way != "not prepared":
        batches = accelerator.prepare(batches)  # cause: data-skipped
    seen = torch.zeros(len(rows))
    for batch in batches:
        seen[batch[:, 0]] = 1
        accelerator.backward(model(batch[:, 1:]))
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(seen)
    assert seen.count_nonzero() == (8 if way in ("one replica", "not prepared") else 4)


def in_trainer(folder):
    trainer = transformers.Trainer(models.llama(), trainers.arguments("ddp", folder, max_steps=2, save_strategy="no"))
    trainer.train_dataset = trainers.DATA
    trainer._get_train_sampler = lambda *args: DistributedSampler(trainers.DATA)
    engage_cpu_ranks(trainer)
    trainer.train()  # cause: data-skipped


def test_a_loader_that_is_divided_twice(tmp_path):
    said = Said("data-skipped", words="leaves out 50%", by_step=1)
    faulty = [(with_a_sampler, way) for way in ("plain", "dispatched", "split")] + [(in_trainer, tmp_path)]
    sound = [(with_a_sampler, way) for way in ("one replica", "not prepared")]
    require(call, dict.fromkeys(faulty, said) | dict.fromkeys(sound, QUIET))


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x, times):
        hidden = functional.dropout(self.first(x) + times[:, None] / 1000, 0.1)
        return self.second(drop_path(hidden)) * (1 + torch.rand([]))


def drop_path(hidden):
    return hidden * (torch.rand(len(hidden), 1) > 0.1)


def diffusion(backend, way):
    torch.manual_seed(0)
    run, rank = Run(backend, Denoiser()), dist.get_rank()
    images = torch.randn(5, 8, 4, generator=torch.Generator().manual_seed(rank))
    own = torch.Generator().manual_seed(rank)
    torch.manual_seed(rank if way == "seeded by rank" else 0)
    for clean in images:
        if way == "global batch":
            times = torch.randint(1000, (16,)).chunk(2)[rank]
        else:
            with torch.set_grad_enabled(way != "without gradients"):
                times = torch.randint(1000, (8,), generator=own if "own" in way else None)  # cause: noise-repeated
        noise = torch.randn(clean.shape, generator=own)
        run.backward(functional.mse_loss(run.model(clean + noise, times), noise))
        run.step()
        if way == "own, and evaluates":
            with torch.no_grad():
                run.model(torch.randn(8, 4), times)


def test_ranks_that_draw_the_same_noise():
    said = Said("noise-repeated", "warning")
    faulty = [("ddp", "one seed"), ("fsdp2", "without gradients"), ("zero2", "one seed")]
    sound = [("ddp", way) for way in ("seeded by rank", "global batch", "own, and evaluates")]
    require(diffusion, dict.fromkeys(faulty, said) | dict.fromkeys(sound, QUIET))
