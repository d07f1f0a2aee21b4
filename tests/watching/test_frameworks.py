"""Scripts that use accelerate, Trainer and Lightning, under `dg.watch` and under the callbacks."""

import json
import re
import warnings

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

import distgroups as dg
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.integrations.test_accelerate import SETUPS, assert_engaged
from tests.support import jobs, models, ranks, trainers
from tests.watching.faulty import two_rates
from tests.watching.harness import ROWS, adamw, cause_of, own_batch, watched

pytestmark = pytest.mark.slow


def found(script, *args):
    """Each code, and whether its line is the marked one. An error stands for a warning with its code."""
    trainers.AcceleratorState._reset_state(reset_partial_state=True)
    report, _ = watched(script, *args)
    errors_last = sorted(report.findings, key=lambda finding: finding.severity == "error")
    return {finding.code: finding.code in cause_of(finding) for finding in errors_last}


def accelerated(backend, fault):
    plugin = None
    if backend.startswith("zero"):
        config = jobs.zero_config(int(backend[4]), accumulation=2)
        config["gradient_clipping"] = {"clip": 0.0, "other clip": 1.0}.get(fault, 0.5)
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = dg.create_accelerator(gradient_accumulation_steps=2, deepspeed_plugin=plugin)
    model = models.tiny()
    optimizer = adamw(model)
    steps = 12 if fault == "schedule" else 12 * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)  # cause: lr-zero
    loader = DataLoader(ROWS, batch_size=2, shuffle=True)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    assert_engaged(model, backend)
    for batch in loader:
        with accelerator.accumulate(model):
            if fault == "clearing":
                optimizer.zero_grad()  # cause: gradients-discarded
            accelerator.backward(model(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)  # cause: clip-empty
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()


def prepared_twice(backend, fault):
    accelerator = dg.create_accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=jobs.zero_config(3)))
    engines = []
    for _ in range(2):
        model = models.tiny()
        engines.append(accelerator.prepare(model, torch.optim.AdamW(model.parameters())))  # cause: not-training
    model, optimizer = engines[1]
    for step in range(10):
        accelerator.backward(model(own_batch(step)))
        optimizer.step()


def under_accelerate(backend, faults):
    return {fault: found(prepared_twice if fault == "twice" else accelerated, backend, fault) for fault in faults}


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("ddp", {"clearing": {"gradients-discarded": True}, "schedule": {"lr-zero": True}}),
        ("fsdp1", {}),
        ("fsdp2", {"schedule": {"lr-zero": True}}),
        ("zero2", {"clip": {"clip-empty": True}, "other clip": {"clip-empty": True}}),
        ("zero3", {"twice": {"not-training": True, "gradient-missing": False}}),
    ],
)
def test_under_accelerate(backend, expected):
    expected = {"none": {}, **expected}
    assert ranks.same(ranks.run(2, under_accelerate, backend, list(expected), env=SETUPS[backend])) == expected


def make_trainer(backend, folder, is_bf16):
    model = models.llama()
    settings = {"max_steps": 10, "save_strategy": "no", "max_grad_norm": 0 if "zero" in backend else 1.0}
    trainer = trainers.make(backend, model.bfloat16() if is_bf16 else model, folder, learning_rate=1e-4, **settings)
    engage_cpu_ranks(trainer)
    return trainer


def with_trainer(backend, folder, is_bf16):
    trainer = make_trainer(backend, folder, is_bf16)
    trainer.train()  # cause: update-lost
    assert_engaged(trainer.model_wrapped, backend)


def under_trainer(folder):
    results = {backend: found(with_trainer, backend, folder, False) for backend in ("ddp", "fsdp1", "fsdp2", "zero3")}
    return results | {"bf16": found(with_trainer, "ddp", folder, True)}


def test_under_trainer(tmp_path):
    sound = {backend: {} for backend in ("ddp", "fsdp1", "fsdp2", "zero3")}
    assert ranks.same(ranks.run(2, under_trainer, tmp_path)) == sound | {"bf16": {"update-lost": True}}


