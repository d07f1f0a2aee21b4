"""Clipping must reach the gradients, and measure them whole and unscaled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from distgroups.backends.hooks.training_events import engine_clipping
from distgroups.base.call_sites import Line
from distgroups.base.text import format_value
from distgroups.verification.check import Code, Fault, local_check
from distgroups.verification.coverage import Checked, NotChecked, needs_steps
from distgroups.verification.job import Job, Needs
from distgroups.verification.training.history import Clip

CLIP_LOCAL = Code(
    "clip-local",
    "gradients are clipped by the norm of one rank's shard",
    "Each rank scales its part by another factor. Call the FSDP wrapper's own model.clip_grad_norm_(max_norm).",
)
CLIP_EMPTY = Code(
    "clip-empty",
    "clipping reaches no gradient",
    "Clip between backward and the step, and pass model.parameters() anew: an iterator is spent after one use.",
)
_SET_IN_CONFIG = 'DeepSpeed clips inside its own step. Set "gradient_clipping" in its config.'
CLIP_NOT_IN_CONFIG = Code("clip-empty", "clipping reaches no gradient", _SET_IN_CONFIG, case="engine")
CLIP_OVERRIDDEN = Code(
    "clip-empty", "the script's clipping has no effect", _SET_IN_CONFIG, severity="warning", case="other norm"
)
CLIP_SCALED = Code(
    "clip-scaled",
    "gradients are clipped while the loss scale is still in them",
    "Call scaler.unscale_(optimizer) before clipping. accelerator.clip_grad_norm_ does that by itself.",
)
_CLIPPING = "clipping"
_UNSCALING = "unscaling before clipping"
# A script may multiply its bound by the scale instead. Unscaled, the bound is then at least this:
_LEAST_BOUND = 1e-2
_LEAST_BOUND_IF_SCALE_IS_READ = 1e-4
_LEAST_SCALE = 2
Clips = Mapping[Line | None, Clip]


def _local(job: Job) -> Iterator[Fault]:
    for clips in job.training.history.clips:
        for line, clip in clips.items():
            if clip.max_norm == math.inf:  # it only measures
                continue
            for name, param in job.params.items():
                is_shard = job.live.handling(param).hides_sharding and len(job.training.peers.ranks) > 1
                if is_shard and param.requires_grad and id(param) in clip.param_ids:
                    yield CLIP_LOCAL.fault(name, line=line)


def _empty(job: Job) -> Iterator[Fault | Checked | NotChecked]:
    look = job.training
    with_gradient = [name for name, seen in look.history.movement.seen.items() if seen.has_gradient]
    engine = look.history.live_engine()
    if not any(look.history.clips):
        clips_itself = engine is not None and engine_clipping(engine) > 0
        why = "DeepSpeed does it inside its step" if clips_itself else "no call of clip_grad_norm_ was seen"
        yield NotChecked(_CLIPPING, why)
        return
    if len(look.history.clips) < 2 or not with_gradient:
        yield needs_steps(_CLIPPING, 2) if with_gradient else NotChecked(_CLIPPING, "there were no gradients")
        return
    yield Checked(_CLIPPING)
    earlier, latest = look.history.clips
    for line in _lines_in_vain(earlier) & _lines_in_vain(latest):
        clip = latest[line]
        asked = format_value(clip.max_norm)
        if engine is None:
            code = CLIP_EMPTY
            detail = "its tensors have no new gradients" if clip.param_ids else "it is given no tensors"
        elif engine_clipping(engine) == 0:
            code, detail = CLIP_NOT_IN_CONFIG, f"the script asks for {asked}, and DeepSpeed does not clip"
        elif clip.max_norm not in (None, engine_clipping(engine)):
            code = CLIP_OVERRIDDEN
            detail = f"the script asks for {asked}, and DeepSpeed clips at {format_value(engine_clipping(engine))}"
        else:
            continue
        yield from (code.fault(name, detail=detail, line=line) for name in with_gradient)


def _scaled(job: Job) -> Iterator[Fault | Checked]:
    log = job.training.recorder.logs.clips
    if log.has_clipped and log.has_unscaled:
        yield Checked(_UNSCALING)
    least = _LEAST_BOUND_IF_SCALE_IS_READ if log.has_read_scale else _LEAST_BOUND
    for (line, _), clip in log.scaled.items():
        scale = float(clip.scale)
        if scale >= _LEAST_SCALE and clip.bound / scale < least:
            detail = f"the bound is {clip.bound / scale:.2g}, and not {format_value(clip.bound)}"
            names = [name for name, param in job.params.items() if id(param) in clip.param_ids]
            yield from (CLIP_SCALED.fault(name, detail=detail, line=line) for name in names)


def _lines_in_vain(clips: Clips) -> set[Line | None]:
    """Beside a call that does reach gradients, another may rightly be for a part of the model that is idle."""
    any_reached = any(clip.reached_gradient for clip in clips.values())
    limiting = {line: clip for line, clip in clips.items() if clip.max_norm != math.inf}
    return {line for line, clip in limiting.items() if not any_reached or not clip.param_ids}


CHECKS = (
    local_check([CLIP_LOCAL], Needs.TRAINING, _local),
    local_check([CLIP_EMPTY, CLIP_NOT_IN_CONFIG, CLIP_OVERRIDDEN], Needs.TRAINING, _empty),
    local_check([CLIP_SCALED], Needs.TRAINING, _scaled),
)
