"""A user's config for `accelerate launch`, read as the launcher reads it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from distgroups.backends.libraries import accelerate_internals
from distgroups.base.documents import read_document
from distgroups.base.errors import ConfigError
from distgroups.config.check import read_deepspeed_config, require_json_structure
from distgroups.config.checks.sections import MICRO_BATCH, ZERO, Config, section

DEEPSPEED_FILE_KEY = "deepspeed_config_file"
_PREFIXES = {"fsdp_config": "fsdp_", "fp8_config": "fp8_", "dynamo_config": "dynamo_"}  # the launcher adds them
_TELLING_KEYS = {"distributed_type", "compute_environment", "num_processes", "fsdp_config", "deepspeed_config"}


class LaunchFile(NamedTuple):
    settings: Config
    folder: Path | None = None  # where the file is

    @classmethod
    def read(cls, config: Any) -> LaunchFile:
        folder = None
        if isinstance(config, str | bytes | os.PathLike):
            folder = Path(os.fsdecode(config)).parent
            config = read_document(os.fsdecode(config), ConfigError)
        if not isinstance(config, Mapping):
            raise ConfigError(f"An accelerate config is a mapping of keys to values, not a {type(config).__name__}.")
        require_json_structure(config)
        return cls(config, folder)

    @property
    def distributed_type(self) -> str:
        given = self.settings.get("distributed_type")
        return "NO" if given is False else str(given)  # YAML reads a bare NO as false

    @property
    def fsdp(self) -> dict[str, Any]:
        """With the launcher's defaults for what the file leaves out."""
        return {**accelerate_internals.launcher_defaults(), **self.options("fsdp_config")}

    @property
    def fsdp_version(self) -> str:
        return str(self.options("fsdp_config").get("fsdp_version", 1))

    def options(self, name: str) -> dict[str, Any]:
        """A section, by the launcher's names for its keys."""
        return {option_name(name, key): value for key, value in section(self.settings, name).items()}

    @property
    def named_deepspeed_file(self) -> Path | None:
        named = self.options("deepspeed_config").get(DEEPSPEED_FILE_KEY)
        return None if named in (None, "none") else Path(str(named))

    def find_deepspeed_file(self) -> Path | None:
        """From the current folder, as the launcher does, or else from this file's folder or one above it."""
        named = self.named_deepspeed_file
        if named is None:
            return None
        candidates = [named]
        if self.folder is not None:
            candidates += [folder / named for folder in (self.folder, *self.folder.resolve().parents)]
        return next((path for path in candidates if os.path.isfile(path)), None)

    def deepspeed_config(self) -> Config:
        """The named file's, or the one that accelerate makes of the section."""
        if self.named_deepspeed_file is not None:
            return read_deepspeed_config(self.find_deepspeed_file() or self.named_deepspeed_file)
        options = {key: value for key, value in self.options("deepspeed_config").items() if value is not None}
        zero = {"stage": _as_number(options.get("zero_stage", 2), int)}
        for key in ("offload_optimizer", "offload_param"):
            zero[key] = {"device": str(options.get(f"{key}_device", "none")).lower()}
        return {
            MICRO_BATCH: "auto",
            "gradient_accumulation_steps": _as_number(options.get("gradient_accumulation_steps", "auto"), int),
            "gradient_clipping": _as_number(options.get("gradient_clipping", "auto"), float),
            ZERO: zero,
        }


def option_name(section_name: str, key: str) -> str:
    prefix = _PREFIXES.get(section_name, "")
    return key if key.startswith(prefix) else prefix + key


def is_launch_file(path: Path) -> bool:
    """Whether the file is accelerate's and not DeepSpeed's. Both may be JSON."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return True
    try:
        return not _TELLING_KEYS.isdisjoint(LaunchFile.read(path).settings)
    except ConfigError:  # DeepSpeed's reader allows more, and says what is wrong
        return False


def _as_number(value: Any, kind: type) -> Any:
    """The launcher passes values on as text, so quotes do no harm."""
    try:
        return kind(str(value))
    except ValueError:
        return value
