"""The versions that this process runs with."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import sys

_LIBRARIES = ("torch", "deepspeed", "accelerate", "transformers", "peft", "trl", "lightning", "pytorch_lightning")


def loaded_versions() -> dict[str, str]:
    """A library that is installed and not imported has no part in the job, and is left out."""
    versions = {"python": platform.python_version(), "distgroups": _own_version()}
    for library in _LIBRARIES:
        version = getattr(sys.modules.get(library), "__version__", None)
        if version is not None:
            versions[library] = str(version)
    return versions


@functools.cache
def _own_version() -> str:
    try:
        return importlib.metadata.version("distgroups")
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return "unknown"
