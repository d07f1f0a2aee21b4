"""Trainer's own checkpoints, resumed under another plan, backend and rank count."""

import errno
import fractions
import os
import warnings
from fractions import Fraction
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import distgroups as dg
from distgroups.checkpoint.saving.file_writer import FileWriter
from distgroups.checkpoint.split import totals
from distgroups.checkpoint.storage.claims import Claim
from distgroups.checkpoint.storage.locations import storage_at
from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.checkpoint.converting.test_frameworks import mixtral
from tests.integrations.test_accelerate import assert_engaged
from tests.support import jobs, models, ranks, trainers
from tests.support.runs import our_warnings

pytestmark = pytest.mark.slow


def two_groups(model):
    """As Trainer alone makes them."""
    named = dict(model.named_parameters())
    decayed = [param for name, param in named.items() if "norm" not in name]
    rest = [param for name, param in named.items() if "norm" in name]
    return [{"params": decayed, "lr": 1e-2, "weight_decay": 0.1}, {"params": rest, "lr": 1e-2, "weight_decay": 0.0}]


def two_group_plan(model):
    return dg.Plan(dg.Catalog.of(model), dg.where("*norm*").set(weight_decay=0.0), lr=1e-2, weight_decay=0.1)


def train(backend, folder, plan=models.plan_of, resume=None, save_by_name=True, **arguments):
    model = models.llama(seed=1 if resume else 0)  # so that weights which were not loaded show
    trainer = trainers.make(backend, model, folder, **arguments)
    if plan is not None:
        dg.prepare_trainer(trainer, plan(model), every=1, save_by_name=save_by_name)
    else:
        engage_cpu_ranks(trainer)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert_engaged(trainer.model_wrapped, backend)
    return jobs.whole_weights(trainer.model_wrapped)


def resume_on_each(backends, checkpoint):
    return [train(backend, checkpoint.parent / backend, resume=checkpoint) for backend in backends]


@pytest.fixture(scope="module")
def regrouped():
    """One process that takes three steps with Trainer's groups, and two with the plan's."""
    return trainers.one_process(models.llama(), [two_groups] * 3 + [models.groups_by_hand] * 2)


@pytest.mark.parametrize(("saved_on", "resumed_on"), [("zero3", ["fsdp2", "ddp"]), ("fsdp2", ["zero2", "fsdp1"])])
def test_the_plan_the_backend_and_the_rank_count_may_change(saved_on, resumed_on, regrouped, tmp_path):
    ranks.run(2, train, saved_on, tmp_path, two_group_plan)
    checkpoint = tmp_path / "checkpoint-3"
    for weights in ranks.run(3, resume_on_each, resumed_on, checkpoint)[0]:
        assert models.distance(weights, regrouped) < 5e-6

    opened = dict(AutoModelForCausalLM.from_pretrained(checkpoint).named_parameters())
    assert models.distance(opened, trainers.one_process(models.llama(), [two_groups] * 3)) < 5e-6
    assert (checkpoint / "training_args.bin").exists()
    stored_bytes = sum(path.stat().st_size for path in checkpoint.rglob("*.safetensors"))
    assert stored_bytes < 3.5 * sum(param.nbytes for param in opened.values())  # the weights and two moments
    assert not [*checkpoint.glob("global_step*"), *checkpoint.glob("*fsdp*")]


@pytest.mark.parametrize(
    ("saved_on", "plan", "resumed_on"),
    [("ddp", None, ["ddp", "zero3"]), ("ddp", two_group_plan, ["fsdp2"]), ("fsdp2 whole", None, ["ddp", "fsdp2"])],
)
def test_a_checkpoint_in_trainers_format_resumes_by_name(saved_on, plan, resumed_on, regrouped, tmp_path):
    ranks.run(2, train, saved_on, tmp_path, plan, save_by_name=False)
    assert not list(tmp_path.rglob("manifest.json"))
    for weights in ranks.run(3, resume_on_each, resumed_on, tmp_path / "checkpoint-3")[0]:
        assert models.distance(weights, regrouped) < 5e-6


@pytest.mark.parametrize("make_model", [lambda seed: trainers.lora_llama(), mixtral], ids=["lora", "mixtral"])
def test_weights_that_trainer_stored_under_other_keys_get_their_state(make_model, tmp_path):
    (unbroken := trainers.make("one", make_model(0), tmp_path)).train()
    resumed = trainers.make("one", make_model(1), tmp_path / "again")
    dg.prepare_trainer(resumed)
    with our_warnings() as said:
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert said == []
    assert models.distance(jobs.whole_weights(resumed.model), jobs.whole_weights(unbroken.model)) < 1e-7


