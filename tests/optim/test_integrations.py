"""The same loop, with a maker for each label, under accelerate, Trainer and Lightning."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import distgroups as dg
from tests.integrations import test_lightning
from tests.integrations.test_accelerate import SETUPS, assert_engaged
from tests.support import jobs, matrices, models, ranks, trainers

pytestmark = pytest.mark.slow


def prepared(backend, makers=matrices.MAKERS, plan_of=matrices.plan_of, **keywords):
    accelerator = dg.create_accelerator(gradient_accumulation_steps=2)
    model = models.tiny()
    plan = plan_of(model)
    model, optimizers, schedulers = dg.prepare(accelerator, model, plan, makers, models.schedule, **keywords)
    assert_engaged(model, backend)
    return accelerator, plan, model, optimizers, schedulers


def loop(accelerator, model, optimizers, schedulers, steps):
    for step in steps:
        for tokens in models.batch(step).chunk(dist.get_world_size())[accelerator.process_index].chunk(2):
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens))
                for stepped in [*optimizers.values(), *schedulers.values()]:
                    stepped.step()
                for optimizer in optimizers.values():
                    optimizer.zero_grad()


def train(backend, folder):
    accelerator, plan, model, optimizers, schedulers = prepared(backend)
    group_ids = {label: [one["group_id"] for one in each.param_groups] for label, each in optimizers.items()}
    assert group_ids["muon"] == ["muon"]
    assert len(group_ids["adamw"]) == 2
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call of")
        loop(accelerator, model, optimizers, schedulers, range(3))
    dg.save(plan, model, folder / "ours", optimizers, scheduler=schedulers)
    if not backend.startswith("fsdp"):  # under which accelerate saves only one optimizer
        accelerator.save_state(folder / "theirs")
        loop(accelerator, model, optimizers, schedulers, [7])
        accelerator.load_state(folder / "theirs")
    loop(accelerator, model, optimizers, schedulers, range(3, 5))
    assert dg.verify(plan, model, optimizers).findings == ()
    return jobs.whole_weights(model)


def resume(backend, folder):
    accelerator, plan, model, optimizers, schedulers = prepared(backend)
    dg.load(plan, model, folder / "ours", optimizers, scheduler=schedulers)
    loop(accelerator, model, optimizers, schedulers, range(3, 5))
    assert dg.verify(plan, model, optimizers).findings == ()
    return jobs.whole_weights(model)


@pytest.mark.parametrize(
    ("first", "second"), [("zero3", "fsdp2"), ("fsdp2", "ddp"), ("ddp", "zero2"), ("fsdp1", "zero0")]
)
def test_prepare_trains_with_one_loop_and_resumes_on_another_backend(first, second, tmp_path):
    trained = ranks.run(3, train, first, tmp_path, env=SETUPS[first])
    resumed = ranks.run(2, resume, second, tmp_path, env=SETUPS[second])
    for weights in trained + resumed:
        assert models.distance(weights, matrices.reference(scheduled=True)) < 1e-5


def scheduled_by_the_config(folder):
    block = {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 4, "warmup_type": "linear"}}
    config = jobs.zero_config(2) | {"scheduler": block}
    rates = []
    for is_resumed in (False, True):
        trainers.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = dg.create_accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=copy.deepcopy(config)))
        model = models.tiny()
        plan = matrices.plan_of(model)
        model, optimizers, _ = dg.prepare(accelerator, model, plan, matrices.MAKERS, models.schedule)
        assert_engaged(model, "zero2")
        with dg.Checkpoints(folder, plan, model, optimizers, scheduler=model.lr_scheduler) as run:
            assert run.resume() == 2 * is_resumed
            for step in range(2 * is_resumed, 2 + is_resumed):
                accelerator.backward(model(models.batch(step)))
            run.save(step + 1)
        assert dg.verify(plan, model, optimizers).findings == ()
        rates.append(
            [param_group["lr"] for label in ("muon", "adamw") for param_group in optimizers[label].param_groups]
        )
    return rates


def test_a_scheduler_block_drives_every_label_and_resumes(tmp_path):
    first, resumed = ranks.same(ranks.run(2, scheduled_by_the_config, tmp_path, env=SETUPS["zero2"]))
    assert first == pytest.approx([0.25 * lr for lr in (1e-2, 5e-3, 1e-2)])
    assert resumed == pytest.approx([2 * lr for lr in first])


def through_accelerates_checkpoint(backend, folder, make=torch.optim.Adafactor, saved_elementwise=False):
    for steps, elementwise in [(range(3), saved_elementwise), (range(3, 5), False)]:
        trainers.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, _, model, optimizer, scheduler = prepared(backend, make, models.plan_of, elementwise=elementwise)
        if steps.start:
            accelerator.load_state(folder)
        loop(accelerator, model, {"": optimizer}, {"": scheduler}, steps)
        accelerator.save_state(folder)
    return models.distance(jobs.whole_weights(model), models.reference(scheduled=True, optimizer=make))


def from_whole_tensors_and_from_shards(backend, folder):
    distances = [through_accelerates_checkpoint(backend, folder / "whole")]
    if backend == "fsdp2":
        distances.append(through_accelerates_checkpoint(backend, folder / "shards", models.adamw, True))
    return distances


@pytest.mark.parametrize(("backend", "kind"), [("fsdp2", "SHARDED"), ("fsdp2", "FULL"), ("zero0", "")])
def test_accelerates_own_checkpoint_resumes_it(backend, kind, tmp_path):
    env = SETUPS[backend] | ({"FSDP_STATE_DICT_TYPE": f"{kind}_STATE_DICT"} if kind else {})
    for distances in ranks.run(2, from_whole_tensors_and_from_shards, backend, tmp_path, env=env):
        assert max(distances) < 1e-5


def shared_out_under_ddp(folder):
    distance = through_accelerates_checkpoint("ddp", folder)
    stored = torch.load(folder / "optimizer.bin")["state"] if dist.get_rank() == 0 else {}
    return distance, [state for state in stored.values() if "kept_on_rank" in state]


def test_accelerates_checkpoint_has_every_owners_state_under_ddp(tmp_path):
    for distance, lacking in ranks.run(2, shared_out_under_ddp, tmp_path, env=SETUPS["ddp"]):
        assert distance < 1e-5
        assert lacking == []


def collected_by_fsdp1():
    job = jobs.Job("fsdp1", **matrices.whole()).train(1)
    for collect in (jobs.FSDP.optim_state_dict, get_optimizer_state_dict):
        with pytest.raises(dg.CheckpointError, match=r"Use distgroups\.save"):
            collect(job.model, job.optimizer)


def test_fsdp1s_own_state_dict_is_refused_with_the_way_out():
    ranks.run(2, collected_by_fsdp1)


class Unknown(torch.optim.AdamW):
    pass


def what_prepare_builds():
    def is_wrapped(*arguments, **keywords):
        built = prepared("fsdp2", *arguments, **keywords)[3]
        each = built.values() if isinstance(built, dict) else [built]
        return [isinstance(one.optimizer, dg.WholeTensorOptimizer) for one in each]

    labelled = {"muon": matrices.Whitening, "adamw": Unknown}
    return [
        is_wrapped(),
        is_wrapped(labelled),
        is_wrapped(labelled, elementwise={"adamw": True}),
        is_wrapped(Unknown, models.plan_of),
        is_wrapped(Unknown, models.plan_of, elementwise=False),
        is_wrapped(torch.optim.Adafactor, models.plan_of),
        is_wrapped(lambda groups: torch.optim.Adafactor(groups), models.plan_of),
    ]


def test_prepare_wraps_only_what_needs_it_or_is_asked_for():
    built = ranks.same(ranks.run(2, what_prepare_builds, env=SETUPS["fsdp2"]))
    assert built == [[True, False], [True, True], [True, False], [False], [True], [True], [True]]


def with_trainer(folder):
    def run(backend, checkpoint=None, **options):
        model = models.llama()
        trainer = trainers.make(backend, model, folder / backend)
        dg.prepare_trainer(trainer, matrices.plan_of(model), matrices.MAKERS, every=2, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("error", dg.DistgroupsWarning)
            trainer.train(resume_from_checkpoint=checkpoint)
        assert_engaged(trainer.model_wrapped, backend)
        assert any("grad_norm/muon" in line for line in trainer.state.log_history)
        return jobs.whole_weights(trainer.model_wrapped)

    trained = [run("fsdp1"), run("zero3"), run("fsdp2", str(folder / "zero3/checkpoint-3"))]
    for backend in ("ddp", "zero0"):  # in Trainer's own format, which has the first rank's optimizer alone
        trained += [run(backend, save_by_name=False), run(backend, str(folder / backend / "checkpoint-3"))]
    return trained


def test_trainer_trains_and_resumes_with_it(tmp_path):
    def linear(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / trainers.STEPS)

    by_hand = matrices.ByHand(models.llama(), schedule=linear)
    reference = by_hand.train(trainers.STEPS, lambda model, step: model(**trainers.batch(step)).loss)
    for trained in ranks.run(2, with_trainer, tmp_path):
        assert all(models.distance(weights, reference) < 1e-5 for weights in trained)


def with_trainers_adafactor(folder):
    """Under DDP it is transformers' optimizer by itself."""
    trained = []
    for backend in ("ddp", "fsdp1", "zero3"):
        model = models.llama()
        trainer = trainers.make(backend, model, folder, optim="adafactor", save_strategy="no")
        dg.prepare_trainer(trainer, models.plan_of(model))
        trainer.train()
        assert_engaged(trainer.model_wrapped, backend)
        assert (type(trainer.optimizer.optimizer).__name__ == "Adafactor") == (backend == "ddp")
        trained.append(jobs.whole_weights(trainer.model_wrapped))
    return [models.distance(weights, trained[0]) for weights in trained[1:]]


