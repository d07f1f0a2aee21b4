import json

import pytest
import transformers
import yaml

from distgroups.rehearsal.models import EMBEDDED
from distgroups.rehearsal.scaling import ScaledConfig
from distgroups.rehearsal.training import Job
from tests.config.test_launch_check import fsdp, wrapping, zero
from tests.integrations.test_deepspeed_blocks import DECAY, OPTIMIZER, copied

CLUSTER = {"num_machines": 4, "num_processes": 32, "main_process_ip": "node0", "gpu_ids": "0,1,2,3,4,5,6,7"}


def written(folder, config):
    (path := folder / "launch.yaml").write_text(yaml.safe_dump(config))
    return path


def with_deepspeed_file(folder, **changes):
    config = copied(3, optimizer=OPTIMIZER, scheduler=DECAY) | changes
    (folder / "ds.json").write_text(json.dumps(config))
    return written(folder, zero(deepspeed_config_file=str(folder / "ds.json")) | CLUSTER)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_clusters_deepspeed_files_are_rehearsed_in_bf16(cli, tmp_path):
    changes = {"bf16": {"enabled": True}, "gradient_accumulation_steps": 8, "gradient_clipping": 0.1}
    status, text = cli("rehearse", "--config", with_deepspeed_file(tmp_path, **changes))
    assert status == 0, text
    assert "zero3 x2" in text, text
    assert "steps in bf16" in text, text


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_stage_0_passes_though_its_engine_clips_before_the_optimizer_steps(cli, tmp_path):
    changes = {"zero_optimization": {"stage": 0}, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
    status, text = cli("rehearse", "--config", with_deepspeed_file(tmp_path, **changes), "--precision", "fp32")
    assert status == 0, text
    assert "zero0 x2" in text, text


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_failed_row_says_that_zero_decays_a_block_without_gradients(cli, tmp_path):
    transformers.LlavaConfig().save_pretrained(tmp_path)
    status, text = cli("rehearse", tmp_path, "--backend", "zero2")
    (cause,) = (line for line in text.splitlines() if "gets no gradient" in line)
    assert status == 1, text
    assert "encoder.layers.1." in cause, text
    assert "another way" not in text, text


def test_nothing_of_the_cluster_is_left(tmp_path):
    offload = {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/scratch"}, "reduce_bucket_size": 5e8}
    changes = {"train_batch_size": 256, "wandb": {"enabled": True}, "fp16": {"enabled": True}}
    path = with_deepspeed_file(tmp_path, zero_optimization=offload, **changes)
    scaled = ScaledConfig(path, Job(EMBEDDED, ranks=3), None, on_cpu=True)
    text = "".join(scaled.render(tmp_path / "out").values())
    assert not [word for word in ("node0", "gpu_ids", "wandb", "/scratch", '"train_batch_size"') if word in text]
    assert "num_processes: 3" in text
    assert (scaled.backend.name, scaled.job.precision) == ("zero3", "bf16")
    assert len(scaled.changes) == 2


@pytest.mark.parametrize(("ranks", "backend"), [(2, "fsdp2"), (4, "hsdp")])
def test_replicas_are_kept_if_there_are_ranks_enough(ranks, backend, tmp_path):
    sizes = {"parallelism_config_dp_replicate_size": 4, "parallelism_config_dp_shard_size": 8}
    path = written(tmp_path, fsdp(fsdp_version=2) | CLUSTER | {"parallelism_config": sizes})
    scaled = ScaledConfig(path, Job(EMBEDDED, ranks=ranks), "fp32", on_cpu=True)
    assert (scaled.backend.name, scaled.job.precision, len(scaled.changes)) == (backend, "fp32", ranks == 2)


def test_a_file_that_fails_its_check_is_not_launched(cli, tmp_path):
    status, text = cli("rehearse", "--config", written(tmp_path, wrapping("LlamaDecoderLayer")))
    assert status == 1
    assert "config-wrap-class" in text
    assert "was not rehearsed" in text


@pytest.mark.parametrize("options", [("--precision", "fp16"), ("--config", "a.yaml", "--backend", "ddp")])
def test_bad_usage(cli, options):
    assert cli("rehearse", *options)[0] == 2
