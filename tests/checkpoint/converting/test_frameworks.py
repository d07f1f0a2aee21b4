"""Folders that accelerate and Trainer wrote on real ranks, with no help from distgroups."""

import pytest
import torch
import transformers
from accelerate import Accelerator

import distgroups as dg
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.checkpoint.converting import support
from tests.checkpoint.converting.support import convert, manifest_in
from tests.integrations.test_accelerate import FSDP1, FSDP2, assert_engaged, zero
from tests.support import jobs, models, ranks, trainers
from tests.support.warning_filters import warnings_as

pytestmark = pytest.mark.slow

# FSDP1's whole state dict is absent because torch crashes on it without a GPU.
SETUPS = {
    "ddp": {},
    "fsdp1 sharded": FSDP1 | {"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"},
    "fsdp2 sharded": FSDP2 | {"FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"},
    "zero3": zero(3),
}


def save_state(setup, folder):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    model, optimizer, scheduler = dg.prepare(accelerator, model, models.plan_of(model), models.adamw, models.schedule)
    assert_engaged(model, setup)
    for step in range(3):
        accelerator.backward(model(models.batch(step).chunk(2)[accelerator.process_index]))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    with warnings_as("ignore"):
        accelerator.save_state(folder)


@pytest.mark.parametrize("setup", SETUPS)
def test_accelerates_state_goes_on_in_one_process(setup, tmp_path, cli):
    ranks.run(2, save_state, setup, tmp_path / "state", env=SETUPS[setup])
    status, printed = cli("convert", tmp_path / "state", tmp_path / "out")
    assert status == 0, printed
    assert "Left out: random_states" in printed, printed
    model = models.tiny(seed=1)
    plan = models.plan_of(model)
    optimizer = models.adamw(plan.groups(model))
    scheduler = models.schedule(optimizer)
    with pytest.raises(dg.CheckpointError, match="distgroups convert"):
        dg.load(plan, model, tmp_path / "state", optimizer)
    result = dg.load(plan, model, tmp_path / "out", optimizer, scheduler=scheduler)
    assert (result.fresh, result.dropped, result.options) == ((), (), ())
    for step in (3, 4):
        model(models.batch(step)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert models.distance(jobs.whole_weights(model), models.reference(scheduled=True)) < 5e-6


def save_state_as_accelerate_alone_does(folder):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    optimizer = models.adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (10 * accelerator.num_processes))
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    assert_engaged(model, "ddp")
    for step in range(3):
        accelerator.backward(model(models.batch(step)))
        optimizer.step()
        scheduler.step()
    accelerator.save_state(folder)


def test_a_scheduler_that_was_stepped_once_for_each_rank_is_noticed_and_can_be_put_right(tmp_path, cli):
    ranks.run(2, save_state_as_accelerate_alone_does, tmp_path / "state")
    model = models.tiny()
    with pytest.raises(dg.CheckpointError, match=r"has taken 6 steps .* --scheduler-steps 3.* --scheduler-steps 6"):
        convert(tmp_path / "state", tmp_path / "out", model=model, groups=["*"])
    options = ("--model", f"{support.__name__}:tiny_task", "--group", "*", "--scheduler-steps", 3)
    assert cli("convert", tmp_path / "state", tmp_path / "out", *options)[0] == 0
    optimizer = models.adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10)
    assert dg.load(dg.Catalog.of(model), model, tmp_path / "out", optimizer, scheduler=scheduler).options == ()
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [pytest.approx(0.6e-3)]


def test_each_of_several_models_is_converted_with_its_own_optimizer(tmp_path, cli):
    trainers.forget_earlier_trainers()
    accelerator = Accelerator(cpu=True)
    for seed in range(2):
        model = models.tiny(seed, tied=False)
        model, optimizer = accelerator.prepare(model, models.adamw(model.named_parameters()))
        model(models.batch(0)).backward()
        optimizer.step()
    accelerator.save_state(tmp_path / "state", safe_serialization=False)
    trainers.forget_earlier_trainers()
    assert (
        "has the models '0', '1'. Say which to take with --key"
        in cli("convert", tmp_path / "state", tmp_path / "out")[1]
    )
    other = models.tiny(5, tied=False)
    fresh = models.adamw(other.parameters())
    dg.load(
        dg.Catalog.of(other), other, convert(tmp_path / "state", tmp_path / "out", key="1", optimizer_keys=["1"]), fresh
    )
    torch.testing.assert_close(other.state_dict(), model.state_dict())
    torch.testing.assert_close(list(fresh.state.values()), list(optimizer.state.values()))


