"""DeepSpeed files of the kind that people copy, with optimizer and scheduler blocks full of "auto"."""

import json
import math
import warnings

import pytest
import torch

import distgroups as dg
from tests.integrations import differing
from tests.integrations.test_accelerate import assert_engaged, zero
from tests.integrations.test_trainer import make_trainer
from tests.support import jobs, models, ranks, trainers

OPTIMIZER = {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}
WARMUP = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto")
DECAY = {"type": "WarmupDecayLR", "params": WARMUP | {"total_num_steps": "auto"}}
FROM_A_TENTH = {"type": "WarmupLR", "params": WARMUP | {"warmup_min_lr": 1e-3, "warmup_type": "linear"}}
# DeepSpeed takes two steps at the start of a schedule. These warm up for three steps, and end after five.
DECAY_FACTORS = [0, 0, math.log(2) / math.log(3), 1, 1, 0.5]
TENTH_FACTORS = [0.1, 0.1, 0.4, 0.7, 1, 1]


def copied(stage, **blocks):
    sizes = ["reduce_bucket_size"]
    if stage == 3:
        sizes += ["stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"]
    return {
        "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, "overlap_comm": True, **dict.fromkeys(sizes, "auto")},
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        **blocks,
    }


def run_with(config, folder, function, *args):
    (path := folder / "ds.json").write_text(json.dumps(config))
    return ranks.run(2, function, *args, env=zero(2, ACCELERATE_DEEPSPEED_CONFIG_FILE=str(path)))[0]


def one_process(model, loss, factors):
    optimizer = models.adamw(models.groups_by_hand(model))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factors[step])
    for step in range(5):
        loss(model, models.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return {name: param.detach() for name, param in model.named_parameters()}


def train(stage, scheduler):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    plan = models.plan_of(model)
    model, optimizer, *schedulers = dg.prepare(
        accelerator, model, plan, models.adamw, scheduler, warmup_steps=3, total_steps=5
    )
    assert_engaged(model, f"zero{stage}")
    for step in range(5):
        accelerator.backward(model(models.batch(step).chunk(2)[accelerator.process_index]))
        for stepped in (optimizer, *schedulers):
            stepped.step()
        assert dg.verify(plan, model, optimizer).findings == ()
    return jobs.whole_weights(model)


@pytest.mark.parametrize(
    ("stage", "blocks", "scheduler", "factors"),
    [
        (3, {"optimizer": OPTIMIZER, "scheduler": DECAY}, None, DECAY_FACTORS),
        (2, {"scheduler": FROM_A_TENTH}, None, TENTH_FACTORS),
        (1, {"optimizer": OPTIMIZER}, models.schedule, [0.5, 0.8, 0.8**2, 0.8**3, 0.8**4, 0]),
    ],
)
def test_prepare_follows_the_blocks_with_the_plans_groups(stage, blocks, scheduler, factors, tmp_path):
    config = copied(stage, **blocks, gradient_clipping=0)
    assert dg.check_deepspeed_config(config, models.plan_of(models.tiny())).findings == ()
    weights = run_with(config, tmp_path, train, stage, scheduler)
    assert models.distance(weights, one_process(models.tiny(), torch.nn.Module.__call__, factors)) < 5e-6


def batch_sizes():
    model = models.tiny()
    engine, _ = dg.prepare(dg.create_accelerator(), model, models.plan_of(model), models.adamw)
    assert_engaged(engine, "zero2")
    return engine.train_batch_size(), engine.train_micro_batch_size_per_gpu()


def test_an_auto_micro_batch_comes_from_a_given_total(tmp_path):
    config = copied(2, train_batch_size=16, gradient_accumulation_steps=2)
    assert run_with(config, tmp_path, batch_sizes) == (16, 4)


def train_in_bf16(folder, resume):
    config = copied(3, optimizer=OPTIMIZER, scheduler=DECAY)
    trainer = trainers.make("zero3", models.llama(), folder, config=config, bf16=True, warmup_steps=3)
    dg.prepare_trainer(trainer, models.plan_of(trainer.model), every=1)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    assert_engaged(trainer.model_wrapped, "zero3")
    return jobs.whole_weights(trainer.model_wrapped)


@pytest.mark.slow
def test_trainer_in_bf16_resumes_bit_for_bit(tmp_path):
    unbroken, resumed = (ranks.run(2, train_in_bf16, tmp_path, resume)[0] for resume in (False, True))
    assert {weight.dtype for weight in unbroken.values()} == {torch.bfloat16}
    untrained = {name: param.detach() for name, param in models.llama().bfloat16().named_parameters()}
    assert models.distance(unbroken, resumed) == 0 < models.distance(unbroken, untrained)


def train_in_trainer(stage, blocks, folder, resume):
    trainer, plan = make_trainer(f"zero{stage}", folder, copied(stage, **blocks))
    trainer.args.warmup_steps = 3
    dg.prepare_trainer(trainer, plan, every=1)
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    assert_engaged(trainer.model_wrapped, f"zero{stage}")
    return jobs.whole_weights(trainer.model_wrapped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "blocks", "factors"),
    [
        (3, {"optimizer": OPTIMIZER, "scheduler": DECAY}, DECAY_FACTORS),
        (2, {"scheduler": FROM_A_TENTH}, TENTH_FACTORS),
        (2, {"optimizer": OPTIMIZER}, [0, 1 / 3, 2 / 3, 1, 0.5, 0]),
    ],
)
def test_trainer_follows_the_blocks_with_the_plans_groups_and_resumes(stage, blocks, factors, tmp_path):
    expected = one_process(models.llama(), lambda model, tokens: model(tokens[:4], labels=tokens[:4]).loss, factors)
    for resume in (False, True):
        weights = ranks.run(2, train_in_trainer, stage, blocks, tmp_path, resume)[0]
        assert models.distance(weights, expected) < 5e-6


