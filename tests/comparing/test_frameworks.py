"""Scripts that use accelerate, Trainer, TRL and Lightning."""

import lightning
import pytest
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset

import distgroups as dg
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.comparing.harness import EVEN, UNEVEN, Model, blamed, codes_of, compared, pad, steps_to_show
from tests.integrations.test_accelerate import SETUPS, assert_engaged
from tests.support import models, trainers
from tests.watching.harness import adamw

pytestmark = pytest.mark.slow


class Stream(IterableDataset):
    def __iter__(self):
        return iter(EVEN)


def accelerate_loop(accelerator, fault=None, backend="ddp", rows=EVEN, after_step=lambda: None):
    model = Model()
    optimizer, batches = adamw(model), DataLoader(rows, 2, shuffle=not isinstance(rows, Stream), collate_fn=pad)
    # Before `prepare` the loader has all ranks' batches, which is what a scheduler that steps for each rank needs.
    total = (
        20 if fault == "schedule" else 20 * accelerator.num_processes if isinstance(rows, Stream) else len(batches) / 2
    )
    scheduler = LambdaLR(optimizer, lambda step: 1 - step / total)
    model, optimizer, batches, scheduler = accelerator.prepare(model, optimizer, batches, scheduler)
    if accelerator.num_processes > 1:
        assert_engaged(model, backend)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(
                model(batch).mean() / (accelerator.gradient_accumulation_steps if fault == "twice" else 1)
            )
            if accelerator.sync_gradients or fault == "clips early":
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        after_step()


def with_accelerate(backend, fault):
    rows = {"uneven": UNEVEN, "stream": Stream()}.get(fault, EVEN)
    accelerate_loop(dg.create_accelerator(gradient_accumulation_steps=2), fault, backend, rows)


def counts_micro_batches_beside_accelerate():
    accelerator, model = dg.create_accelerator(gradient_accumulation_steps=2), Model()
    model, optimizer, batches = accelerator.prepare(model, adamw(model), DataLoader(EVEN, 2, collate_fn=pad))
    for number, batch in enumerate(batches, start=1):
        accelerator.backward(model(batch).mean())
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(
    ("backend", "fault", "codes"),
    [
        ("ddp", None, []),
        ("ddp", "stream", []),
        ("ddp", "uneven", ["samples-reweighted"]),
        ("ddp", "clips early", ["samples-reweighted"]),
        ("ddp", "schedule", ["schedule-differs"]),
        ("fsdp2", None, []),
        ("fsdp2", "twice", ["gradient-scaled"]),
        ("zero2", None, []),
    ],
)
def test_under_accelerate(backend, fault, codes):
    verdict = compared(with_accelerate, backend, fault, env=SETUPS[backend], steps=steps_to_show(codes))
    assert codes_of(verdict) == codes, str(verdict)
    assert ("clipped between backward passes" in str(verdict)) == (fault == "clips early")
    assert ("clip_grad_norm_" in blamed(verdict)) == (fault == "clips early")


def test_a_script_that_counts_micro_batches_itself_keeps_accelerates_division():
    verdict = compared(counts_micro_batches_beside_accelerate, steps=2)
    assert codes_of(verdict) == [], str(verdict)
    assert "a missing division" in str(verdict)


def train_with_trainer(folder, model, backend, cls=transformers.Trainer, resume=None, **changed):
    settings = {
        "max_steps": -1,
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "remove_unused_columns": False,
    }
    settings |= {"config": {"train_micro_batch_size_per_gpu": 2, "train_batch_size": 8}, "num_train_epochs": 1}
    settings |= {"max_grad_norm": 0 if "zero" in backend else 0.5}
    arguments = trainers.arguments(backend, folder, accumulation=2, **settings | changed)
    trainer = cls(model, arguments, data_collator=pad, train_dataset=UNEVEN)
    engage_cpu_ranks(trainer)
    trainer.train(resume_from_checkpoint=resume)


class IgnoresTheCount(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss * 1.0


def with_trainer(folder, backend, fault):
    if fault == "own loss":
        train_with_trainer(folder, models.llama(), backend, IgnoresTheCount)
    else:
        averages = fault != "each rank's tokens"
        train_with_trainer(folder, models.llama(attention_dropout=0.1), backend, average_tokens_across_devices=averages)


@pytest.mark.parametrize(
    ("backend", "fault", "codes"),
    [
        ("ddp", None, []),
        ("fsdp2", None, []),
        ("zero3", None, []),
        ("ddp", "own loss", ["gradient-scaled"]),
        ("fsdp2", "each rank's tokens", ["samples-reweighted"]),
    ],
)
def test_under_trainer(tmp_path, backend, fault, codes):
    verdict = compared(with_trainer, tmp_path, backend, fault, steps=steps_to_show(codes))
    assert codes_of(verdict) == codes, str(verdict)
    assert ("loss * 1.0" in blamed(verdict)) == (fault == "own loss")


def with_trl(folder, is_faulty):
    import datasets
    import tokenizers
    import trl

    vocabulary = tokenizers.models.WordLevel({str(token): token for token in range(models.VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="0", eos_token="1"
    )
    settings = {"bf16": False, "average_tokens_across_devices": not is_faulty, "per_device_train_batch_size": 2}
    arguments = trainers.arguments("ddp", folder, trl.SFTConfig, accumulation=2, **settings)
    rows = datasets.Dataset.from_dict({"input_ids": [row.tolist() for row in UNEVEN]})
    trl.SFTTrainer(models.llama(), arguments, train_dataset=rows, processing_class=tokenizer).train()


@pytest.mark.parametrize(("is_faulty", "codes"), [(False, []), (True, ["samples-reweighted"])])
def test_under_trl(tmp_path, is_faulty, codes):
    pytest.importorskip("trl")
    verdict = compared(with_trl, tmp_path, is_faulty, steps=steps_to_show(codes), env={"HF_HUB_OFFLINE": "1"})
    assert codes_of(verdict) == codes, str(verdict)


class Lit(lightning.LightningModule):
    def __init__(self, is_faulty):
        super().__init__()
        self.net, self.is_faulty = Model(), is_faulty

    def training_step(self, batch):
        return self.net(batch).mean() / (self.trainer.accumulate_grad_batches if self.is_faulty else 1)

    def validation_step(self, batch):
        return self.net(batch).mean()

    def configure_optimizers(self):
        optimizer, total = adamw(self), self.trainer.estimated_stepping_batches
        scheduler = LambdaLR(optimizer, lambda step: 1 - step / total)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def fit(module, **changed):
    settings = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        max_epochs=3,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        **settings | changed,
    )
    trainer.fit(
        module, DataLoader(EVEN[:16], 2, shuffle=True, collate_fn=pad), DataLoader(EVEN[16:], 40, collate_fn=pad)
    )


def with_lightning(is_faulty):
    fit(Lit(is_faulty))


@pytest.mark.parametrize(("is_faulty", "codes"), [(False, []), (True, ["gradient-scaled"])])
def test_under_lightning_into_a_second_epoch(is_faulty, codes):
    verdict = compared(with_lightning, is_faulty, steps=2 if is_faulty else 3)
    assert codes_of(verdict) == codes, str(verdict)
    assert ("accumulate_grad_batches" in blamed(verdict)) == is_faulty
