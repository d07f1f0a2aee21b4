"""Start the watcher when a process first does something that only a training process does.

Launchers, data-loader workers and compile workers import torch too, and never get that far.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from distgroups.base.patches import Patches
from distgroups.watching.settings import VARIABLE, Settings


def arm() -> None:
    if VARIABLE not in os.environ:
        return
    settings = Settings.from_json(os.environ[VARIABLE])
    patches = Patches()

    def start(made: Any, *args: Any, **kwargs: Any) -> None:
        patches.undo()
        if torch.utils.data.get_worker_info() is None:
            _start(settings, made)

    for owner in (torch.nn.Module, torch.optim.Optimizer, torch.utils.data.DistributedSampler):
        patches.surround(owner, "__init__", before=start)


def _start(settings: Settings, made: Any) -> None:
    try:
        from distgroups.watching.watcher import start_for_command

        start_for_command(settings, made)
    except Exception as error:
        print(f"distgroups: cannot watch this process: {type(error).__name__}: {error}", file=sys.stderr)
