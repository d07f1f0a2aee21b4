"""What a script writes must arrive: in a sharded tensor, and in a file. It often writes after its last step."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from distgroups.backends import placeholders
from distgroups.backends.hooks.saved_files import SavedTensor
from distgroups.backends.libraries.torch_internals import local_tensor
from distgroups.backends.models.plain import WRAPPER_SEGMENTS
from distgroups.base.call_sites import shown
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.logs import Logs
from distgroups.verification.training.save_log import Save, Sharding

WRITE_LOST = Code(
    "write-lost",
    "ZeRO-3 tensors are changed inside GatheredParameters without modifier_rank, which throws the change away",
    "Pass modifier_rank=0, and make the change at least on that rank.",
)
SAVE_INCOMPLETE = Code(
    "save-incomplete", "the script writes a file that lacks the model's values", placeholders.HOW_TO_GATHER
)
_MODEL_FILE = re.compile(r"model|adapter|weights|^lora|ckpt|checkpoint", re.IGNORECASE)
_NO_WEIGHTS = re.compile(r"(?<![a-z])(grad(ient)?s?|optim[a-z]*|momentum|fisher|masks?)(?![a-z])", re.IGNORECASE)
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.[^.]+(\.weight)$")  # PEFT leaves it out of its files


def _lost_writes(logs: Logs) -> Iterator[Fault | Checked]:
    if logs.writes.has_looked:
        yield Checked("writes to gathered tensors")
    for line, shapes in logs.writes.lost.items():
        names = [logs.writes.names[param_id] for param_id in shapes if param_id in logs.writes.names]
        yield from (WRITE_LOST.fault(name, ranks=[logs.writes.rank], line=line) for name in names)
        others = [shape for param_id, shape in shapes.items() if param_id not in logs.writes.names]
        if others:
            detail = f"{len(others)} that no optimizer has stepped, the first of shape {others[0]}"
            yield WRITE_LOST.fault(detail=detail, ranks=[logs.writes.rank], line=line)


def _incomplete_saves(logs: Logs) -> Iterator[Fault | Checked]:
    for save in logs.saves.take():
        name = os.path.basename(save.file.path)
        if save.is_ranks_own or (_NO_WEIGHTS.search(name) and not _MODEL_FILE.search(name)):
            continue
        if save.file.is_empty and _MODEL_FILE.search(name):
            yield SAVE_INCOMPLETE.fault(
                detail=f"{shown(save.file.path)} holds no tensor", ranks=[save.rank], line=save.line
            )
        yield from _incomplete_tensors(save, logs.saves.shardings)
        yield Checked("saved files")


def _incomplete_tensors(save: Save, shardings: Mapping[str, set[Sharding]]) -> Iterator[Fault]:
    state_dicts = defaultdict(list)
    for tensor in save.file.tensors:
        if not _NO_WEIGHTS.search(tensor.within):
            state_dicts[tensor.within].append(tensor)
    path = shown(save.file.path)
    for tensors in state_dicts.values():
        shard_keys = _keys_with_shards_shape(tensors, shardings)
        for tensor in tensors:
            is_shard = tensor.is_shard or tensor.key in shard_keys or placeholders.is_flat_parameter(tensor.key)
            if is_shard or placeholders.is_placeholder(tensor.key, tensor.shape):
                what = "a placeholder" if 0 in tensor.shape else "one rank's shard"
                yield SAVE_INCOMPLETE.fault(tensor.key, detail=f"{what} in {path}", ranks=[save.rank], line=save.line)


def _keys_with_shards_shape(tensors: Sequence[SavedTensor], shardings: Mapping[str, set[Sharding]]) -> set[str]:
    """If any has a shape that is neither the whole's nor the shard's, they are another model's."""
    keys = set()
    for tensor in tensors:
        known = shardings.get(_plain_name(tensor.key), set())
        if not known or any(tensor.shape == one.whole for one in known):
            continue
        if not any(tensor.shape == one.local for one in known):
            return set()
        keys.add(tensor.key)
    return keys


def _plain_name(key: str) -> str:
    segments = [segment for segment in key.split(".") if segment not in WRAPPER_SEGMENTS]
    return _ADAPTER_NAME.sub(r"\1\2", ".".join(segments))


def _writes_at_look(job: Job) -> Iterator[Fault | Checked]:
    logs = job.training.recorder.logs
    if job.training.history.step <= 1:
        logs.writes.names.update({id(param): name for name, param in job.params.items()})
    return _lost_writes(logs)


def _saves_at_look(job: Job) -> Iterator[Fault | Checked]:
    """The shapes are remembered, since the model may be gone by the time that the last file is judged."""
    logs = job.training.recorder.logs
    if job.training.history.step <= 1:
        for name, piece in job.pieces.items():
            entry = job.catalog[name]
            local_shapes = {tuple(local_tensor(job.params[name]).shape), tuple(piece.data.shape)} - {entry.shape}
            for alias in entry.aliases:
                logs.saves.shardings[_plain_name(alias)].update(Sharding(entry.shape, one) for one in local_shapes)
    return _incomplete_saves(logs)


_WRITES = local_check([WRITE_LOST], Needs.TRAINING, _writes_at_look)
_SAVES = local_check([SAVE_INCOMPLETE], Needs.TRAINING, _saves_at_look)
CHECKS = (_WRITES, _SAVES)
# What each of them finds when the job ends, for which it needs no model.
AT_END = {_WRITES: _lost_writes, _SAVES: _incomplete_saves}