def test_the_adafactor_that_trainers_arguments_name_trains_alike_on_flat_shards(tmp_path):
    assert max(ranks.same(ranks.run(2, with_trainers_adafactor, tmp_path))) < 1e-5


class Module(test_lightning.Module):
    def __init__(self, by_plan):
        super().__init__()
        self.plan = matrices.plan_of(self)

    def configure_optimizers(self):
        return dg.WholeTensorOptimizer(self.plan, self.trainer.model, matrices.MAKERS)

    def training_step(self, step):
        return super().training_step(self.global_step)

    def on_train_batch_end(self, *args):
        if self.global_step == 3:
            self.trainer.save_checkpoint(f"{self.trainer.default_root_dir}/saved.ckpt")


def with_lightning(strategy, folder):
    """A whole run, and its last two steps again from Lightning's own checkpoint."""
    test_lightning.Module = Module
    whole_run = test_lightning.fit(strategy, folder)
    return whole_run, test_lightning.fit(strategy, folder / "resumed", ckpt_path=folder / "saved.ckpt")


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_lightning_trains_and_resumes_with_it(strategy, tmp_path):
    for trained in ranks.run(2, with_lightning, strategy, tmp_path):
        assert all(models.distance(weights, matrices.reference()) < 1e-5 for weights in trained)
    assert "grad_norm/muon" in (tmp_path / "lightning_logs/version_0/metrics.csv").read_text()
