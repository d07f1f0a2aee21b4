"""The generated configs as files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import yaml

from distgroups.config.accelerate import accelerate_config
from distgroups.config.arguments import Precision
from distgroups.config.deepspeed import deepspeed_config
from distgroups.planning import Plan

ACCELERATE, DEEPSPEED = "accelerate.yaml", "deepspeed.json"


def render(
    plan: Plan, backend: str, folder: Path, ranks: int, nodes: int = 1, precision: Precision = "fp32", **deepspeed: Any
) -> dict[Path, str]:
    """The text of each file that a launch needs. accelerate resolves `folder` from where it is launched."""
    launch = accelerate_config(
        plan,
        backend=backend,
        ranks=ranks,
        nodes=nodes,
        precision=precision,
        deepspeed_config_file=str(folder / DEEPSPEED),
    )
    files = {folder / ACCELERATE: yaml.safe_dump(launch, sort_keys=False)}
    if backend.startswith("zero"):
        config = deepspeed_config(
            plan, stage=int(backend[-1]), precision=precision, **{"micro_batch_size": 1, **deepspeed}
        )
        files[folder / DEEPSPEED] = json.dumps(config, indent=2) + "\n"
    return files