def sharded_by_position(backend, other_backend, folder):
    checkpoint = folder / "checkpoint-3"
    straight = train(backend, folder, save_by_name=False)
    assert models.distance(train(backend, folder / "again", resume=checkpoint), straight) < 1e-7
    with pytest.raises(dg.CheckpointError, match="this backend cannot read"):
        train(other_backend, folder, resume=checkpoint)
    if backend == "zero2":
        with pytest.raises(dg.CheckpointError, match="other groups than the plan's"):
            train(backend, folder, two_group_plan, resume=checkpoint)


@pytest.mark.parametrize(("backend", "other"), [("zero2", "ddp"), ("fsdp1", "zero2"), ("fsdp2", "ddp")])
def test_a_sharded_checkpoint_of_trainers_resumes_as_it_was_saved(backend, other, tmp_path):
    ranks.run(2, sharded_by_position, backend, other, tmp_path)


def unusable(folder):
    train("ddp", folder, None)
    checkpoint = folder / "checkpoint-3"
    with pytest.raises(dg.CheckpointError, match=r"AdamW.* SGD"):
        train("ddp", folder, resume=checkpoint, optim="sgd")
    one_group = {"state": {}, "param_groups": [{"params": [0]}]}
    for content, said in [
        (one_group, "by position"),
        (fractions.Fraction(1), "more than tensors"),
    ]:
        dist.barrier()
        if dist.get_rank() == 0:
            torch.save(content, checkpoint / "optimizer.pt")
        dist.barrier()
        with pytest.raises(dg.CheckpointError, match=said):
            train("ddp", folder, resume=checkpoint)

    straight = train("ddp", folder)  # over the checkpoints that Trainer wrote
    assert models.distance(train("ddp", folder / "again", resume=checkpoint), straight) < 1e-7
    with pytest.raises(ValueError, match="number of parameter groups"):  # and not silently with a new optimizer
        train("ddp", folder, None, resume=checkpoint)


def test_what_cannot_be_resumed_is_an_error(tmp_path):
    ranks.run(2, unusable, tmp_path)


def test_a_checkpoint_without_the_optimizer_resumes_only_if_asked(tmp_path):
    def resume(**options):
        trainer = trainers.make("one", models.llama(1), tmp_path / "again")
        dg.prepare_trainer(trainer, **options)
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
        return {int(state["step"]) for state in trainer.optimizer.state.values()}

    trainers.make("one", models.llama(), tmp_path, save_only_model=True).train()
    with pytest.raises(dg.CheckpointError, match="strict=False"):
        resume()
    with pytest.warns(dg.DistgroupsWarning, match="holds no optimizer state"):
        assert resume(strict=False) == {2}


def best_at_end(backend, make_model, folder):
    """The highest loss is at the first evaluation, so that is the best by this measure."""
    model = make_model()
    evaluation = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainers.make(
        backend, model, folder, save_steps=1, save_total_limit=2, load_best_model_at_end=True, **evaluation
    )
    dg.prepare_trainer(trainer, trainers.plan_of(model))
    trainer.train()
    return jobs.whole_weights(trainer.model_wrapped)


@pytest.mark.parametrize(("backend", "make_model"), [("fsdp2", models.llama), ("zero3", trainers.lora_llama)])
def test_the_best_model_is_kept_and_loaded_at_the_end(backend, make_model, tmp_path):
    weights = ranks.run(2, best_at_end, backend, make_model, tmp_path)[0]
    assert models.distance(weights, trainers.one_process(make_model(), [trainers.groups_by_hand])) < 5e-6
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-5"]
    if make_model is trainers.lora_llama:
        adapter = load_file(tmp_path / "checkpoint-1" / "adapter_model.safetensors")
        expected = get_peft_model_state_dict(make_model(), state_dict=weights)
        torch.testing.assert_close(adapter, expected, rtol=0, atol=0)


class KeepsACount(torch.optim.SGD):
    """In an object that only pickle can store."""

    def step(self, closure=None):
        self.state["count"] = self.state.get("count", Fraction(0)) + 1
        return super().step(closure)


