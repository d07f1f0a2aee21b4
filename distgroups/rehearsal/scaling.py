"""Scale a user's accelerate or DeepSpeed config to a few ranks on this machine, and a few steps."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import yaml

from distgroups.base.errors import ConfigError
from distgroups.config.check import read_deepspeed_config
from distgroups.config.checks.sections import ACCUMULATION, MICRO_BATCH, TOTAL_BATCH, ZERO, section
from distgroups.config.files import ACCELERATE_FILE, DEEPSPEED_FILE
from distgroups.config.launch_file import DEEPSPEED_FILE_KEY, LaunchFile, is_launch_file
from distgroups.config.targets import Backend, backend_named, hsdp_replicas
from distgroups.rehearsal.training import EPS, STEPS, Job

# The rest names machines, devices and ports.
_KEPT_SECTIONS = ("dynamo_config",)
# They would write to the real job's folders and dashboards.
_DEEPSPEED_OUTPUTS = ("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "autotuning")
_BUCKETS = ("reduce_bucket_size", "allgather_bucket_size")
_MAX_BUCKET = 1_000_000  # elements; DeepSpeed allocates them whole, however small the model
_SHORT_SCHEDULE = {"warmup_num_steps": 2, "total_num_steps": 2 * STEPS, "cycle_first_step_size": 3}
_REPLICAS = "parallelism_config_dp_replicate_size"
_SHARDS = "parallelism_config_dp_shard_size"


class ScaledConfig:
    """`job` has the file's precision, clipping, accumulation and blocks. `changes` says what is not as in the file."""

    def __init__(self, path: Path, job: Job, precision: str | None, on_cpu: bool) -> None:
        """The file must have passed its check. `precision` outranks the file's."""
        self.job = job
        self.changes: list[str] = []
        self._launch: dict[str, Any] = {"distributed_type": "MULTI_GPU", "num_processes": job.ranks, "num_machines": 1}
        self._deepspeed: dict[str, Any] | None = None
        if not is_launch_file(path):
            self.backend = self._take_deepspeed(read_deepspeed_config(path), precision, file_precision=None)
            return
        launch = LaunchFile.read(path)
        self._launch.update({key: launch.settings[key] for key in _KEPT_SECTIONS if key in launch.settings})
        file_precision = launch.settings.get("mixed_precision")
        replicates = self._read_parallelism(launch)
        if launch.distributed_type == "DEEPSPEED":
            self.backend = self._take_deepspeed(launch.deepspeed_config(), precision, file_precision)
            if launch.options("deepspeed_config").get("zero3_init_flag"):
                self.changes.append("zero3_init_flag is left out: the model is built whole, and then sharded.")
            return
        self._take_precision(precision, file_precision)
        self._launch["mixed_precision"] = "bf16" if self.job.precision == "bf16" else "no"
        if launch.distributed_type == "FSDP":
            self.backend = self._take_fsdp(launch, replicates, on_cpu)
        elif launch.distributed_type == "NO" or launch.distributed_type.startswith("MULTI_"):
            self.backend = backend_named("ddp")
        else:
            raise ConfigError(f"{path} is for {launch.distributed_type}. DDP, FSDP and DeepSpeed can be rehearsed.")

    def render(self, folder: Path) -> dict[Path, str]:
        """The text of each file that the launch needs."""
        launch = dict(self._launch)
        files = {}
        if self._deepspeed is not None:
            launch["deepspeed_config"] = {DEEPSPEED_FILE_KEY: str(folder / DEEPSPEED_FILE)}
            files[folder / DEEPSPEED_FILE] = json.dumps(self._deepspeed, indent=2)
        files[folder / ACCELERATE_FILE] = yaml.safe_dump(launch)
        return files

    def _take_precision(self, asked: str | None, in_file: str | None) -> None:
        is_half = str(in_file).lower() in ("bf16", "fp16", "fp8")
        if asked is None and is_half and str(in_file).lower() != "bf16":
            self.changes.append(f"bf16 stands in for {in_file}, whose scaling needs more than {STEPS} steps to settle.")
        self.job = self.job._replace(precision=asked or ("bf16" if is_half else "fp32"))

    def _read_parallelism(self, launch: LaunchFile) -> bool:
        """Whether the file asks for several replicas."""
        options = launch.options("parallelism_config")
        in_use = [key for key, size in options.items() if key.endswith("_size") and type(size) is int and size > 1]
        self.changes += [f"{key} is left out." for key in in_use if key not in (_REPLICAS, _SHARDS)]
        return _REPLICAS in in_use

    def _take_fsdp(self, launch: LaunchFile, replicates: bool, on_cpu: bool) -> Backend:
        fsdp = launch.options("fsdp_config")
        self._launch.update(distributed_type="FSDP", fsdp_config=fsdp)
        if on_cpu and fsdp.pop("fsdp_offload_params", False):
            self.changes.append("fsdp_offload_params is off, since the ranks are on the CPU.")
        if "HYBRID" in str(fsdp.get("fsdp_sharding_strategy")).upper():
            fsdp["fsdp_sharding_strategy"] = "FULL_SHARD"
            self.changes.append("FULL_SHARD stands in for the hybrid strategy, since there is one machine.")
        replicas = hsdp_replicas(self.job.ranks, nodes=1)
        if replicates and replicas is not None:
            self._launch["parallelism_config"] = {_REPLICAS: replicas, _SHARDS: self.job.ranks // replicas}
            return backend_named("hsdp")
        if replicates:
            self.changes.append("There is one replica. For two, pass --ranks 4.")
        return backend_named(f"fsdp{launch.fsdp_version}")

    def _take_deepspeed(self, given: Any, precision: str | None, file_precision: str | None) -> Backend:
        config = {key: value for key, value in copy.deepcopy(given).items() if key not in _DEEPSPEED_OUTPUTS}
        self._deepspeed = config
        self._launch["distributed_type"] = "DEEPSPEED"
        for key, name in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
            if section(config, key).get("enabled") is True:
                file_precision = name
        self._take_precision(precision, file_precision)
        bf16 = {**config.pop("bfloat16", {}), **section(config, "bf16"), "enabled": self.job.precision == "bf16"}
        config.update(bf16=bf16, fp16={"enabled": False})
        for key in ("tensor_parallel", "sequence_parallel_size", "data_parallel_size", "elasticity"):
            if config.pop(key, None):
                self.changes.append(f"{key} is left out.")
        self._scale_batch(config)
        self._take_optimizer(config)
        if "scheduler" in config:
            params = section(config["scheduler"], "params")
            config["scheduler"]["params"] = _short_schedule(config["scheduler"]["type"], params)
            self.job = self.job._replace(scheduler=config["scheduler"])
        config[ZERO] = self._scaled_zero(dict(section(config, ZERO)))
        return backend_named(f"zero{config[ZERO]['stage']}")

    def _scale_batch(self, config: dict[str, Any]) -> None:
        accumulation = 1 if config.get(ACCUMULATION, "auto") in ("auto", 1) else 2
        clipping = config.get("gradient_clipping", "auto")
        if clipping == "auto":
            clipping = 1.0  # as accelerate fills it in
        config.pop(TOTAL_BATCH, None)
        config.update({MICRO_BATCH: 1, ACCUMULATION: accumulation, "gradient_clipping": clipping})
        self.job = self.job._replace(accumulation=accumulation, clipping=clipping)

    def _take_optimizer(self, config: dict[str, Any]) -> None:
        if "optimizer" not in config:
            return
        optimizer_type = config["optimizer"]["type"]
        if optimizer_type.lower() not in ("adam", "adamw"):
            del config["optimizer"]
            self.changes.append(f"AdamW stands in for {optimizer_type}, since the tolerance is made for Adam.")
            return
        params = {key: value for key, value in section(config["optimizer"], "params").items() if value != "auto"}
        options = {
            "betas": params.get("betas", (0.9, 0.999)),
            "eps": max(params.get("eps", EPS), EPS),
            "weight_decay": params.get("weight_decay", 0.0),
        }
        config["optimizer"]["params"] = {**params, **options}
        is_decoupled = optimizer_type.lower() == "adamw" or params.get("adam_w_mode", True)
        self.job = self.job._replace(adam={**options, "decoupled_weight_decay": bool(is_decoupled)})

    def _scaled_zero(self, zero: dict[str, Any]) -> dict[str, Any]:
        zero.setdefault("stage", 0)
        if zero["stage"] == "auto":
            zero["stage"] = 2  # accelerate's default
        for key in _BUCKETS:
            if zero.get(key) != "auto":
                zero[key] = min(int(float(zero.get(key, _MAX_BUCKET))), _MAX_BUCKET)
        if zero.get("zero_hpz_partition_size", 1) != 1:
            zero["zero_hpz_partition_size"] = self.job.ranks
        for key in ("offload_optimizer", "offload_param"):
            if section(zero, key).get("device") == "nvme":
                zero[key] = {"device": "cpu"}
                self.changes.append(f"{key} uses host memory in place of NVMe.")
        return zero


def _short_schedule(scheduler_type: str, params: Any) -> dict[str, Any]:
    """So that the few steps pass through the warm-up."""
    short = {key: _SHORT_SCHEDULE.get(key, value) for key, value in params.items()}
    if scheduler_type.startswith("Warmup"):  # its default is a thousand steps
        short["warmup_num_steps"] = _SHORT_SCHEDULE["warmup_num_steps"]
    return {key: value for key, value in short.items() if value != "auto"}
