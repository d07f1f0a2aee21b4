"""`prepare_trainer`'s keywords, and undoing it."""

import warnings

import pytest
import torch
from transformers import Trainer, TrainerCallback

import distgroups as dg
from distgroups.integrations.trainer_settings import deepspeed_config_of
from tests.integrations import differing
from tests.integrations.test_accelerate import assert_engaged
from tests.integrations.test_trainer import make_trainer
from tests.support import models, ranks, trainers
from tests.support.warning_filters import warnings_as

LOCAL = "model.norm.weight"


class FillByRank(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **kwargs):
        differing.fill_by_rank(model.get_parameter(LOCAL))


def train_differing(folder, **arguments):
    trainer, _ = make_trainer("ddp", folder, callbacks=[FillByRank()])
    trainer.args.save_strategy = "no"
    plan = differing.plan_with_own_group(trainer.model, LOCAL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dg.prepare_trainer(trainer, plan, every=2, **arguments)
        trainer.train()
    assert_engaged(trainer.model_wrapped, "ddp")
    key = f"weight_norm/{plan.group_of(LOCAL).id}"
    return [line[key] for line in trainer.state.log_history if key in line], differing.ours(caught)


def differing_ranks(folder):
    with pytest.raises(dg.VerificationError, match="replicas-differ"):
        train_differing(folder)
    # 16 ones on the first rank, and 16 twos on the second.
    assert train_differing(folder, layout=differing.layout_with_local(LOCAL)) == (pytest.approx([80**0.5] * 2), [])
    assert train_differing(folder, ignore=["replicas-differ"]) == ([4, 4], [])
    norms, said = train_differing(folder, raise_on_error=False)
    assert norms == [4, 4]
    return [message.partition(":")[0] for message in said]


def test_ranks_that_differ_need_a_layout_or_leave_to_go_on(tmp_path):
    assert ranks.run(2, differing_ranks, tmp_path) == [["replicas-differ"], []]


def snapshot(trainer):
    config = deepspeed_config_of(trainer) if trainer.is_deepspeed_enabled else {}
    return dict(vars(trainer)), dict(vars(trainer.accelerator)), list(trainer.callback_handler.callbacks), dict(config)


def undone(backend, folder):
    trainer, plan = make_trainer(backend, folder)
    if trainer.is_deepspeed_enabled:
        del deepspeed_config_of(trainer)["zero_force_ds_cpu_optimizer"]
    before = snapshot(trainer)
    dg.prepare_trainer(trainer, plan)
    undo = dg.prepare_trainer(trainer, plan)
    assert snapshot(trainer) != before
    undo()
    undo()
    assert snapshot(trainer) == before
    trainer.create_optimizer()
    return [param_group.get("group_id") for param_group in trainer.optimizer.param_groups]


@pytest.mark.parametrize("backend", ["fsdp2", "zero2"])
def test_undoing_gives_the_trainer_back_as_it_was(backend, tmp_path):
    assert ranks.same(ranks.run(2, undone, backend, tmp_path)) == [None, None]


def replaced(folder):
    trainer, first = make_trainer("fsdp2", folder)
    plugin = trainer.accelerator.state.fsdp_plugin
    settings = (plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap)
    undo_first = dg.prepare_trainer(trainer, first, every=1)
    dg.prepare_trainer(trainer, dg.Plan(first.catalog, lr=0.5), torch.optim.SGD, every=5)
    undo_first()
    with pytest.raises(dg.ConfigError, match="no finding called"):
        dg.prepare_trainer(trainer, first, ignore="typo")
    trainer.train()
    assert_engaged(trainer.model_wrapped, "fsdp2")
    assert (plugin.auto_wrap_policy, plugin.transformer_cls_names_to_wrap) == settings
    return [(line["step"], line["lr/default"]) for line in trainer.state.log_history if "lr/default" in line]


def test_a_second_call_replaces_the_first(tmp_path):
    assert ranks.same(ranks.run(2, replaced, tmp_path)) == [(5, pytest.approx(0.5 * 0.2))]


class OwnWays(Trainer):
    def create_optimizer(self, *args):
        return super().create_optimizer(*args)

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)


class OwnOptimizer(Trainer):
    def create_optimizer(self, *args):
        if self.optimizer is None:
            self.optimizer = torch.optim.SGD(self.model.parameters())
        return super().create_optimizer(*args)


def test_a_subclass_that_leaves_the_optimizer_to_trainer_gets_the_plans_groups(tmp_path):
    trainer = OwnWays(models.llama(), trainers.arguments("one", tmp_path), train_dataset=trainers.DATA)
    with pytest.warns(dg.DistgroupsWarning, match="saves the optimizer itself"):
        dg.prepare_trainer(trainer)
    with warnings_as("error"):
        dg.prepare_trainer(trainer, save_by_name=False)
        optimizer = trainer.create_optimizer()
    assert [param_group["name"] for param_group in optimizer.param_groups] == ["default", "no_decay"]


def test_a_subclass_loses_its_own_optimizer_only_to_one_that_is_named(tmp_path):
    trainer = OwnOptimizer(models.llama(), trainers.arguments("one", tmp_path), train_dataset=trainers.DATA)
    dg.prepare_trainer(trainer)
    with pytest.raises(dg.ConfigError, match="builds an optimizer of its own"):
        trainer.train()
    dg.prepare_trainer(trainer, optimizer=torch.optim.AdamW)
    assert type(trainer.create_optimizer()) is torch.optim.AdamW


def test_a_rate_that_changes_afterwards_is_not_ignored(tmp_path):
    trainer = trainers.make("one", models.llama(), tmp_path)
    dg.prepare_trainer(trainer)
    trainer.args.learning_rate = 0.5  # as each trial of a search does
    with pytest.raises(dg.ConfigError, match="lr has changed to"):
        trainer.train()
