"""The numbers that the Lightning callback logs, and what it does about findings."""

import math
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn

import distgroups as dg
from tests.integrations import differing
from tests.support import ranks

pytestmark = pytest.mark.filterwarnings("ignore")


class Recorder(Logger):
    name = "recorder"
    version = 0

    def __init__(self):
        self.rows = []
        self.steps = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)
        self.steps.append(step)

    def log_hyperparams(self, params):
        pass

    def column(self, key):
        return [row[key] for row in self.rows]


class Linear(lightning.LightningModule):
    """The gradient of `a` is 0.6 times the batch and that of `b` 0.8 times, so their joint norm is the batch."""

    def __init__(self, **options):
        super().__init__()
        self.a = nn.Parameter(torch.tensor([3.0]))
        self.b = nn.Parameter(torch.tensor([4.0]))
        self.options = options
        self.plan = dg.Plan(dg.Catalog.of(self), lr=0.01, weight_decay=0.0)

    def training_step(self, batch):
        return batch * (0.6 * self.a + 0.8 * self.b).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.plan.groups(self.trainer.model), **self.options)


class TwoOptimizers(Linear):
    """As in a GAN, each backward pass also leaves gradients on the other optimizer's parameters."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(self.plan.groups(self, dg.where(name))) for name in ("a", "b")]


def fit(module, batches, callback=None, **settings):
    recorder = Recorder()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=recorder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[callback or dg.lightning_callback(module.plan, every=1)],
        **settings,
    ).fit(module, batches)
    return recorder


@pytest.mark.parametrize("settings", [{}, {"gradient_clip_val": 0.5}], ids=str)
def test_each_step_logs_its_own_gradient_norm(settings):
    logged = fit(Linear(), [1, 10, 100], **settings)
    assert logged.column("grad_norm/default") == pytest.approx([1, 10, 100])
    assert logged.column("lr/default") == [0.01] * 3
    assert logged.column("update_norm/default")[0] == pytest.approx(math.hypot(0.01, 0.01), rel=1e-4)
    assert logged.column("weight_norm/default")[:2] == pytest.approx([5, math.hypot(2.99, 3.99)])


def test_accumulated_gradients_are_logged_whole():
    logged = fit(Linear(), [0.5, 1.5, 5, 15, 50, 150], accumulate_grad_batches=2)
    assert logged.column("grad_norm/default") == pytest.approx([1, 10, 100])


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_are_logged_without_the_loss_scale(fused):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    logged = fit(Linear(fused=fused), [1, 10, 100], plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() == 65536 * 8
    assert logged.column("grad_norm/default") == pytest.approx([1, 10, 100])


@pytest.mark.parametrize(("every", "norms"), [(1, [1, 10, 100]), (2, [1, 10, 100]), (3, [10, 100]), (4, [10])])
def test_each_of_several_optimizers_is_measured_at_its_own_step(every, norms):
    module = TwoOptimizers()
    logged = fit(module, [1, 10, 100], dg.lightning_callback(module.plan, every=every))
    assert logged.column("grad_norm/default") == pytest.approx(norms)


class ClipsAndStepsThrice(TwoOptimizers):
    def training_step(self, batch):
        for factor in (1, 2, 3):
            self.optimizers().zero_grad()
            self.manual_backward(Linear.training_step(self, batch * factor))
            self.clip_gradients(self.optimizers(), 0.5)
            self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.plan.groups(self))


def test_a_step_inside_a_batch_gets_its_own_norms_from_before_the_modules_clip():
    module = ClipsAndStepsThrice()
    logged = fit(module, [1, 10, 100], dg.lightning_callback(module.plan, every=4))
    assert logged.column("grad_norm/default") == pytest.approx([10, 200])  # steps 4 and 8
    assert logged.column("update_norm/default") == pytest.approx([0.01 * 0.5] * 2, rel=1e-3)


class LogsItsBatch(TwoOptimizers):
    def training_step(self, batch):
        self.log("batch", float(batch))
        super().training_step(batch)


def test_the_users_rows_are_as_they_were_and_ours_have_their_steps():
    module = LogsItsBatch()
    with_us = fit(module, [1, 10, 100], log_every_n_steps=1)
    alone = fit(LogsItsBatch(), [1, 10, 100], lightning.Callback(), log_every_n_steps=1)
    rows = list(zip(with_us.steps, with_us.rows, strict=True))
    assert [(step, row) for step, row in rows if "batch" in row] == list(zip(alone.steps, alone.rows, strict=True))
    norms = {step: row["grad_norm/default"] for step, row in rows if "batch" not in row}
    assert norms == pytest.approx({step: row["batch"] for step, row in rows if "batch" in row})


def test_a_failure_to_measure_ends_the_job_only_if_errors_should(monkeypatch):
    def out_of_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(torch.linalg, "vector_norm", out_of_memory)
    with pytest.raises(dg.DistgroupsError, match="no room"):
        fit(Linear(), [1])
    module = Linear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(module, [1, 10, 100], dg.lightning_callback(module.plan, every=1, raise_on_error=False))
    (said,) = differing.ours(caught)
    assert "no room" in said
    assert module.trainer.global_step == 3


class Differing(Linear):
    def configure_optimizers(self):
        assert isinstance(self.trainer.model, nn.parallel.DistributedDataParallel)
        differing.fill_by_rank(self.b)
        return super().configure_optimizers()


def fit_differing(**arguments):
    module = Differing()
    module.plan = differing.plan_with_own_group(module, "b")
    callback = dg.lightning_callback(module.plan, every=1, **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logged = fit(module, [1, 10], callback, strategy="ddp", devices=2, plugins=[TorchElasticEnvironment()])
    return logged.column(f"weight_norm/{module.plan.group_of('b').id}"), differing.ours(caught)


def differing_ranks():
    with pytest.raises(dg.VerificationError, match="replicas-differ"):
        fit_differing()
    assert fit_differing(layout=differing.layout_with_local("b")) == (pytest.approx([math.hypot(1, 2)] * 2), [])
    assert fit_differing(ignore="replicas-differ") == ([1, 1], [])
    norms, said = fit_differing(raise_on_error=False)
    assert norms == [1, 1]
    return dist.get_rank(), [message.partition(":")[0] for message in said]


def test_ranks_that_differ_need_a_layout_or_leave_to_go_on():
    assert ranks.run(2, differing_ranks) == [(0, ["replicas-differ"]), (1, [])]
