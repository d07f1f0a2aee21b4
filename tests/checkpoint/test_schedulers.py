"""A resumed schedule gives the rates of one that was never interrupted."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import distgroups as dg
from tests.support import models

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
LOSSES = [5, 4, 4, 4, 4, 3, 2, 1, 1, 1, 1, 1, 0.5, 0.4, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3]


def greedy(optimizer):
    optimization = pytest.importorskip("transformers.optimization")
    if not hasattr(optimization, "GreedyLR"):
        pytest.skip("this transformers has no GreedyLR")
    return optimization.GreedyLR(optimizer, factor=0.5, patience=1, min_lr=1e-5, smooth=True, window_size=3)


def deepspeeds(name, *args):
    def make(optimizer):
        from deepspeed.runtime import lr_schedules

        return getattr(lr_schedules, name)(optimizer, *args)

    return make


def rates(optimizer, factor):
    return [factor * group["lr"] for group in optimizer.param_groups]


SCHEDULES = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 30),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2),
    "lambda": models.schedule,
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [3, 9, 12]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, rates(o, 10), total_steps=30),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, rates(o, 1), rates(o, 3), step_size_up=4, mode="triangular2"),
    "swa": lambda o: swa_utils.SWALR(o, rates(o, 0.1), anneal_epochs=14),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o, 0.1, 12), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, 1, 4), lr_scheduler.StepLR(o, 3), models.schedule(o)], [4, 13]
    ),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=1, min_lr=rates(o, 0.1)),
    "greedy": greedy,
    "deepspeed cosine": deepspeeds("WarmupCosineLR", 30, 0.0, 4),
}


class Run:
    def __init__(self, make_scheduler, regrouped=False, **defaults):
        self.model = models.tiny()
        self.plan = models.plan_of(self.model, split_by=("layer",) if regrouped else (), **defaults)
        groups = self.plan.groups(self.model)
        self.optimizer = models.adamw(groups[::-1] if regrouped else groups)
        self.scheduler = make_scheduler(self.optimizer)

    def advance(self, steps):
        """The lr and betas of each parameter, before each step."""
        history = []
        for step in steps:
            groups = self.optimizer.param_groups
            history.append({name: (float(g["lr"]), g["betas"]) for g in groups for name in g["param_names"]})
            follows_metric = type(self.scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")
            self.scheduler.step(*([LOSSES[step]] if follows_metric else []))
        return history

    def save(self, folder):
        dg.save(self.plan, self.model, folder, self.optimizer, scheduler=self.scheduler)

    def load(self, folder, **kwargs):
        return dg.load(self.plan, self.model, folder, self.optimizer, scheduler=self.scheduler, **kwargs)


def saved_at(steps, make_scheduler, folder):
    run = Run(make_scheduler)
    run.advance(range(steps))
    run.save(folder)
    return run


@pytest.mark.filterwarnings("error::distgroups.DistgroupsWarning")
@pytest.mark.parametrize("regrouped", [False, True], ids=["same groups", "regrouped"])
@pytest.mark.parametrize("steps", [0, 10])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_unchanged_schedule_goes_on_exactly_and_is_not_replayed(schedule, steps, regrouped, tmp_path, monkeypatch):
    unbroken = saved_at(steps, SCHEDULES[schedule], tmp_path)
    resumed = Run(SCHEDULES[schedule], regrouped)
    with monkeypatch.context() as patch:
        patch.setattr("distgroups.checkpoint.loading.schedule_restore._step_to", None)
        assert resumed.load(tmp_path) == dg.LoadResult()
    if hasattr(resumed.scheduler, "_last_lr"):
        assert resumed.scheduler.get_last_lr() == rates(resumed.optimizer, 1)
    assert resumed.advance(range(steps, 20)) == unbroken.advance(range(steps, 20))


def test_a_longer_cosine_falls_from_where_it_would_have_been(tmp_path):
    saved_at(10, lambda o: lr_scheduler.CosineAnnealingLR(o, 10), tmp_path)
    resumed = Run(SCHEDULES["cosine"])
    with pytest.warns(dg.DistgroupsWarning, match="lr: this run's 0.0075 won over the checkpoint's 0"):
        resumed.load(tmp_path)
    found = [one["norm.weight"][0] for one in resumed.advance(range(10, 13))]
    assert found == pytest.approx([0.01 * (1 + math.cos(math.pi * step / 30)) / 2 for step in (10, 11, 12)])


CHANGES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / 40),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, rates(o, 5), total_steps=60),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o, 0.1, 2), lr_scheduler.ExponentialLR(o, 0.9)]
    ),
    "cosine": SCHEDULES["sequential"],
    "deepspeed cosine": deepspeeds("WarmupCosineLR", 60, 0.0, 4),
}


@pytest.mark.parametrize("schedule", CHANGES)
def test_a_changed_schedule_runs_as_if_it_had_always_been_the_one(schedule, tmp_path):
    saved_at(10, SCHEDULES[schedule], tmp_path)
    resumed = Run(CHANGES[schedule])
    with pytest.warns(dg.DistgroupsWarning, match="this run's"):
        resumed.load(tmp_path)
    assert resumed.advance(range(10, 20)) == Run(CHANGES[schedule]).advance(range(20))[10:]


def test_a_lambda_schedule_jumps_even_if_it_has_changed(tmp_path):
    calls = []
    run = Run(lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / 2e6))
    run.scheduler.last_epoch = 999_999
    run.scheduler.step()
    run.save(tmp_path)
    resumed = Run(lambda o: lr_scheduler.LambdaLR(o, lambda step: calls.append(step) or 1 - step / 4e6))
    with pytest.warns(dg.DistgroupsWarning):
        resumed.load(tmp_path)
    assert resumed.scheduler.get_last_lr() == pytest.approx([0.00375, 0.0075, 0.0075])
    assert len(calls) < 20


def test_a_schedule_that_ends_before_the_saved_step_changes_nothing(tmp_path):
    saved_at(10, SCHEDULES["one cycle"], tmp_path)

    def short(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)

    resumed = Run(short)
    resumed.model.norm.bias.data += 1
    with pytest.raises(dg.CheckpointError, match="cannot be stepped to the checkpoint's step 10"):
        resumed.load(tmp_path)
    assert resumed.model.norm.bias.sum() == 10
    assert resumed.advance(range(4)) == Run(short).advance(range(4))


@pytest.mark.parametrize("other", [SCHEDULES["cosine"], lambda o: lr_scheduler.ReduceLROnPlateau(o, "max")])
def test_only_its_own_kind_takes_over_from_a_scheduler_that_follows_a_metric(other, tmp_path):
    saved_at(10, SCHEDULES["plateau"], tmp_path)
    with pytest.raises(dg.CheckpointError, match="follows a metric"):
        Run(other).load(tmp_path)


def test_a_plateau_keeps_this_runs_settings_and_the_saved_progress(tmp_path):
    saved_at(10, SCHEDULES["plateau"], tmp_path)
    resumed = Run(lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=7))
    resumed.load(tmp_path)
    assert (resumed.scheduler.patience, resumed.scheduler.best, resumed.scheduler.last_epoch) == (7, 1, 10)


def test_leaving_the_saved_scheduler_out_is_a_warning(tmp_path):
    run = saved_at(10, SCHEDULES["cosine"], tmp_path)
    with pytest.warns(dg.DistgroupsWarning, match="starts again from step 0"):
        dg.load(run.plan, run.model, tmp_path, run.optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dg.load(run.plan, run.model, tmp_path)  # weights alone are no resume


def test_a_rate_in_a_tensor_stays_that_tensor(tmp_path):
    def in_tensors(optimizer):
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(group["lr"])
        return SCHEDULES["cosine"](optimizer)

    unbroken, resumed = saved_at(10, in_tensors, tmp_path), Run(in_tensors)
    rate = resumed.optimizer.param_groups[0]["lr"]
    resumed.load(tmp_path)
    assert resumed.advance(range(3)) == unbroken.advance(range(3))
    assert resumed.optimizer.param_groups[0]["lr"] is rate


class Several(list):
    def step(self):
        for scheduler in self:
            scheduler.step()


def two(milestones):
    return lambda o: Several([lr_scheduler.ExponentialLR(o, 0.9), lr_scheduler.MultiStepLR(o, milestones, 0.5)])


@pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning")
@pytest.mark.parametrize(
    ("milestones", "base", "halvings"), [([3, 8], 0.01, 1), ([3, 20], 0.01, 1), ([1, 3], 0.01, 2), ([3, 8], 0.02, 1)]
)
def test_schedulers_of_one_optimizer_move_together(milestones, base, halvings, tmp_path):
    saved_at(5, two([3, 8]), tmp_path)
    resumed = Run(two(milestones), lr=base)
    resumed.load(tmp_path)
    assert resumed.optimizer.param_groups[2]["lr"] == pytest.approx(base * 0.9**5 * 0.5**halvings)


@pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning")
@pytest.mark.parametrize(("warm_up", "base"), [(None, 0.005), (2, 0.01), (3, 0.01), (2, 0.02)])
def test_a_plateaus_reductions_outlive_a_change_of_the_base_rate_or_the_warm_up(warm_up, base, tmp_path):
    def make(steps):
        def schedulers(optimizer):
            first = [] if steps is None else [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=steps)]
            return [*first, lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)]

        return schedulers

    run = Run(make(warm_up and 2))
    for _ in range(4 if warm_up else 0):
        run.scheduler[0].step()
    for _ in range(3):
        run.scheduler[-1].step(1.0)
    run.save(tmp_path)
    resumed = Run(make(warm_up), lr=base)
    resumed.load(tmp_path)
    assert resumed.optimizer.param_groups[2]["lr"] == pytest.approx(base / 100)


class Decay:
    rate = 0.9

    def __call__(self, step):
        return self.rate**step


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.MultiStepLR(o, np.array([20, 30])),
        lambda o: lr_scheduler.CosineAnnealingLR(o, np.int64(30)),
        lambda o: lr_scheduler.LambdaLR(o, Decay()),
    ],
)
def test_numpy_numbers_and_callable_objects_are_settings_like_any_other(make, tmp_path):
    run = Run(make)
    run.advance(range(5))
    run.optimizer.param_groups[2]["lr"] = 1e-5
    run.save(tmp_path)
    resumed = Run(make)
    resumed.load(tmp_path)
    assert resumed.optimizer.param_groups[2]["lr"] == 1e-5


def test_a_schedule_that_cycles_no_momentum_does_not_inherit_a_cycled_one(tmp_path):
    saved_at(10, SCHEDULES["one cycle"], tmp_path)
    resumed = Run(SCHEDULES["cosine"])
    with pytest.warns(dg.DistgroupsWarning):
        resumed.load(tmp_path)
    assert resumed.advance(range(10, 12)) == Run(SCHEDULES["cosine"]).advance(range(12))[10:]
