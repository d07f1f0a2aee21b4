import json

import pytest

import distgroups as dg
from distgroups.config.checks.sections import FORCE_CPU_OPTIMIZER
from tests.support import models

PLAN = models.plan_of(models.tiny())
BASE = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}


def scheduler(kind, **params):
    return {"scheduler": {"type": kind, "params": params}}


def adamw(**params):
    return {"optimizer": {"type": "AdamW", "params": params}}


@pytest.mark.parametrize(
    ("change", "code", "severity", "said"),
    [
        ({"zero_optimisation": {"stage": 3}}, "unknown-key", "error", "Did you mean zero_optimization"),
        (scheduler("StepLR", step_size=9) | {"zero_optimization": {"stage": 2}}, "conflict", "error", "in the script"),
        ({"stage": 3, "zero_optimization": {"stage": 3}}, "unknown-key", "warning", "ignored"),
        ({"gradient_clipping_": 1}, "unknown-key", "warning", "ignored"),
        ({"stage": 3}, "unknown-key", "error", "belongs inside zero_optimization"),
        ({"zero_optimization": {"stage": 2, "overlap_com": True}}, "unknown-key", "error", "Did you mean overlap_comm"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"devise": "cpu"}}}, "unknown-key", "error", "device"),
        ({"bf16": {"enable": True}}, "unknown-key", "error", "Did you mean enabled"),
        ({"activation_checkpointing": {"partition_activation": True}}, "unknown-key", "error", "partition_activations"),
        (scheduler("WarmupCosineLR", total_num_step=9), "unknown-key", "error", "Did you mean total_num_steps"),
        ({"my_note": "hello"}, "unknown-key", "warning", "ignored"),
        (scheduler("WarmupCosine"), "unknown-type", "error", "Did you mean WarmupCosineLR"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True, "loss_scale": 1}}, "rejected", "error", "simultan"),
        ({"fp16": {"enabled": True}}, "conflict", "error", "Use bf16, or stage 1"),
        ({"zero_optimization": {"stage": 5}}, "rejected", "error", "stage"),
        ({"scheduler": "WarmupLR"}, "rejected", "error", "must be an object"),
        ({"zero_optimization": {"stage": 3, "sub_group_size": "auto"}}, "auto", "error", "sub_group_size"),
        ({"gradient_clipping": "1.0"}, "value", "error", "without quotes"),
        ({"gradient_clipping": float("nan")}, "value", "error", "is nan"),
        ({"gradient_clipping": -1}, "value", "warning", "is -1"),
        (adamw(lr="1e-4"), "value", "error", "optimizer.params.lr is '1e-4'"),
        (adamw(betas=0.9), "value", "error", "list of numbers"),
        (adamw(weight_decy=0.1), "unknown-key", "error", "Did you mean weight_decay"),
        (adamw(max_grad_norm=1), "unknown-key", "error", "Use gradient_clipping"),
        (adamw(lr=1), "outranked", "warning", "the plan's 0.01"),
        ({"optimizer": {"type": "sgd"}}, "unknown-type", "error", "sgd"),
        ({"optimizer": {"type": "Muon"}}, "optimizer-block", "error", "groups of its own"),
        (scheduler("WarmupLR", warmup_num_steps=0), "value", "error", "whole number from 1"),
        (scheduler("WarmupDecayLR"), "value", "error", "total_num_steps must be set"),
        (scheduler("WarmupLR", warmup_max_lr=0.1), "outranked", "warning", "the plan's 0.01"),
        ({"train_batch_size": 16, "gradient_accumulation_steps": 4}, "batch", "error", "2 x accumulation 4 x ranks 4"),
        ({"train_batch_size": 12}, "batch", "error", "is 12"),
        ({"gradient_accumulation_steps": "4"}, "batch", "error", "whole number"),
        ({"gradient_clipping": None}, "implicit-clipping", "warning", "clips at 1.0"),
        (
            {"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}},
            "no-effect",
            "warning",
            "offload_param",
        ),
        ({"zero_optimization": {"stage": 1, "stage3_max_live_parameters": 9}}, "no-effect", "warning", "stage 1"),
        (scheduler("WarmupLR", warmup_max_lr=[1, 1, 2]), "flattens-lr", "error", "does not follow"),
    ],
)
def test_each_silent_mistake_is_found(change, code, severity, said):
    config = {key: value for key, value in {**BASE, **change}.items() if value is not None}
    before = json.dumps(config)
    (found,) = dg.check_deepspeed_config(config, PLAN, ranks=4).findings
    assert (found.code, found.severity) == (f"config-{code}", severity)
    assert said in found.message
    assert json.dumps(config) == before