def mixtral(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 7, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=models.VOCABULARY, num_hidden_layers=1, num_local_experts=2, experts_implementation="eager", **sizes
    )
    return transformers.MixtralForCausalLM(config)


def lora_task():
    return trainers.lora_llama(), None, None


MODELS = {"llama": models.llama, "mixtral": mixtral, "lora": lambda seed=0: trainers.lora_llama()}


def train(backend, kind, folder, resume=None, by_name=False):
    model = MODELS[kind](seed=1 if resume else 0)
    trainer = trainers.make(backend, model, folder)
    if resume or by_name:
        rules = [] if kind == "lora" else [dg.where("*norm*").set(weight_decay=0.0)]
        dg.prepare_trainer(trainer, dg.Plan(dg.Catalog.of(model), *rules, lr=1e-2, weight_decay=0.1))
    else:
        engage_cpu_ranks(trainer)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    if backend != "one":
        assert_engaged(trainer.model_wrapped, backend)
    return jobs.whole_weights(trainer.model_wrapped)


@pytest.mark.parametrize(
    ("backend", "kind", "model", "later"),
    [
        ("zero3", "llama", None, "fsdp2"),
        ("fsdp2", "llama", None, "zero2"),
        ("fsdp2 whole", "llama", None, "ddp"),
        ("ddp", "mixtral", "its folder", "ddp"),
        ("ddp", "lora", f"{__name__}:lora_task", "zero2"),
        ("zero3", "lora", None, "ddp"),
        ("fsdp2", "lora", None, "ddp"),
    ],
)
def test_trainer_goes_on_from_its_converted_folder_on_another_backend(backend, kind, model, later, tmp_path, cli):
    unbroken, _ = ranks.run(2, train, backend, kind, tmp_path)
    source, converted = tmp_path / "checkpoint-3", tmp_path / "converted"
    arguments = []
    if model is not None:
        assert "only by position. Pass --model" in cli("convert", source, converted)[1]
        arguments = ["--model", source if model == "its folder" else model]
    status, printed = cli("convert", source, converted, *arguments)
    assert status == 0, printed
    assert manifest_in(converted)["extra"]["step"] == 3
    resumed = ranks.run(3, train, later, kind, tmp_path / "later", resume=converted)[0]
    assert models.distance(resumed, unbroken) < 5e-6
    if (source / "config.json").exists():
        _, report = transformers.AutoModelForCausalLM.from_pretrained(converted, output_loading_info=True)
        assert not any(report.values())
    if model is not None:  # the weights alone need no model, whatever form they are stored in
        assert cli("convert", source, tmp_path / "weights", "--no-optimizer")[0] == 0
        first, second = MODELS[kind](), MODELS[kind]()
        dg.load(dg.Catalog.of(first), first, tmp_path / "weights")
        dg.load(dg.Catalog.of(second), second, converted)
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "lora"])
def test_a_trainer_folder_that_is_by_name_already_keeps_its_optimizer_and_its_other_files(kind, tmp_path, cli):
    unbroken = train("one", kind, tmp_path, by_name=True)
    source, converted = tmp_path / "checkpoint-3", tmp_path / "converted"
    (source / "ema_model.safetensors").write_bytes(b"a callback's")
    (source / "samples").mkdir()
    status, printed = cli("convert", source, converted)
    assert status == 0
    assert "Optimizer: AdamW" in printed
    assert "samples/" in printed
    assert (converted / "ema_model.safetensors").read_bytes() == b"a callback's"
    assert models.distance(train("one", kind, tmp_path / "later", resume=converted), unbroken) == 0
    trainers.forget_earlier_trainers()
