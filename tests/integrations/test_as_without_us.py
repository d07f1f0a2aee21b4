"""Adding distgroups changes only what the plan says. The oracle is the same job without it."""

import copy

import pytest
import torch
from accelerate import DeepSpeedPlugin
from accelerate.utils import deepspeed as accelerates_deepspeed
from transformers import Trainer

import distgroups as dg
from distgroups.integrations.deepspeed_settings import for_offload
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.integrations.test_accelerate import assert_engaged
from tests.integrations.test_trainer_subclasses import dpo, sft
from tests.support import jobs, models, ranks, trainers

OUR_KEYS = ("lr/", "grad_norm/", "weight_norm/", "update_norm/")
TIMINGS = ("runtime", "per_second")


@pytest.fixture(autouse=True)
def _forget_the_accelerator():
    yield
    trainers.forget_earlier_trainers()


def under_accelerate(config, with_us):
    trainers.forget_earlier_trainers()
    accelerator = dg.create_accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=copy.deepcopy(config)))
    model = models.tiny()
    if with_us:
        engine, _ = dg.prepare(accelerator, model, dg.Plan(dg.Catalog.of(model), lr=0.1), torch.optim.SGD)
    else:
        engine, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert_engaged(engine, "zero2")
    accelerator.backward(100 * engine(models.batch(0)))
    return jobs.whole_weights(engine)


def alone_and_with_us(config):
    return [under_accelerate(config, with_us) for with_us in (False, True)]


@pytest.mark.parametrize("clipping", [{}, {"gradient_clipping": "auto"}], ids=["absent", "auto"])
def test_a_deepspeed_file_clips_as_under_accelerate_alone(clipping):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}} | clipping
    alone, with_us = ranks.run(2, alone_and_with_us, config)[0]
    assert models.distance(with_us, alone) < 1e-7
    step = torch.cat([(with_us[name] - start).flatten() for name, start in models.tiny().named_parameters()])
    assert step.norm().item() == pytest.approx(0.1, rel=1e-3)  # the rate, times a gradient that is clipped to 1


@pytest.mark.parametrize(("options", "is_swapped"), [({}, True), ({"amsgrad": True}, False)])
@pytest.mark.filterwarnings("ignore:DeepSpeed's optimizer for offload")
def test_under_offload_a_gpu_job_gets_deepspeeds_adam_where_that_steps_alike(options, is_swapped, monkeypatch):
    monkeypatch.setattr(accelerates_deepspeed, "map_pytorch_optim_to_deepspeed", lambda optimizer: "swapped")
    optimizer = torch.optim.AdamW(models.tiny().parameters(), **options)
    config = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    gpu = torch.device("cuda")
    assert for_offload(optimizer, config, gpu) == ("swapped" if is_swapped else optimizer)
    assert for_offload(optimizer, config | {"zero_force_ds_cpu_optimizer": False}, gpu) is optimizer


class DecaysAll(Trainer):
    def get_decay_parameter_names(self, model):
        return [name for name, _ in model.named_parameters() if "embed" not in name]


@pytest.mark.parametrize(("cls", "decay"), [(Trainer, 0.0), (Trainer, 0.3), (DecaysAll, 0.3)])
def test_without_a_plan_trainer_ends_where_it_does_alone(cls, decay, tmp_path):
    def train(with_us):
        args = trainers.arguments("one", tmp_path, learning_rate=3e-3, weight_decay=decay, save_strategy="no")
        trainer = cls(models.llama(), args, train_dataset=trainers.DATA)
        if with_us:
            dg.prepare_trainer(trainer)
        trainer.train()
        return trainer.model.state_dict()

    assert models.distance(train(with_us=True), train(with_us=False)) == 0


def under_blocks(blocks, folder, with_us):
    trainer = trainers.make("zero2", models.llama(), folder, config=copy.deepcopy(blocks), save_strategy="no")
    if with_us:
        dg.prepare_trainer(trainer)
    else:
        engage_cpu_ranks(trainer)
    trainer.train()
    assert_engaged(trainer.model_wrapped, "zero2")
    return jobs.whole_weights(trainer.model_wrapped)


def blocks_alone_and_with_us(blocks, folder):
    return [under_blocks(blocks, folder, with_us) for with_us in (False, True)]


CYCLE = {"cycle_min_lr": 1e-3, "cycle_max_lr": 4e-3, "cycle_first_step_size": 2, "cycle_momentum": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "blocks",
    [
        {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}},
        {"scheduler": {"type": "OneCycle", "params": CYCLE}},
    ],
    ids=["optimizer", "scheduler"],
)
def test_without_a_plan_a_deepspeed_files_own_rates_hold(blocks, tmp_path):
    alone, with_us = ranks.run(2, blocks_alone_and_with_us, blocks, tmp_path)[0]
    assert models.distance(with_us, alone) < 1e-7


def users_part(row):
    return {key: value for key, value in row.items() if not key.startswith(OUR_KEYS) and not key.endswith(TIMINGS)}


@pytest.mark.slow
@pytest.mark.parametrize(("make", "every", "rows_with_norms"), [(dpo, 2, [2, 4]), (sft, 1, [2, 4, 5]), (sft, 3, [4])])
def test_trls_log_is_as_it_was_plus_our_keys(make, every, rows_with_norms, tmp_path):
    pytest.importorskip("transformers", minversion="5.27")

    def train(with_us):
        trainer = make("one", tmp_path)
        trainer.args.logging_steps = 2
        trainer.args.save_strategy = "no"
        if with_us:
            dg.prepare_trainer(trainer, every=every)
        metrics = trainer.train().metrics
        return trainer.state.log_history, metrics

    alone, metrics_alone = train(with_us=False)
    with_us, metrics = train(with_us=True)
    assert list(map(users_part, with_us)) == list(map(users_part, alone))
    assert metrics.keys() == metrics_alone.keys()
    assert [row["step"] for row in with_us if "grad_norm/default" in row] == rows_with_norms


def test_the_logged_learning_rate_is_the_plans_own_whichever_group_is_first(tmp_path):
    trainer = trainers.make("one", models.llama(), tmp_path, logging_steps=1, save_strategy="no")
    dg.prepare_trainer(trainer, models.plan_of(trainer.model))
    trainer.train()
    assert trainer.optimizer.param_groups[0]["name"] == "lr_x0.5"
    logged = [row["learning_rate"] for row in trainer.state.log_history[:-1]]
    assert logged == pytest.approx([0.01, 0.008, 0.006, 0.004, 0.002])
