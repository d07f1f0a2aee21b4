"""Find what DeepSpeed would silently ignore or get wrong in a user's config."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from distgroups.backends.libraries.deepspeed_internals import warn_once_if_too_old
from distgroups.base.arguments import require_counts
from distgroups.base.documents import MAX_DEPTH, read_document
from distgroups.base.errors import ConfigError, require
from distgroups.base.report import Finding, Report, Severity
from distgroups.config.checks import blocks, keys, params, values
from distgroups.config.checks.codes import ConfigCode, error_if_planned
from distgroups.config.checks.sections import TOTAL_BATCH, Config, Reader
from distgroups.config.plans import require_plan
from distgroups.planning import Plan


def check_deepspeed_config(
    config: Mapping[str, Any] | str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    ranks: int | None = None,
    trainer: bool = False,
    bare: bool = False,
) -> Report:
    """Check a DeepSpeed config, or the JSON file that holds one, against the installed DeepSpeed.

    It is taken to be for accelerate, or with ``trainer=True`` for Trainer. Pass ``bare=True`` if it goes straight
    to `deepspeed.initialize`. With a plan, it is also judged as `prepare` or `prepare_trainer` judges it.
    `ranks` is the data-parallel size, for the batch sizes.

    Example:
        >>> report = dg.check_deepspeed_config({"train_micro_batch_size_per_gpu": 4, "gradient_clipping": "1.0"})
        >>> report.findings[0].code
        'config-value'
    """
    if trainer and bare:
        raise ConfigError("A config goes either to Trainer or straight to DeepSpeed. Pass one of trainer and bare.")
    require("deepspeed")
    warn_once_if_too_old()
    settings = read_deepspeed_config(config)
    if plan is not None:
        require_plan(plan)
    if ranks is not None:
        require_counts(ranks=ranks)
    if bare:
        return check_for_reader(settings, plan, Reader.BARE, ranks)
    report = check_for_reader(settings, plan, Reader.TRAINER if trainer else Reader.PREPARE, ranks)
    # Without `trainer`, the file may yet be meant for DeepSpeed alone.
    if not trainer and plan is None and not report.ok:
        alone = check_for_reader(settings, plan, Reader.BARE, ranks)
        report = alone if alone.ok else report
    unreadable = check_accelerate_can_read(config, "error" if trainer else "warning")
    return replace(report, findings=(*unreadable, *report.findings))


def check_accelerate_can_read(config: Any, severity: Severity) -> Iterator[Finding]:
    """DeepSpeed's own reader takes more than JSON. accelerate's, which Trainer uses too, does not."""
    if not isinstance(config, str | bytes | os.PathLike):
        return
    try:
        json.loads(Path(os.fsdecode(config)).read_text(encoding="utf-8"))
    except ValueError as error:
        text = (
            f"accelerate and Trainer cannot read this file, although DeepSpeed alone can ({error}). "
            "Save it as plain JSON in UTF-8: no comments, trailing commas or byte order mark."
        )
        yield Finding(ConfigCode.REJECTED.value, severity, text)


def check_for_reader(settings: Config, plan: Plan | None, reader: Reader, ranks: int | None = None) -> Report:
    """The one decision behind `check` and the integrations: a job starts unless this finds an error."""
    malformed = tuple(keys.check_sections_are_objects(settings))
    if malformed:
        return Report(malformed, skipped=("everything else",))

    findings = [*keys.check_keys(settings), *params.check_params(settings)]
    findings += keys.check_types(settings, error_if_planned(plan))
    findings += values.check_auto(settings, reader, error_if_planned(plan))
    findings += values.check_batch_sizes(settings, ranks)
    findings += values.check_stage(settings)
    findings += values.check_loss_scale(settings, error_if_planned(plan))
    if plan is not None:
        findings += blocks.check_blocks(settings, plan, reader)
    findings += values.check_clipping(settings)

    skipped = []
    if ranks is None and TOTAL_BATCH in settings:
        skipped.append("the batch sizes against the number of ranks (none was given)")
    return Report(tuple(findings), tuple(skipped))


def read_deepspeed_config(config: Any) -> Config:
    if isinstance(config, str | bytes | os.PathLike):
        dialect = importlib.import_module("hjson")  # what DeepSpeed reads files with: it allows comments
        config = read_document(os.fsdecode(config), ConfigError, dialect)
    if not isinstance(config, Mapping):
        raise ConfigError(f"A DeepSpeed config is a JSON object, not a {type(config).__name__}.")
    require_json_structure(config)
    return config


def require_json_structure(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise ConfigError(f"The config is nested more than {MAX_DEPTH} deep, which no setting needs.")
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if not isinstance(key, str):
                raise ConfigError(f"A config's keys are text, and {key!r} is not. Put it in quotes.")
            require_json_structure(inner, depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value:
            require_json_structure(inner, depth + 1)
