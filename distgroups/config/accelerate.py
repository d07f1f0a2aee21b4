"""Write a config for `accelerate launch`."""

from __future__ import annotations

from typing import Any

from distgroups.base.arguments import require_choice, require_counts
from distgroups.base.errors import ConfigError
from distgroups.catalog import Catalog
from distgroups.config.plans import require_plan, unit_classes
from distgroups.config.targets import PRECISIONS, Precision, backend_named, hsdp_replicas
from distgroups.planning import Plan


def accelerate_config(
    plan: Plan,
    *,
    backend: str,
    ranks: int = 2,
    nodes: int = 1,
    precision: Precision = "fp32",
    deepspeed_config_file: str = "deepspeed.json",
    main_address: str | None = None,
    main_port: int = 29500,
    rank0_loading: bool = True,
) -> dict[str, Any]:
    """A config for `ranks` processes in all. With `create_accelerator` it serves GPUs and CPU ranks alike.

    For ZeRO it names `deepspeed_config_file`, which then holds the stage and the precision. On several
    nodes, pass each launcher its ``--machine_rank``, and ``--main_process_ip`` unless `main_address` is given.
    With `rank0_loading`, FSDP takes a transformers model's weights from rank 0, so that the rest need not read them.

    Example:
        >>> dg.accelerate_config(plan, backend="fsdp2", ranks=8)["distributed_type"]
        'FSDP'
    """
    target = backend_named(backend)
    require_choice("precision", precision, PRECISIONS)
    require_plan(plan)
    require_counts(ranks=ranks, nodes=nodes)
    if ranks % nodes:
        raise ConfigError(f"ranks counts all nodes' processes, so {ranks} must be a multiple of nodes={nodes}.")
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if ranks > 1 else "NO",
        "num_processes": ranks,
        "num_machines": nodes,
        "machine_rank": 0,
        "mixed_precision": "no" if precision == "fp32" else precision,
        "use_cpu": False,  # true would start a single process
    }
    if nodes > 1:
        config["main_process_ip"] = main_address
        config["main_process_port"] = main_port
        config["rdzv_backend"] = "static"
        config["same_network"] = True
    if target.zero_stage is not None:
        del config["mixed_precision"]  # accelerate refuses it beside a DeepSpeed file
        config["distributed_type"] = "DEEPSPEED"
        config["deepspeed_config"] = _deepspeed_section(deepspeed_config_file, target.zero_stage, nodes)
    if target.fsdp_version is not None:
        config["distributed_type"] = "FSDP"
        loads_on_rank0 = rank0_loading and _is_from_transformers(plan.catalog)
        config["fsdp_config"] = _fsdp_section(plan.catalog, target.fsdp_version, loads_on_rank0)
    if target.is_hybrid:
        config["parallelism_config"] = _hsdp_section(ranks, nodes)
    return config


def _is_from_transformers(catalog: Catalog) -> bool:
    """Only `from_pretrained` heeds the setting. Any other model is built whole on every rank."""
    return any("PreTrainedModel" in use.modules for entry in catalog for use in entry.registrations)


def _deepspeed_section(config_file: str, stage: int, nodes: int) -> dict[str, Any]:
    section = {"deepspeed_config_file": config_file, "zero3_init_flag": stage == 3}
    if nodes > 1:
        section["deepspeed_multinode_launcher"] = "standard"
    return section


def _fsdp_section(catalog: Catalog, version: int, rank0_loading: bool) -> dict[str, Any]:
    section: dict[str, Any] = {"fsdp_version": version, "fsdp_auto_wrap_policy": "NO_WRAP"}
    classes = unit_classes(catalog)
    if classes:
        section["fsdp_auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
        section["fsdp_transformer_layer_cls_to_wrap"] = ",".join(classes)
    section["fsdp_reshard_after_forward"] = "FULL_SHARD" if version == 1 else True
    section["fsdp_state_dict_type"] = "SHARDED_STATE_DICT"
    section["fsdp_offload_params"] = False
    section["fsdp_cpu_ram_efficient_loading"] = rank0_loading
    if version == 1:
        section["fsdp_use_orig_params"] = True
        section["fsdp_sync_module_states"] = rank0_loading
    return section


def _hsdp_section(ranks: int, nodes: int) -> dict[str, int]:
    replicas = hsdp_replicas(ranks, nodes)
    if replicas is None:
        raise ConfigError(
            f"hsdp needs at least two replicas of at least two ranks each, which {ranks} ranks cannot form."
        )
    sizes = {"dp_replicate": replicas, "dp_shard": ranks // replicas, "tp": 1, "cp": 1}
    return {f"parallelism_config_{name}_size": size for name, size in sizes.items()}
