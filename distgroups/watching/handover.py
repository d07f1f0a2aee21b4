"""Get a command's settings, and our `sitecustomize`, to each process of a job, on whichever machine it runs.

Over ssh, DeepSpeed's launcher passes on only variables with a few prefixes, of which PYTHON is one, and a shell reads
their values. So the settings travel in one such variable, in base64.

This file needs only the standard library, so that an interpreter can load it by its path while it starts.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distgroups.base.patches import Patches

WATCH = "DISTGROUPS_WATCH"
COMPARE = "DISTGROUPS_COMPARE"
_PACKED = "PYTHON_DISTGROUPS_SETTINGS"
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def packed(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment in which to start the job."""
    settings = {name: environment[name] for name in (WATCH, COMPARE) if name in environment}
    return {
        **environment,
        _PACKED: base64.urlsafe_b64encode(json.dumps(settings).encode()).decode(),
        "PYTHONPATH": with_startup_folder(environment.get("PYTHONPATH", "")),
    }


def unpack() -> None:
    if _PACKED in os.environ:
        os.environ.update(json.loads(base64.urlsafe_b64decode(os.environ[_PACKED])))


def has_lost_startup_folder(environment: Mapping[str, str]) -> bool:
    return _PACKED in environment and _STARTUP_FOLDER not in environment.get("PYTHONPATH", "").split(os.pathsep)


def with_startup_folder(python_path: str) -> str:
    return os.pathsep.join(filter(None, [_STARTUP_FOLDER, _without_startup_folder(python_path)]))


def follow_launchers(patches: Patches, when_imported: Callable[[str, Callable[[ModuleType], None]], Any]) -> None:
    """Both launchers also pass variables on through the file ``.deepspeed_env``."""

    def hook_deepspeed(runners: ModuleType) -> None:
        with contextlib.suppress(AttributeError):  # no job may fail for a name that has moved
            patches.wrap(runners.MultiNodeRunner, "add_export", _export_with_startup_folder)

    def hook_accelerate(utils: ModuleType) -> None:
        with contextlib.suppress(AttributeError):
            patches.wrap(utils, "convert_dict_to_env_variables", _list_without_ours)

    when_imported("deepspeed.launcher.multinode_runner", hook_deepspeed)
    when_imported("accelerate.utils", hook_accelerate)


def _export_with_startup_folder(original: Callable[..., None], runner: Any, key: str, var: str) -> None:
    """A PYTHONPATH in the file replaces ours."""
    original(runner, key, with_startup_folder(var.strip()) if key.strip() == "PYTHONPATH" else var)


def _list_without_ours(original: Callable[..., list[str]], current_env: Mapping[str, str]) -> list[str]:
    """accelerate appends its whole environment to the file. Ours would stay there, and stop the user's next job."""
    users = {name: value for name, value in current_env.items() if name not in (WATCH, COMPARE, _PACKED, "PYTHONPATH")}
    python_path = _without_startup_folder(current_env.get("PYTHONPATH", ""))
    return original({**users, "PYTHONPATH": python_path} if python_path else users)


def _without_startup_folder(python_path: str) -> str:
    return os.pathsep.join(entry for entry in python_path.split(os.pathsep) if entry != _STARTUP_FOLDER)
