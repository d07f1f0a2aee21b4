"""Schedulers on the optimizers that the integrations build."""

import functools

import pytest
import torch
import transformers

import distgroups as dg
from tests.integrations.test_accelerate import SETUPS, assert_engaged
from tests.integrations.test_lightning_logging import Linear, fit
from tests.integrations.test_trainer import make_trainer
from tests.support import models, ranks

MAKERS = [torch.optim.AdamW, functools.partial(torch.optim.AdamW, lr=0.3), lambda groups: torch.optim.AdamW(groups)]
FLOORS = [1e-6, 2e-6, 2e-6]  # the embedding has half the rate


def cosine_with_min_lr(optimizer):
    return transformers.get_scheduler("cosine_with_min_lr", optimizer, 0, 2, {"min_lr": 2e-6})


def rates_after_two_steps(backend, maker):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    plan = models.plan_of(model, lr=2e-5)
    model, optimizer, scheduler = dg.prepare(accelerator, model, plan, maker, cosine_with_min_lr)
    assert_engaged(model, backend)
    for step in range(2):
        accelerator.backward(model(models.batch(step)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return [param_group["lr"] for param_group in optimizer.param_groups]


def final_rates(backend):
    return [rates_after_two_steps(backend, maker) for maker in MAKERS]


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3"])
def test_a_schedule_ends_at_its_min_lr_with_any_maker(backend):
    assert ranks.same(ranks.run(2, final_rates, backend, env=SETUPS[backend])) == [pytest.approx(FLOORS)] * 3


def final_rates_in_trainer(backend, folder):
    trainer, _ = make_trainer(backend, folder)
    trainer.args.lr_scheduler_type = "cosine_with_min_lr"
    trainer.args.lr_scheduler_kwargs = {"min_lr": 2e-6}
    dg.prepare_trainer(trainer, models.plan_of(trainer.model, lr=2e-5), models.adamw)
    trainer.train()
    assert_engaged(trainer.model_wrapped, backend)
    return [param_group["lr"] for param_group in trainer.optimizer.param_groups]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero2", "zero3"])
def test_trainers_schedule_ends_at_its_min_lr_with_the_users_optimizer(backend, tmp_path):
    assert ranks.same(ranks.run(2, final_rates_in_trainer, backend, tmp_path)) == pytest.approx(FLOORS)


def one_cycle(optimizer):
    """Over 10 steps, with its peak at the third, where the first beta is 0.85."""
    peaks = [param_group["lr"] for param_group in optimizer.param_groups]
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=10)


def one_cycle_under_prepare(backend):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    plan = models.plan_of(model, betas=(0.9, 0.95))
    model, optimizer, scheduler = dg.prepare(accelerator, model, plan, models.adamw, one_cycle)
    assert_engaged(model, backend)
    for step in range(2):
        accelerator.backward(model(models.batch(step)))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        assert dg.verify(plan, model, optimizer).ok
    return optimizer.param_groups[0]["betas"]


@pytest.mark.parametrize("backend", ["fsdp2", "zero2"])
def test_prepare_starts_with_one_cycle_and_planned_betas(backend):
    betas = ranks.same(ranks.run(2, one_cycle_under_prepare, backend, env=SETUPS[backend]))
    assert betas == pytest.approx((0.85, 0.95))


def one_cycle_in_trainer(folder):
    trainer, _ = make_trainer("ddp", folder)
    trainer.args.logging_steps = 1

    def create_scheduler(num_training_steps, optimizer=None):
        trainer.lr_scheduler = one_cycle(trainer.optimizer)
        return trainer.lr_scheduler

    trainer.create_scheduler = create_scheduler
    dg.prepare_trainer(trainer, models.plan_of(trainer.model, betas=(0.9, 0.95)), every=1)
    trainer.train()
    return [line["lr/default"] for line in trainer.state.log_history if "lr/default" in line]


class OneCycle(Linear):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": one_cycle(optimizer), "interval": "step"}]


@pytest.mark.filterwarnings("ignore")
def test_the_callbacks_go_on_with_one_cycle_and_planned_betas(tmp_path):
    module = OneCycle()
    module.plan = dg.Plan(module.plan.catalog, lr=0.01, betas=(0.9, 0.95))
    in_lightning = fit(module, [1] * 5).column("lr/default")
    in_trainer = ranks.same(ranks.run(2, one_cycle_in_trainer, tmp_path))
    assert len(in_trainer) == 5
    assert in_trainer == pytest.approx(in_lightning)
    assert in_trainer[:3] == pytest.approx([0.0004, 0.0052, 0.01])
