"""`clip-scaled`, `gradients-discarded` and `loss-undivided`."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader

import distgroups as dg
from tests.support import models
from tests.watching.harness import ROWS, Run, adamw, loader, own_batch
from tests.watching.lookalikes.cases import QUIET, Said, call, require

pytestmark = pytest.mark.slow


def with_a_scaler(backend, way):
    run = Run(backend, optimizer=lambda model: adamw(model, fused=way == "fused"))
    scaler = (ShardedGradScaler if backend == "fsdp1" else torch.amp.GradScaler)("cpu", enabled=way != "disabled")
    for step in range(3):
        run.optimizer.zero_grad()
        overflow = float("inf") if (way, step) == ("overflow", 1) else 1.0
        scaler.scale(run.model(own_batch(step)) * overflow).backward()
        if way in ("unscaled", "overflow"):
            scaler.unscale_(run.optimizer)
        bound = 0.005 * scaler.get_scale() if way == "bound times scale" else 1e9 if way == "measuring" else 1.0
        params = run.model.parameters()
        run.model.clip_grad_norm_(bound) if backend == "fsdp1" else clip_grad_norm_(params, bound)  # cause: clip-scaled
        if way == "unscaled late":
            scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()


def test_clipping_before_unscaling():
    said = Said("clip-scaled", words=f"the bound is {2**-16:.2g}, and not 1", by_step=1)
    faulty = [("ddp", "plain"), ("ddp", "fused"), ("ddp", "unscaled late"), ("fsdp1", "plain"), ("fsdp2", "plain")]
    sound = [("ddp", way) for way in ("overflow", "disabled", "bound times scale", "measuring")]
    require(with_a_scaler, dict.fromkeys(faulty, said) | dict.fromkeys([*sound, ("fsdp1", "unscaled")], QUIET))


def clearing_by_hand(backend, way):
    run = Run(backend, accumulation=2)
    params = list(run.model.parameters())
    for number, batch in zip(range(8), loader(batch_size=2), strict=False):
        is_first = number % 2 == 0
        kept = None if is_first or way != "puts them back" else [param.grad for param in params]
        if way in ("none", "puts them back") or is_first:
            for param in [] if run.is_zero and is_first else params:
                param.grad = None  # cause: gradients-discarded
        elif way == "one tensor":
            params[-1].grad.mul_(0)
        run.backward(run.model(batch) / 2)
        for param, gradient in zip(params, kept or [], strict=False):
            param.grad += gradient
        if run.is_zero:
            run.model.step()
        elif not is_first:
            run.optimizer.step()


def under_no_sync(backend, way):
    run = Run(backend)
    for number, batch in zip(range(9), loader(batch_size=2), strict=False):
        is_last = number % 3 == 2
        if backend == "fsdp2":
            run.model.set_requires_gradient_sync(is_last)
        with contextlib.nullcontext() if is_last or backend == "fsdp2" else run.model.no_sync():
            loss = run.model(batch)
            (loss / 3 if way == "divided" else loss).backward()  # cause: loss-undivided
        if is_last:
            run.step()


def zeroing_data(backend, way):
    run = Run(backend)
    for number, batch in zip(range(8), loader(batch_size=2), strict=False):
        for param in run.model.parameters() if number else []:
            param.grad.data.zero_()  # cause: gradients-discarded
        run.backward(run.model(batch) / 2)
        if number % 2:
            torch.nn.utils.clip_grad_value_(run.model.parameters(), 1e-3)
            run.optimizer.step()


def test_gradients_that_are_cleared_by_hand():
    said = Said("gradients-discarded", words="1 of the backward passes")
    faulty = [(clearing_by_hand, backend, "none") for backend in ("ddp", "fsdp1", "fsdp2", "zero0", "zero1")]
    sound = [(clearing_by_hand, "fsdp2", way) for way in ("after the step", "puts them back", "one tensor")]
    sound += [(under_no_sync, backend, "divided") for backend in ("fsdp1", "fsdp1_flat")]
    require(call, dict.fromkeys([*faulty, (zeroing_data, "ddp", "")], said) | dict.fromkeys(sound, QUIET))


def accumulating(backend, way):
    run = Run(backend, accumulation=3)
    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaled")
    if way == "hook":
        for param in run.model.parameters():
            param.register_hook(lambda gradient: gradient / 3)
    for number in range(9):
        loss = run.model(own_batch(number))
        weighted = {"two terms": loss + 0.1 * loss.square().mean(), "share": loss * torch.tensor(1 / 3)}
        loss = scaler.scale(weighted.get(way, loss))
        gradient = torch.tensor(1 / 3) if way == "seeded" else None
        run.model.backward(loss) if run.is_zero else loss.backward(gradient)  # cause: loss-undivided
        if run.is_zero:
            run.model.step()
        elif number % 3 == 2:
            scaler.unscale_(run.optimizer)
            clip_grad_norm_(run.model.parameters(), 0.1)
            for param in run.model.parameters() if way == "gradients divided" else []:
                param.grad.data /= 3
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()


def a_pass_for_each_head(backend):
    torch.manual_seed(0)
    model = nn.ModuleDict({"trunk": nn.Linear(4, 4), "heads": nn.ModuleList(nn.Linear(4, 1) for _ in range(3))})
    model.forward = lambda x, task: model.heads[task](model.trunk(x)).square().mean()
    run = Run(backend, model)
    for step in range(3):
        for task in range(3):
            run.model(own_batch(step)[:, :4].float(), task).backward()
        run.step()


def real_and_fake(backend):
    run = Run(backend)
    for step in range(3):
        for batch in (own_batch(step), own_batch(step + 100)):
            run.model(batch).backward()
        run.step()


def accelerated(accumulation, way):
    accelerator = dg.create_accelerator(gradient_accumulation_steps=accumulation)
    model = models.tiny()
    model, optimizer, batches = accelerator.prepare(model, adamw(model), DataLoader(ROWS[:36], batch_size=2))
    assert accelerator.num_processes == dist.get_world_size()
    for number, batch in enumerate(batches):
        accelerator.backward(model(batch))  # cause: loss-undivided
        if number % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()


def test_losses_that_nothing_divides():
    said = Said("loss-undivided", "warning", words="3 times", by_step=3)
    faulty = [(accumulating, "ddp", way) for way in ("two terms", "scaled")]
    faulty += [(under_no_sync, backend, "") for backend in ("ddp", "fsdp1", "fsdp2")] + [(accelerated, 1, "")]
    sound = [(accumulating, "ddp", way) for way in ("share", "seeded", "hook")]
    sound += [(accumulating, "fsdp2", "gradients divided"), (accumulating, "zero1", ""), (accelerated, 3, "")]
    sound += [(a_pass_for_each_head, "ddp_unused"), (real_and_fake, "ddp")]
    require(call, dict.fromkeys(faulty, said) | dict.fromkeys(sound, QUIET))
