"""`config` and `check`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any, NamedTuple

from distgroups.base import text
from distgroups.base.errors import ConfigError
from distgroups.base.report import Report
from distgroups.cli.models import plan_for
from distgroups.cli.output import stdout_to_stderr
from distgroups.config import check_accelerate_config, check_deepspeed_config
from distgroups.config.checks.codes import ConfigCode
from distgroups.config.files import ACCELERATE_FILE, render
from distgroups.config.launch_file import is_launch_file
from distgroups.config.memory import estimate
from distgroups.config.targets import BACKENDS, Backend, backend_named
from distgroups.planning import Plan


class ZeroSettings(NamedTuple):
    """The arguments of `deepspeed_config` that the command offers."""

    micro_batch_size: int = 1
    gradient_accumulation_steps: int = 1
    gradient_clipping: float = 0
    fp32_gradients: bool = False
    offload_optimizer: bool = False


def write(
    model: str,
    recipe: Path | None,
    backend_name: str,
    ranks: int,
    nodes: int,
    precision: Any,
    zero: ZeroSettings,
    rank0_loading: bool,
    folder: Path,
    overwrite: bool,
) -> None:
    backend = backend_named(backend_name)
    if backend.fsdp_version is not None and zero.fp32_gradients:
        raise ConfigError(
            "accelerate's file has no key for the dtype that FSDP reduces in. In the script, give "
            "FullyShardedDataParallelPlugin a mixed_precision_policy with reduce_dtype=torch.float32."
        )
    if not backend.is_deepspeed and zero != ZeroSettings():
        raise ConfigError(
            "Only DeepSpeed reads batch size, accumulation, clipping, gradient dtype and offload from a file. "
            f"For {backend.name}, set them in the script."
        )
    plan = plan_for(model, recipe)
    files = render(plan, backend.name, folder, ranks, nodes, precision, rank0_loading, **zero._asdict())
    _write_files(folder, files, overwrite)
    _print_launch_command(folder, nodes)
    _print_memory(plan, backend, ranks, nodes, precision)
    _print_advice(backend, zero)


def _write_files(folder: Path, files: dict[Path, str], overwrite: bool) -> None:
    existing = [str(path) for path, content in files.items() if path.exists() and not _holds(path, content)]
    if existing and not overwrite:
        raise ConfigError(f"Nothing was written, to keep {' and '.join(existing)}. Pass --overwrite, or another -o.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, content in files.items():
            path.write_text(content)
            print(f"Wrote {path}")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}.") from error


def _holds(path: Path, content: str) -> bool:
    return path.is_file() and os.access(path, os.R_OK) and path.read_bytes() == content.encode()


def _print_launch_command(folder: Path, nodes: int) -> None:
    where = "from this folder"
    command = shlex.join(["accelerate", "launch", f"--config_file={folder / ACCELERATE_FILE}"])
    if nodes > 1:
        where += ", on each node"
        command += ' --machine_rank "$NODE_RANK" --main_process_ip "$MAIN_ADDRESS"'
    print(f"\nLaunch {where}:\n  {command} YOUR_SCRIPT.py\n")


def _print_memory(plan: Plan, chosen: Backend, ranks: int, nodes: int, precision: Any) -> None:
    rows = []
    for backend in BACKENDS:
        memory = estimate(plan, backend, ranks, nodes, precision)
        if memory is not None:
            title = f"{backend.name} *" if backend == chosen else backend.name
            sizes = [memory.weights, memory.gradients, memory.optimizer, memory.total]
            rows.append([title, *map(text.byte_size, sizes)])
    print(f"Memory on each of {ranks} ranks, with Adam and {precision}:")
    print(text.table(["backend", "weights", "gradients", "optimizer", "total"], rows))
    print("Activations are not counted, nor are gathered layers and communication buffers.")


def _print_advice(backend: Backend, zero: ZeroSettings) -> None:
    if zero.fp32_gradients:
        print("The table has ZeRO's gradients in the model's precision. Accumulating in fp32 adds to them.")
    if zero.offload_optimizer:
        print("\nThe optimizer's share will be in host memory, where torch's AdamW is slow.")
        print("Give prepare deepspeed.ops.adam.DeepSpeedCPUAdam, which compiles on first use.")
    if backend.fsdp_version is not None:
        print("\nWith Trainer, call dg.prepare_trainer. Without it, trainer.save_model() writes nothing here.")


def check(
    file: Path, model: str | None, recipe: Path | None, ranks: int | None, trainer: bool, bare: bool, as_json: bool
) -> int:
    if model is None and recipe is not None:
        raise ConfigError("--recipe needs --model: together they make the plan to check against.")
    plan = plan_for(model, recipe) if model else None
    report = check_file(file, plan, has_recipe=recipe is not None, ranks=ranks, trainer=trainer, bare=bare)
    print(report.to_json() if as_json else report)
    return 0 if report.ok else 1


def check_file(
    file: Path,
    plan: Plan | None,
    *,
    has_recipe: bool,
    ranks: int | None = None,
    trainer: bool = False,
    bare: bool = False,
) -> Report:
    with stdout_to_stderr():  # DeepSpeed logs to stdout
        if not is_launch_file(file):
            report = check_deepspeed_config(file, plan, ranks=ranks, trainer=trainer, bare=bare)
        elif bare:
            raise ConfigError(f"--bare is for a DeepSpeed config, and {file} is accelerate's.")
        else:
            report = check_accelerate_config(file, plan, ranks=ranks, trainer=trainer)
    return report if plan is None or has_recipe else _without_rates(report)


def _without_rates(report: Report) -> Report:
    """Without a recipe the plan's rates are only examples, so a file cannot be blamed for having others."""
    about_rates = (ConfigCode.OUTRANKED.value, ConfigCode.FLATTENS_LR.value)
    kept = tuple(finding for finding in report.findings if finding.code not in about_rates)
    if kept == report.findings:
        return report
    return Report(kept, (*report.skipped, "the file's rates and decay against the plan (no recipe was given)"))
