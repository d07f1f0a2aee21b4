import contextlib
import io
import os

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch.nn.utils import parameters_to_vector
from transformers import Trainer, TrainerCallback, TrainingArguments

import distgroups as dg
from tests.integrations.test_accelerate import assert_engaged
from tests.support import jobs, models, ranks

# The first label is masked because releases differ on whether it counts in the mean.
DATA = [
    {"input_ids": tokens, "labels": tokens.index_fill(0, torch.tensor(0), -100)}
    for step in range(5)
    for tokens in models.batch(step)[:4]
]
CLIP = 0.1
GROUP_IDS = ["lr_x0.5", "no_decay", "default"]


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def make_trainer(backend, folder, config=None, clip=0, **kwargs):
    AcceleratorState._reset_state(reset_partial_state=True)
    chosen = {}
    if backend.startswith("fsdp"):
        version = int(backend[-1])
        settings = {"version": version, "fsdp_version": version, "use_orig_params": True, "sync_module_states": False}
        chosen = {"fsdp": "full_shard auto_wrap", "fsdp_config": settings | {"state_dict_type": "SHARDED_STATE_DICT"}}
        os.environ.update(
            FSDP_VERSION=str(version), FSDP_STATE_DICT_TYPE="SHARDED_STATE_DICT", ACCELERATE_TORCH_DEVICE="cpu"
        )
    elif backend.startswith("zero"):
        agreed = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": clip}
        chosen = {"deepspeed": jobs.zero_config(int(backend[-1])) | agreed | (config or {})}
    model = models.llama()  # before the arguments, which would switch zero.Init on
    args = TrainingArguments(
        folder,
        max_steps=5,
        per_device_train_batch_size=2,
        use_cpu=True,
        max_grad_norm=clip,
        adam_epsilon=1e-5,
        save_steps=3,
        logging_steps=2,
        report_to="none",
        disable_tqdm=True,
        optim="adamw_torch",
        **chosen,
    )
    if backend.startswith("fsdp") and config is None:
        args.distributed_state.distributed_type = DistributedType.MULTI_GPU
    return InOrder(model, args, train_dataset=DATA, **kwargs), models.plan_of(model)


def train(backend, folder, resume):
    trainer, plan = make_trainer(backend, folder, clip=CLIP)
    dg.prepare_trainer(trainer, plan, every=2)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3") if resume else None)
    assert_engaged(trainer.model_wrapped, backend)
    return jobs.whole_weights(trainer.model_wrapped), trainer.state.log_history, said.getvalue()


def stats_by_hand(optimizer):
    stats = {}
    for group_id, param_group in zip(GROUP_IDS, optimizer.param_groups, strict=True):
        params = param_group["params"]
        stats[f"lr/{group_id}"] = param_group["lr"]
        stats[f"weight_norm/{group_id}"] = torch.cat([param.flatten() for param in params]).norm().item()
        stats[f"grad_norm/{group_id}"] = torch.cat([param.grad.flatten() for param in params]).norm().item()
    return stats


def one_process(clip=0):
    """The weights at the end, and before each step what should be logged."""
    logs = []
    model = models.llama()
    optimizer = models.adamw(models.groups_by_hand(model))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 5)
    for step in range(5):
        model(input_ids=models.batch(step)[:4], labels=models.batch(step)[:4]).loss.backward()
        logs.append(stats_by_hand(optimizer))
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > 2 * clip
        before = [parameters_to_vector(one["params"]) for one in optimizer.param_groups]
        optimizer.step()
        for group_id, weights, one in zip(GROUP_IDS, before, optimizer.param_groups, strict=True):
            logs[-1][f"update_norm/{group_id}"] = (parameters_to_vector(one["params"]) - weights).norm().item()
        optimizer.zero_grad()
        schedule.step()
    return dict(model.named_parameters()), logs


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
def test_trainer_uses_the_groups_logs_them_and_resumes(backend, tmp_path):
    (weights, logs, said), (_, _, said_by_other) = ranks.run(2, train, backend, tmp_path, False)
    assert (said.count("distgroups: training with 3 groups of AdamW"), "distgroups:" in said_by_other) == (1, False)
    assert "Checked the job: no findings. It is checked again every 2 steps.\n  Not resumed." in said
    assert [line.split()[3] for line in said.splitlines() if line.startswith("  lr_x0.5 ")] == ["0.005"]
    expected_weights, expected_logs = one_process(CLIP)
    assert models.distance(weights, expected_weights) < 5e-6
    ours = [line for line in logs if "lr/lr_x0.5" in line]
    assert [line["step"] for line in ours] == [line["step"] for line in logs if "loss" in line] == [2, 4]
    assert ours[0]["lr/lr_x0.5"] == pytest.approx(5e-3 * 0.8)
    assert ours[0]["grad_norm/default"] > 0 < ours[0]["weight_norm/no_decay"]
    for line in ours:
        expected = expected_logs[line["step"] - 1]
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    resumed, _, said = ranks.run(2, train, backend, tmp_path, True)[0]
    assert models.distance(resumed, weights) < 1e-7
    assert f"Resumed from {tmp_path / 'checkpoint-3'}, after step 3." in said


class Saboteur(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step == 2 and dist.get_rank() == 1:
            model.model.norm.weight.data += 1


def sabotaged(folder):
    trainer, plan = make_trainer("ddp", folder, callbacks=[Saboteur()])
    dg.prepare_trainer(trainer, plan, every=2)
    with pytest.raises(dg.VerificationError, match="replicas-differ"):
        trainer.train()
    return trainer.state.global_step


def test_a_fault_during_training_stops_it_at_the_next_check(tmp_path):
    assert ranks.same(ranks.run(2, sabotaged, tmp_path)) == 4


def refusal(backend, config, folder):
    trainer, plan = make_trainer(backend, folder, config)
    if backend == "ddp":
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters())
    with pytest.raises(dg.DistgroupsError) as caught:
        dg.prepare_trainer(trainer, plan)
    return str(caught.value)


@pytest.mark.parametrize(
    ("backend", "config", "said"),
    [
        ("ddp", None, "already has an optimizer"),
        ("zero2", {"optimizer": {"type": "Muon", "params": {}}}, "config-optimizer-block"),
        ("zero2", {"optimizer": {"type": "AdamW", "params": {"weight_decy": 0}}}, "Did you mean weight_decay"),
    ],
)
def test_a_setting_that_would_discard_the_groups_is_an_error(backend, config, said, tmp_path):
    assert said in ranks.same(ranks.run(2, refusal, backend, config, tmp_path))
