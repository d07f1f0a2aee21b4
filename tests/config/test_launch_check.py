"""accelerate configs, with the keys and values that people's files have."""

import json
import random
from pathlib import Path

import pytest
import yaml

import distgroups as dg
from tests.config.test_fuzzing import arbitrary
from tests.integrations.test_deepspeed_blocks import DECAY, OPTIMIZER, copied
from tests.support import models

PLAN = models.plan_of(models.tiny())
COMMON = {
    "compute_environment": "LOCAL_MACHINE",
    "debug": False,
    "downcast_bf16": "no",
    "machine_rank": 0,
    "main_training_function": "main",
    "num_machines": 1,
    "num_processes": 8,
    "rdzv_backend": "static",
    "same_network": True,
    "tpu_env": [],
    "use_cpu": False,
}


def fsdp(**changes):
    section = {
        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "fsdp_backward_prefetch": "BACKWARD_PRE",
        "fsdp_cpu_ram_efficient_loading": True,
        "fsdp_offload_params": False,
        "fsdp_sharding_strategy": "FULL_SHARD",
        "fsdp_state_dict_type": "FULL_STATE_DICT",
        "fsdp_sync_module_states": True,
        "fsdp_use_orig_params": True,
    }
    return COMMON | {"distributed_type": "FSDP", "mixed_precision": "bf16", "fsdp_config": section | changes}


def zero(**section):
    return COMMON | {"distributed_type": "DEEPSPEED", "deepspeed_config": section}


def wrapping(classes):
    return fsdp(fsdp_transformer_layer_cls_to_wrap=classes)


INLINE = zero(zero_stage=3, zero3_init_flag=True, offload_param_device="none", gradient_clipping=1.0)


@pytest.fixture(autouse=True)
def beside_deepspeed_files(tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text(json.dumps(copied(3, optimizer=OPTIMIZER, scheduler=DECAY)))
    (tmp_path / "for_four.json").write_text(json.dumps(copied(2) | {"train_batch_size": 4}))
    (tmp_path / "configs").symlink_to(Path("configs").resolve())
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        wrapping("Block,Mlp"),
        fsdp(fsdp_version=2, fsdp_reshard_after_forward=True, activation_checkpointing=True),
        INLINE | {"mixed_precision": "bf16"},
        zero(deepspeed_config_file="ds.json", zero3_init_flag=True, deepspeed_multinode_launcher="standard"),
        COMMON | {"distributed_type": "MULTI_GPU", "gpu_ids": "all", "fsdp_config": {}},
    ],
)
def test_working_configs_have_no_findings(config):
    assert dg.check_accelerate_config(config, PLAN).findings == ()


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "hsdp", "zero2", "zero3"])
def test_the_example_configs_have_no_findings(backend):
    assert dg.check_accelerate_config(f"configs/{backend}/accelerate.yaml").findings == ()