def with_bert(backend, folder, accumulation, is_mended, is_prepared=False):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=models.VOCABULARY, **sizes))
    trainer = trainers.make(backend, model, folder, accumulation=accumulation, max_steps=2, save_strategy="no")
    trainer.model_accepts_loss_kwargs = not is_mended
    engage_cpu_ranks(trainer)
    if is_prepared:
        dg.prepare_trainer(trainer, dg.Plan(dg.Catalog.of(model), lr=1e-2, weight_decay=0.1))
    trainer.train()


def summed_losses(folder):
    said = []
    for case in [("ddp", folder, 3, False), ("zero2", folder, 1, False), ("ddp", folder, 3, True)]:
        report, _ = watched(with_bert, *case)
        said.append(
            [re.search(r"about \d+ times", one.message)[0] for one in report.findings if one.code == "loss-summed"]
        )
    with pytest.raises(dg.VerificationError, match="loss-summed"):
        with_bert("ddp", folder, 2, is_mended=False, is_prepared=True)
    return said


def test_a_loss_that_ignores_trainers_count_is_named(tmp_path):
    assert ranks.same(ranks.run(2, summed_losses, tmp_path)) == [["about 6 times"], ["about 2 times"], []]


def trainers_callback(folder):
    trainer = make_trainer("ddp", folder, is_bf16=True)
    dg.prepare_trainer(trainer, dg.Plan(dg.Catalog.of(trainer.model), lr=1e-4, weight_decay=0.1))
    backward = torch.autograd.backward
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert torch.autograd.backward is backward
    return [str(one.message).partition(" ")[0] for one in caught if one.category is dg.DistgroupsWarning]


def test_trainers_callback_runs_the_same_checks(tmp_path):
    assert ranks.run(2, trainers_callback, tmp_path) == [["update-lost"], []]


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.tiny()

    def training_step(self, batch):
        return self.net(batch)

    def configure_optimizers(self):
        return adamw(self)


def with_lightning(shares_data, with_callback=False):
    model = Lit()
    plan = dg.Plan(dg.Catalog.of(model), lr=1e-2, weight_decay=0.01)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        callbacks=[dg.lightning_callback(plan)] if with_callback else [],
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        use_distributed_sampler=not shares_data,
        **dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False),
    )
    torch.manual_seed(0)
    trainer.fit(model, DataLoader(ROWS, batch_size=4, shuffle=True))  # cause: data-repeated
    assert trainer.world_size == 2


def with_fabric():
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=[TorchElasticEnvironment()])
    fabric.launch()
    model = models.tiny()
    model, optimizer = fabric.setup(model, adamw(model))
    for batch in fabric.setup_dataloaders(DataLoader(ROWS, batch_size=4, shuffle=True)):
        fabric.backward(model(batch))
        optimizer.step()
        optimizer.zero_grad()


def under_lightning():
    results = [found(with_lightning, False), found(with_lightning, True), found(with_fabric)]
    backward = torch.autograd.backward
    with pytest.raises(dg.VerificationError, match="data-repeated"):
        with_lightning(True, with_callback=True)
    assert torch.autograd.backward is backward
    return results


def test_under_lightning_and_with_its_callback():
    assert ranks.same(ranks.run(2, under_lightning)) == [{}, {"data-repeated": True}, {}]


def against_a_plan(path):
    model = models.tiny()
    with dg.watch(models.plan_of(model), report=path, ignore="lr-flattened") as watcher:
        optimizer = two_rates(model)
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(own_batch(0)).backward()
        optimizer.step()
        dist.barrier()
    return [(finding.code, finding.severity) for finding in watcher.report.findings]


def test_a_plan_of_the_users_own_is_held_strictly(tmp_path):
    expected = [("option-differs", "error"), ("lr-differs", "error")]
    assert ranks.same(ranks.run(2, against_a_plan, tmp_path / "audit.json")) == expected
    stored = json.loads((tmp_path / "audit.json").read_text())
    assert [finding["code"] for finding in stored["findings"]] == ["option-differs", "lr-differs"]
