"""`convert`."""

from __future__ import annotations

import json

from distgroups.base import text
from distgroups.checkpoint.converting.convert import convert as convert_checkpoint
from distgroups.checkpoint.foreign.contents import Request
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.cli.output import stdout_to_stderr
from distgroups.rehearsal.models import meta_model


def convert(
    source: str,
    destination: str,
    model: str | None,
    request: Request,
    max_file_bytes: int,
    overwrite: bool,
    as_json: bool,
) -> None:
    if model is not None:
        with stdout_to_stderr():  # the user's code may print
            request = request._replace(model=meta_model(model))
    written = convert_checkpoint(source, destination, request, max_file_bytes, overwrite, model)
    if as_json:
        print(json.dumps(_as_json(written), indent=2))
    else:
        _print_summary(written, destination)


def _as_json(written: Checkpoint) -> dict[str, object]:
    manifest = written.manifest
    assert manifest is not None
    groups = [] if manifest.optimizer is None else manifest.optimizer.groups
    return {
        "source": written.written_by,
        "bytes": written.nbytes,
        "weights": list(written.weights.specs),
        "groups": [{"class": group.optimizer_class, "names": group.names} for group in groups],
        "scheduler_steps": [scheduler.steps for scheduler in manifest.schedulers],
        "extra": list(manifest.extra),
        "left_out": list(written.unread),
    }


def _print_summary(written: Checkpoint, destination: str) -> None:
    manifest = written.manifest
    assert manifest is not None
    print(f"Wrote {text.byte_size(written.nbytes)} to {destination}, from a checkpoint of {written.written_by}.")
    print(f"Weights: {len(written.weights.specs)} tensors")
    if manifest.optimizer is None:
        print("Optimizer: none")
    else:
        groups = manifest.optimizer.groups
        classes = " and ".join(dict.fromkeys(group.optimizer_class for group in groups))
        print(f"Optimizer: {classes}, {sum(len(group.names) for group in groups)} parameters in {len(groups)} groups")
    for scheduler in manifest.schedulers:
        print(f"Scheduler: at step {scheduler.steps}")
    if manifest.extra:
        print(f"Extra: {text.listing(list(manifest.extra), 8)}")
    if written.unread:
        print(f"Left out: {text.name_list(written.unread, 8)}")