@pytest.mark.parametrize(
    ("config", "code", "severity", "said"),
    [
        (fsdp() | {"num_proceses": 2}, "unknown-key", "error", "Did you mean num_processes"),
        (fsdp(fsdp_forward_prefech=True), "unknown-key", "error", "Did you mean fsdp_forward_prefetch"),
        (fsdp(fsdp_use_orig_param=True), "unknown-key", "warning", "Did you mean fsdp_use_orig_params"),
        (fsdp(fsdp_backward_prefetch_policy="BACKWARD_PRE"), "unknown-key", "warning", "ignored"),
        (fsdp(fsdp_use_orig_params=False), "flat-params", "error", "Set it to true"),
        (wrapping("LlamaDecoderLayer"), "wrap-class", "error", "Its blocks are Block"),
        (wrapping("Block, Mlp"), "wrap-class", "error", "keeps spaces"),
        (wrapping("Block,RotaryPositions"), "wrap-class", "warning", "holds no parameters"),
        (wrapping(["Block"]), "value", "error", "one line"),
        (wrapping("Block,Embedding"), "splits-tie", "warning", "embed.weight = head.weight"),
        (fsdp(fsdp_sync_module_states=False), "conflict", "error", "one value"),
        (fsdp(fsdp_version=2, fsdp_reshard_after_forward="FULL_SHARD"), "value", "error", "true or false"),
        (fsdp(fsdp_reshard_after_forward="HYBRID_SHARD"), "no-effect", "warning", "will use FULL_SHARD"),
        (fsdp(fsdp_state_dict_type="SHARDED"), "value", "error", "SHARDED_STATE_DICT"),
        (fsdp() | {"mixed_precision": False}, "value", "error", "Write 'no'"),
        (fsdp() | {"distributed_type": "MULTI_GPU"}, "no-effect", "warning", "not FSDP"),
        (fsdp() | {"num_machines": 3}, "conflict", "error", "evenly"),
        (COMMON | {"distributed_type": "NO"}, "conflict", "error", "starts one process"),
        (COMMON, "value", "error", "distributed_type is not set"),
        (zero(zero_stage=2, offload_param_device="cpu"), "no-effect", "warning", "offload_param"),
        (zero(zero_stage=2, gradient_clipping="high"), "value", "error", "gradient_clipping"),
        (zero(deepspeed_config_file="ds.json", zero_stage=2), "conflict", "error", "zero_optimization.stage"),
        (zero(deepspeed_config_file="ds.json") | {"mixed_precision": "bf16"}, "conflict", "error", "bf16.enabled"),
        (zero(deepspeed_config_file="absent.json"), "file", "error", "not a file"),
        (zero(deepspeed_config_file="for_four.json"), "batch", "error", "In for_four.json, train_batch_size is 4"),
    ],
)
def test_each_mistake_is_found(config, code, severity, said):
    (found,) = dg.check_accelerate_config(config, PLAN).findings
    assert (found.code, found.severity) == (f"config-{code}", severity)
    assert said in found.message


def test_without_a_plan_what_the_launcher_runs_has_no_error():
    assert dg.check_accelerate_config(fsdp(fsdp_use_orig_params=False)).findings == ()
    assert dg.check_accelerate_config(fsdp() | {"num_machines": 3}).ok
    assert dg.check_accelerate_config(COMMON | {"distributed_type": "NO"}).ok


@pytest.mark.parametrize("config", [fsdp(), INLINE, fsdp(fsdp_version=2)])
def test_a_plan_with_muon_suits_every_backend(config):
    assert dg.check_accelerate_config(config, dg.Plan(PLAN.catalog, dg.recipes.muon(), lr=1)).ok


def test_a_class_on_both_sides_of_a_tie_splits_it():
    model = models.tiny(tied=False)
    model.blocks[0].mlp.down.bias = model.blocks[1].mlp.down.bias
    report = dg.check_accelerate_config(wrapping("Block,Linear,Tiny"), models.plan_of(model))
    assert [finding.message.split()[2] for finding in report.findings] == ["Block,", "Linear,"]


@pytest.mark.parametrize("name", ["launch.yaml", "launch.json", "launch"])
def test_the_command_tells_the_two_kinds_of_file_apart_and_needs_no_recipe(name, cli):
    config = wrapping("LlamaDecoderLayer")
    Path(name).write_text(json.dumps(config) if name.endswith("json") else yaml.safe_dump(config))
    assert cli("check", name)[0] == 0
    status, text = cli("check", name, "--model", "distgroups.rehearsal.embedded:task")
    assert status == 1
    assert "config-wrap-class" in text


def test_any_value_gives_a_report():
    rng = random.Random(0)
    verdicts = set()
    for _ in range(100):
        config = json.loads(json.dumps(rng.choice([wrapping("Block"), INLINE])))
        section = rng.choice([config, config.get("fsdp_config") or config["deepspeed_config"]])
        section[rng.choice(list(section))] = arbitrary(rng)
        verdicts.add(dg.check_accelerate_config(config, PLAN).ok)
    assert verdicts == {True, False}
