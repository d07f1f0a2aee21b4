import lightning
import pytest
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import distgroups as dg
from tests.support import jobs, models, ranks


class Module(lightning.LightningModule):
    def __init__(self, by_plan=True):
        super().__init__()
        self.net, self.by_plan = models.tiny(), by_plan
        self.plan = models.plan_of(self)

    def configure_model(self):
        if isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            jobs.fsdp2(self.net, self.device_mesh["data_parallel"])

    def training_step(self, step):
        assert self.trainer.world_size == self.expected_ranks
        return self.net(models.batch(step).chunk(self.trainer.world_size)[self.global_rank])

    def configure_optimizers(self):
        return models.adamw(self.plan.groups(self.trainer.model) if self.by_plan else self.parameters())


def fit(strategy, folder, by_plan=True, ckpt_path=None):
    module, settings = Module(by_plan), {"strategy": strategy, "devices": 1 if strategy == "auto" else 2}
    module.expected_ranks = settings["devices"]
    if dist.is_initialized():
        settings["plugins"] = [TorchElasticEnvironment()]
    if strategy == "fsdp2":
        settings["strategy"] = strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=5,
        logger=CSVLogger(folder, version=0),
        enable_checkpointing=False,
        default_root_dir=folder,
        enable_progress_bar=False,
        callbacks=[dg.lightning_callback(module.plan, every=2)],
        **settings,
    )
    trainer.fit(module, [0, 1, 2, 3, 4], ckpt_path=ckpt_path)
    assert isinstance(module.net.embed.weight, jobs.DTensor) == (strategy == "fsdp2")
    return jobs.whole_weights(module.net)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strategy", ["auto", "ddp", "fsdp2", pytest.param("ddp_spawn", marks=pytest.mark.launch)])
def test_lightning_trains_with_the_groups_and_logs_them(strategy, tmp_path):
    weights = ranks.run(2, fit, strategy, tmp_path)[0] if strategy in ("ddp", "fsdp2") else fit(strategy, tmp_path)
    assert models.distance(weights, models.reference()) < 5e-6
    header, *rows = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    assert {"lr/lr_x0.5", "grad_norm/default", "weight_norm/no_decay"} < set(header.split(","))
    assert len(rows) == 2


def unplanned(folder):
    with pytest.raises(dg.VerificationError) as caught:
        fit("ddp", folder, by_plan=False)
    return [finding.code for finding in caught.value.report.findings]


def test_an_optimizer_that_ignores_the_plan_stops_the_run(tmp_path):
    assert ranks.same(ranks.run(2, unplanned, tmp_path)) == ["option-differs", "lr-flattened"]