def immovable(folder):
    model = models.llama()
    trainer = trainers.make("ddp", model, folder)
    dg.prepare_trainer(trainer, models.plan_of(model), KeepsACount)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    return sum("by position" in str(one.message) for one in caught)


def test_state_that_has_no_name_is_saved_by_trainer_with_one_warning(tmp_path):
    assert ranks.run(2, immovable, tmp_path) == [1, 0]
    assert torch.load(tmp_path / "checkpoint-3/optimizer.pt", weights_only=False)["state"]["count"] == 3


def storage_fails(folder):
    checkpoint, write = folder / "checkpoint-3", FileWriter.write
    train("ddp", folder)
    saved = {path: path.read_bytes() for path in checkpoint.rglob("*.safetensors")}
    assert len(saved) == 2  # the weights and the optimizer's state

    def train_while(fault):
        def write_after_fault(*args):
            fault()
            write(*args)

        if dist.get_rank() == 0:
            FileWriter.write = write_after_fault
        train("ddp", folder, max_steps=3)

    def fail(number):
        raise OSError(number, os.strerror(number))

    faults = {"No space left": lambda: fail(errno.ENOSPC), "taken over": Claim(storage_at(checkpoint), "save").take}
    for said, fault in faults.items():
        with pytest.raises(dg.CheckpointError, match=said):
            train_while(fault)
        assert {path: path.read_bytes() for path in checkpoint.rglob("*.safetensors")} == saved
    scan = totals.scan
    harms = {
        "did not read back": mock.patch.object(FileWriter, "write", lambda writer, data: write(writer, data + 1)),
        "hold NaN": mock.patch.object(totals, "scan", lambda some: [one._replace(has_nan=True) for one in scan(some)]),
    }
    for said, harm in harms.items():
        with harm, pytest.raises(dg.CheckpointError, match=said):
            train("ddp", folder, max_steps=3)
        assert {path: path.read_bytes() for path in checkpoint.rglob("*.safetensors")} == saved
    with our_warnings() as warned:
        train_while(lambda: fail(errno.ENOSYS))
    return sum("by position" in message for message in warned)


def test_a_storage_that_fails_is_an_error_and_one_that_lacks_an_operation_is_left_to_trainer(tmp_path):
    assert ranks.run(2, storage_fails, tmp_path) == [1, 0]
    assert torch.load(tmp_path / "checkpoint-3/optimizer.pt")["state"]


def replace_trainers_save(backend, folder):
    checkpoint = folder / "checkpoint-3"

    def files():
        dist.barrier()
        found = {path.relative_to(checkpoint): path.read_bytes() for path in checkpoint.rglob("*") if path.is_file()}
        dist.barrier()
        return found

    train(backend, folder, plan=None, max_steps=3)
    trainers_own = files()
    disk_is_full = mock.patch.object(FileWriter, "write", side_effect=OSError(errno.ENOSPC, "No space left"))
    with disk_is_full, pytest.raises(dg.CheckpointError, match="No space left"):
        train(backend, folder, max_steps=3)
    assert files() == trainers_own
    train(backend, folder, max_steps=3)
    train(backend, folder / "fresh", max_steps=3)


@pytest.mark.parametrize("backend", ["ddp", "zero2"])
def test_a_save_in_trainers_format_goes_only_once_ours_is_whole(backend, tmp_path):
    ranks.run(2, replace_trainers_save, backend, tmp_path)
    replaced, fresh = (
        {path.name for path in (folder / "checkpoint-3").iterdir() if not path.name.startswith("distgroups-")}
        for folder in (tmp_path, tmp_path / "fresh")
    )
    assert {name for name in replaced if not name.startswith("zero_to_")} == fresh  # DeepSpeed's script stays


def loss_scales(folder):
    scales = []
    for resume in (None, str(folder / "checkpoint-5")):
        model = models.llama()
        config = {"fp16": {"enabled": True, "initial_scale_power": 30, "hysteresis": 1}}
        trainer = trainers.make("zero2", model, folder, config=config, fp16=True)
        dg.prepare_trainer(trainer, models.plan_of(model))
        trainer.train(resume_from_checkpoint=resume)
        scales.append((trainer.model_wrapped.optimizer.loss_scale, trainer.model_wrapped.global_steps))
    return scales


def test_deepspeeds_loss_scale_is_resumed(tmp_path):
    assert ranks.same(ranks.run(2, loss_scales, tmp_path)) == [(2**25, 5)] * 2  # each step overflows, and halves it
