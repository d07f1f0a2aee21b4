"""Trainer and Lightning with `checkpoints=`: stopped and resumed through an object store, they end as if unbroken."""

import os
import threading

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainerCallback

import distgroups as dg
from tests.checkpoint.test_runs import file_of
from tests.support import jobs, models, ranks, trainers
from tests.support.runs import Marked
from tests.support.storages import ObjectStore, files_in

pytestmark = pytest.mark.filterwarnings("ignore")


class Preempted(Exception):
    pass


class PreemptTrainer(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 4:
            raise Preempted


def with_dropout(seed):
    return models.llama(seed, attention_dropout=0.3)


def trainer_for(backend, folder, model, root, **changed):
    settings = {"save_steps": 1, "save_total_limit": 2, "logging_steps": 1} | changed
    trainer = Trainer(model, trainers.arguments(backend, folder / "output", **settings), train_dataset=trainers.DATA)
    dg.prepare_trainer(trainer, trainers.plan_of(model), checkpoints=root)
    return trainer


def preempt(trainer):
    trainer.add_callback(PreemptTrainer())
    with pytest.raises(Preempted):
        trainer.train(resume_from_checkpoint=True)


def trainer_thrice(backend, folder, make=with_dropout):
    root = f"store://{folder}/run"
    unbroken = trainer_for(backend, folder, make(0), None, save_strategy="no")
    unbroken.train()
    expected = jobs.whole_weights(unbroken.model_wrapped)
    preempt(trainer_for(backend, folder, make(0), root))
    resumed = trainer_for(backend, folder, make(1), root)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.log_history[:-1] == unbroken.state.log_history[:-1]
    assert (resumed.is_fsdp_enabled, resumed.is_deepspeed_enabled) == ("fsdp" in backend, "zero" in backend)
    return models.distance(jobs.whole_weights(resumed.model_wrapped), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero2"])
def test_trainer(backend, tmp_path):
    assert ranks.run(3, trainer_thrice, backend, tmp_path) == [0, 0, 0]
    assert sorted({name[:17] for name in files_in(tmp_path)}) == ["run/step-00000004", "run/step-00000005"]


@pytest.mark.slow
def test_trainer_saves_only_the_adapters(tmp_path):
    assert trainer_thrice("one", tmp_path, lambda seed: trainers.lora_llama()) == 0
    assert all("lora_" in name for name in dg.digest(dg.Catalog.of(trainers.lora_llama()), tmp_path / "run", version=2))


def test_trainer_goes_on_while_the_storage_is_busy(tmp_path, monkeypatch):
    has_gone_on = threading.Event()

    class Release(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                assert not list(tmp_path.glob("run/*/manifest.json"))
                has_gone_on.set()

    monkeypatch.setattr(
        ObjectStore, "before", lambda _, path: None if "rank-" not in path or has_gone_on.wait(20) else 0
    )
    trainer = trainer_for("one", tmp_path, models.llama(), f"store://{tmp_path}/run", save_steps=3)
    trainer.add_callback(Release())
    trainer.train()
    assert has_gone_on.is_set()
    assert file_of(tmp_path / "run", 3, "manifest.json")


@pytest.mark.slow
def test_trainer_passes_over_a_truncated_one_and_still_takes_a_folder_of_its_own(tmp_path):
    preempt(trainer_for("one", tmp_path, models.llama(), tmp_path / "run"))
    os.truncate(file_of(tmp_path / "run", 3), 100)
    resumed = trainer_for("one", tmp_path, models.llama(1), tmp_path / "run")
    with pytest.warns(dg.DistgroupsWarning, match="Step 2 is taken"):
        resumed.train(resume_from_checkpoint=True)
    trainer_for("one", tmp_path, models.llama(), None, save_steps=3).train()
    moved = trainer_for("one", tmp_path, models.llama(1), tmp_path / "new")
    moved.train(resume_from_checkpoint=str(tmp_path / "output/checkpoint-3"))
    assert models.distance(moved.model.state_dict(), resumed.model.state_dict()) == 0


def steps_taken_by(trainer, resume=True):
    steps = []

    class Count(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            steps.append(state.global_step)

    trainer.add_callback(Count())
    trainer.train(resume_from_checkpoint=resume)
    return steps


def test_trainer_falls_back_from_a_flipped_bit(tmp_path):
    preempt(trainer_for("one", tmp_path, models.llama(), tmp_path / "run"))
    path = file_of(tmp_path / "run", 3)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    resumed = trainer_for("one", tmp_path, models.llama(1), tmp_path / "run")
    assert steps_taken_by(resumed) == [3, 4, 5]
    unbroken = trainer_for("one", tmp_path, models.llama(), None, save_strategy="no")
    unbroken.train()
    assert models.distance(resumed.model.state_dict(), unbroken.model.state_dict()) == 0


def test_a_new_folder_goes_on_from_the_checkpoint_in_trainers_own(tmp_path):
    first = trainer_for("one", tmp_path, models.llama(), None, max_steps=3)
    first.train()
    assert steps_taken_by(trainer_for("one", tmp_path, models.llama(1), tmp_path / "run")) == [4, 5]
    assert steps_taken_by(trainer_for("one", tmp_path, models.llama(1), tmp_path / "run", max_steps=6)) == [6]


# The highest loss is at the first evaluation, so that is the best by this measure.
BEST = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}


def best_after_a_restart(backend, make_model, folder):
    def trainer():
        args = trainers.arguments(
            backend, folder / "output", save_steps=1, save_total_limit=1, load_best_model_at_end=True, **BEST
        )
        made = trainers.in_order(Trainer(make_model(), args, train_dataset=trainers.DATA, eval_dataset=trainers.DATA))
        dg.prepare_trainer(made, trainers.plan_of(made.model), checkpoints=f"store://{folder}/run")
        return made

    preempt(trainer())
    resumed = trainer()
    assert steps_taken_by(resumed) == [4, 5]
    assert (resumed.is_fsdp_enabled, resumed.is_deepspeed_enabled) == ("fsdp" in backend, "zero" in backend)
    assert "/run/step-00000001-" in resumed.state.best_model_checkpoint
    return jobs.whole_weights(resumed.model_wrapped)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "make_model"), [("fsdp2", models.llama), ("zero2", trainers.lora_llama)])
def test_the_best_is_spared_and_loaded_at_the_end_after_a_restart(backend, make_model, tmp_path):
    weights = ranks.run(2, best_after_a_restart, backend, make_model, tmp_path)[0]
    assert models.distance(weights, trainers.one_process(make_model(), [trainers.groups_by_hand])) < 5e-6
    assert sorted({name[:17] for name in files_in(tmp_path)}) == ["run/step-00000001", "run/step-00000005"]


def test_saved_moments_are_dropped_only_if_trainer_is_told_to(tmp_path):
    def with_a_frozen_norm(**options):
        model = models.llama()
        model.model.norm.requires_grad_(False)
        trainer = trainers.make("one", model, tmp_path / "output")
        dg.prepare_trainer(trainer, checkpoints=tmp_path / "run", **options)
        return trainer

    preempt(trainer_for("one", tmp_path, models.llama(), tmp_path / "run"))
    with pytest.raises(dg.CheckpointError, match="strict=False"):
        steps_taken_by(with_a_frozen_norm())
    assert steps_taken_by(with_a_frozen_norm(strict=False)) == [4, 5]


class AddsAFile(Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        torch.save({}, f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}/average.pt")


def test_a_file_that_a_subclass_adds_is_not_dropped_in_silence(tmp_path):
    trainer = AddsAFile(models.llama(), trainers.arguments("one", tmp_path / "output"), train_dataset=trainers.DATA)
    dg.prepare_trainer(trainer, checkpoints=tmp_path / "run")
    with pytest.raises(dg.ConfigError, match=r"adds average\.pt"):
        trainer.train()


def test_what_trainer_cannot_do_with_it_is_refused(tmp_path):
    with pytest.raises(dg.ConfigError, match="save_only_model"):
        trainer_for("one", tmp_path, models.llama(), tmp_path, save_only_model=True)
    Marked(tmp_path).save(1)
    with pytest.raises(dg.CheckpointError, match="Trainer did not save step 1"):
        trainer_for("one", tmp_path, models.llama(), tmp_path).train(resume_from_checkpoint=True)


class Module(lightning.LightningModule):
    def __init__(self, seed, preempted_at=None):
        super().__init__()
        self.net, self.preempted_at = models.tiny(seed), preempted_at
        self.plan = models.plan_of(self)
        self.steps_taken = 0

    def configure_model(self):
        if isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            jobs.fsdp2(self.net, self.device_mesh["data_parallel"])

    def train_dataloader(self):
        return StatefulDataLoader(models.batch(self.global_rank)[:6], 2, shuffle=True)

    def training_step(self, tokens):
        if self.global_step == self.preempted_at:
            raise Preempted
        self.steps_taken += 1
        return self.net(tokens) * torch.rand(())

    def configure_optimizers(self):
        optimizer = models.adamw(self.plan.groups(self.trainer.model))
        return [optimizer], [{"scheduler": models.schedule(optimizer), "interval": "step"}]


def fit(strategy, module, ckpt_path=None, callbacks=(), **options):
    world = dist.get_world_size() if dist.is_initialized() else 1
    if strategy == "fsdp2":
        strategy = strategies.ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=world,
        plugins=[TorchElasticEnvironment()] if world > 1 else [],
        max_steps=7,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[*callbacks, dg.lightning_callback(module.plan, **options)],
    )
    trainer.fit(module, ckpt_path=ckpt_path)
    assert (trainer.global_step, trainer.world_size) == (7, world)
    return trainer


def lightning_thrice(strategy, folder, save_every):
    options = {"checkpoints": f"store://{folder}", "save_every": save_every, "keep": 2}
    fit(strategy, unbroken := Module(0))
    with pytest.raises(Preempted):
        fit(strategy, Module(0, preempted_at=5), **options)
    fit(strategy, resumed := Module(1), **options)
    assert isinstance(resumed.net.embed.weight, jobs.DTensor) == (strategy == "fsdp2")
    assert resumed.trainer.current_epoch == unbroken.trainer.current_epoch
    return resumed.steps_taken, models.distance(jobs.whole_weights(resumed.net), jobs.whole_weights(unbroken.net))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_lightning(strategy, tmp_path):
    assert ranks.same(ranks.run(3, lightning_thrice, strategy, tmp_path, 2)) == (3, 0)
    assert sorted({name[:13] for name in files_in(tmp_path)}) == ["step-00000006", "step-00000007"]
    with pytest.warns(dg.DistgroupsWarning, match="resumed by 1"):
        fit("auto", finished := Module(1), checkpoints=tmp_path)
    assert finished.steps_taken == 0


def test_lightning_from_the_end_of_an_epoch(tmp_path):
    assert lightning_thrice("auto", tmp_path, 3) == (4, 0)


def test_lightning_refuses_two_checkpoints_to_resume_from_and_settings_without_a_place(tmp_path):
    with pytest.raises(Preempted):
        fit("auto", module := Module(0, preempted_at=3), checkpoints=tmp_path, save_every=2)
    module.trainer.save_checkpoint(tmp_path / "own.ckpt")
    with pytest.raises(dg.ConfigError, match="both ckpt_path= and step 2"):
        fit("auto", Module(0), tmp_path / "own.ckpt", checkpoints=tmp_path)
    with pytest.raises(dg.ConfigError, match="need checkpoints="):
        dg.lightning_callback(module.plan, keep=2)


class WithHooks(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["steps_taken"] = torch.tensor(self.steps_taken)

    def on_load_checkpoint(self, checkpoint):
        self.steps_taken = checkpoint["steps_taken"].item()


class ReadsTheWeights(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"].clear()


def test_what_lightnings_hooks_add_is_kept_and_dropped_only_if_asked(tmp_path):
    with pytest.raises(Preempted):
        fit("auto", WithHooks(0, preempted_at=3), callbacks=[lightning.Callback()], checkpoints=tmp_path, save_every=2)
    with pytest.raises(dg.CheckpointError, match="on_save_checkpoint"):
        fit("auto", Module(1), checkpoints=tmp_path)
    fit("auto", resumed := WithHooks(1), checkpoints=tmp_path)  # a callback without state may go
    assert resumed.steps_taken == 7
    fit("auto", finished := Module(1), checkpoints=tmp_path, strict=False)
    assert finished.steps_taken == 0
    with pytest.raises(dg.ConfigError, match="reads 'state_dict'"):
        fit("auto", refused := ReadsTheWeights(0), checkpoints=tmp_path / "other")
    assert refused.steps_taken == 0
