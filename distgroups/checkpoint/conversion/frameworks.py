"""Import these from `distgroups.checkpoint.foreign.frameworks`."""

from distgroups.checkpoint.foreign.frameworks import (
    BESIDE,
    OPTIMIZER_FILE,
    SCHEDULER_FILE,
    deepspeed_tag,
    placeholder_files,
)

__all__ = ["BESIDE", "OPTIMIZER_FILE", "SCHEDULER_FILE", "deepspeed_tag", "placeholder_files"]
