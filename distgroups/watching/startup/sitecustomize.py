"""Python runs this as it starts, in every process of a job under `distgroups watch` or `compare`.

They put it on PYTHONPATH. It runs the user's own `sitecustomize`, which it hides.
Of distgroups it imports nothing until torch is imported.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_HOOKED = (
    "accelerate",
    "deepspeed",
    "lightning",
    "lightning_fabric",
    "peft",
    "pytorch_lightning",
    "safetensors.torch",
    "transformers",
)


def _arm(torch: object) -> None:
    try:
        from distgroups.watching.trigger import arm
    except ImportError as error:
        print(f"distgroups: cannot watch {sys.executable}: {error}. Install distgroups there.", file=sys.stderr)
    else:
        arm()


def _arm_comparison(torch: object) -> None:
    """A process that is not armed would train on and save, so it may not go on."""
    try:
        from distgroups.comparing.process import arm

        arm()
    except Exception as error:
        print(f"distgroups: cannot record {sys.executable}: {error!r}. Is distgroups installed there?", file=sys.stderr)
        os._exit(1)


def _import_torch(*cause: object) -> None:
    import importlib.util

    if "torch" not in sys.modules and importlib.util.find_spec("torch") is not None:
        importlib.import_module("torch")


class _TorchFirst:
    """A comparison hooks these libraries as soon as torch is there. None may be half imported by then."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in _HOOKED:
            _import_torch()


def _load(*path: str) -> dict:  # type: ignore[type-arg]
    """The names in one of our files that needs only the standard library."""
    import runpy

    return runpy.run_path(os.path.join(os.path.dirname(os.path.dirname(_FOLDER)), *path))


def _guard_files(settings_path: str, patches: object) -> None:
    """Before the script's first line, which may remove a checkpoint."""
    import json
    import pathlib

    try:
        settings = json.loads(pathlib.Path(settings_path).read_text())
        if not settings["may_save"]:
            folder = pathlib.Path(settings["folder"], "scratch")
            scratch = _load("comparing", "scratch.py")["Scratch"](folder, settings["started_at"])
            scratch.guard_files(patches)
    except Exception as error:
        advice = "On several machines, pass --report with a path on a disk that they share."
        print(f"distgroups: cannot guard the files of {os.uname().nodename}: {error!r}. {advice}", file=sys.stderr)
        os._exit(1)


def _wait_for_torch() -> None:
    when_imported = _load("base", "imports.py")["when_imported"]
    patches = _load("base", "patches.py")["PROCESS_WIDE"]
    handover = _load("watching", "handover.py")
    handover["unpack"]()
    handover["follow_launchers"](patches, when_imported)
    if handover["COMPARE"] in os.environ:
        _guard_files(os.environ[handover["COMPARE"]], patches)
        when_imported("torch", _arm_comparison)
        when_imported("distgroups", _import_torch)
        sys.meta_path.insert(0, _TorchFirst())
    else:
        when_imported("torch", _arm)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
if sys.version_info >= (3, 10):  # noqa: UP036 (a job may start any interpreter)
    _wait_for_torch()

_this_module = sys.modules.pop(__name__)
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault(__name__, _this_module)