@pytest.mark.parametrize(
    "change",
    [
        {"train_batch_size": 32, "gradient_accumulation_steps": 4},
        {"zero_optimization": {"stage": 2, "offload_param": {"device": "none"}, "reduce_bucket_size": 5e8}},
        {"tensorboard": {"enabled": False}, "wall_clock_breakdown": False, "steps_per_print": 10},
        {"sequence_parallel_size": 2, "data_efficiency": {"data_routing": {"random_ltd": {"model_type": "decoder"}}}},
        scheduler("WarmupCosineLR", total_num_steps=9),
        scheduler("WarmupLR", warmup_max_lr=[1, 2, 2]),
        scheduler("WarmupDecayLR", total_num_steps=9, warmup_max_lr=None),
    ],
)
def test_sound_configs_have_no_findings(change):
    assert dg.check_deepspeed_config({**BASE, **change}, PLAN, ranks=4).findings == ()


def test_under_trainer_auto_and_an_optimizer_block_are_fine(tmp_path):
    config = {
        "train_batch_size": "auto",
        "gradient_clipping": "auto",
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    }
    (path := tmp_path / "ds.json").write_text(json.dumps(config, indent=2), newline="\r\n")
    assert dg.check_deepspeed_config(path, trainer=True).ok
    assert dg.check_deepspeed_config(path, PLAN, trainer=True).findings == ()


@pytest.mark.parametrize("start", ["// a comment\n", "\N{ZERO WIDTH NO-BREAK SPACE}"])
def test_what_only_deepspeed_can_read_is_refused_for_the_others(start, tmp_path):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    (path := tmp_path / "ds.json").write_text(start + json.dumps(BASE | {"zero_optimization": {"stage": 2}}))
    with pytest.raises(json.JSONDecodeError):
        HfDeepSpeedConfig(str(path))
    launch = {
        "distributed_type": "DEEPSPEED",
        "num_processes": 2,
        "deepspeed_config": {"deepspeed_config_file": str(path)},
    }
    assert dg.check_deepspeed_config(path, bare=True).findings == ()
    reports = (
        dg.check_deepspeed_config(path),
        dg.check_deepspeed_config(path, trainer=True),
        dg.check_accelerate_config(launch),
    )
    assert [(one.code, one.severity) for report in reports for one in report.findings] == [
        ("config-rejected", "warning"),
        ("config-rejected", "error"),
        ("config-rejected", "error"),
    ]


@pytest.mark.parametrize(
    ("change", "code", "severity", "said"),
    [
        ({"bf16": {"enabled": "auto"}}, "auto", "error", "bf16.enabled"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 1}}}, "optimizer-block", "warning", "plan.groups"),
        (scheduler("WarmupLR", warmup_max_lr=0.1), "flattens-lr", "error", "same lr"),
        (scheduler("WarmupDecayLR", total_num_steps=9), "flattens-lr", "error", "same lr"),
        (scheduler("OneCycle", cycle_min_lr=0, cycle_max_lr=1), "flattens-lr", "error", "same lr"),
    ],
)
def test_what_only_the_integrations_put_right_is_found_for_deepspeed_alone(change, code, severity, said):
    (found,) = dg.check_deepspeed_config(BASE | change, PLAN, bare=True).findings
    assert (found.code, found.severity) == (f"config-{code}", severity)
    assert said in found.message
    assert dg.check_deepspeed_config(BASE | change, PLAN).ok


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        adamw(lr=1),
        {"optimizer": {"type": "Muon"}, "zero_optimization": {"stage": 2}},
        scheduler("WarmupLR", warmup_max_lr=0.1),
        scheduler("WarmupLR", warmup_max_lr=[1, 5]),
        {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}, FORCE_CPU_OPTIMIZER: True},
    ],
)
def test_without_a_plan_nothing_is_said_about_one(change, bare):
    report = dg.check_deepspeed_config(BASE | change, bare=bare)
    assert (report.findings, report.skipped) == ((), ())


@pytest.mark.parametrize("change", [{"zero_optimization": {"reduce_bucket_size": "auto"}}, {"scheduler": {}}])
def test_what_deepspeed_passes_over_is_an_error_only_with_a_plan(change):
    reports = [dg.check_deepspeed_config(BASE | change, plan, bare=True) for plan in (None, PLAN)]
    assert [finding.severity for report in reports for finding in report.findings] == ["warning", "error"]


def test_a_file_that_only_deepspeed_alone_runs_is_an_error_only_where_it_is_known_to_go_elsewhere():
    config = BASE | {"zero_optimization": {"stage": 3, "sub_group_size": "auto"}}
    assert dg.check_deepspeed_config(config).ok
    assert not dg.check_deepspeed_config(config, trainer=True).ok