def outcome(make):
    """The class of the optimizer that runs and our warnings, or the refusal."""
    model = models.tiny()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            engine, _ = dg.prepare(dg.create_accelerator(), model, models.plan_of(model), make)
        except dg.ConfigError as error:
            return f"refused: {error}"
    return " ".join([f"runs {type(engine.basic_optimizer).__name__}.", *differing.ours(caught)])


OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


@pytest.mark.parametrize(
    ("change", "make", "said"),
    [
        ({"optimizer": {"type": "AdamW"}}, None, "runs AdamW."),
        ({"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}, None, "runs SGD."),
        (OFFLOAD | {"zero_force_ds_cpu_optimizer": True}, models.adamw, "runs AdamW."),
        ({"optimizer": {"type": "AdamW", "params": {"lr": "1e-4"}}}, None, "config-value"),
        ({"prescale_gradient": 1}, models.adamw, "Did you mean prescale_gradients"),
    ],
)
def test_a_file_runs_exactly_if_it_passes_the_check(change, make, said, tmp_path):
    config = copied(2) | change
    result = run_with(config, tmp_path, outcome, make)
    assert said in result
    assert result.startswith("runs") == dg.check_deepspeed_config(config, models.plan_of(models.tiny())).ok


def test_a_total_that_nobody_gave_is_asked_for(tmp_path):
    assert "Pass total_steps=" in run_with(copied(2, scheduler=DECAY), tmp_path, outcome, models.adamw)


@pytest.mark.parametrize(
    ("change", "make", "said"),
    [
        ({"optimizer": {"type": "SGD"}}, models.adamw, "refused: The DeepSpeed config's optimizer block names SGD"),
        (OFFLOAD | {"zero_force_ds_cpu_optimizer": True}, torch.optim.SGD, "refused: The DeepSpeed config asks"),
        (OFFLOAD, torch.optim.SGD, "runs SGD. DeepSpeed's optimizer for offload would take other steps"),
    ],
)
def test_the_scripts_optimizer_never_turns_into_another_kind(change, make, said, tmp_path):
    assert run_with(copied(2) | change, tmp_path, outcome, make).startswith(said)
