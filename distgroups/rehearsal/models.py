"""Turn the command line's MODEL into a model."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.base.errors import ConfigError, DistgroupsError, require, warn
from distgroups.rehearsal import batches, shrinking

EMBEDDED = "distgroups.rehearsal.embedded:task"
_FUNCTION = re.compile(r"[\w.]+:\w+")
_SHRUNK_LIMIT = 100_000_000  # elements


class _Kind(NamedTuple):
    """A kind of transformers model."""

    mapping: str  # in MODEL_FOR_..._MAPPING
    batches: Callable[[Any], batches.MakeBatch]


# By the name in AutoModelFor...
_KINDS = {
    "CausalLM": _Kind("CAUSAL_LM", batches.text),
    "MaskedLM": _Kind("MASKED_LM", batches.text),
    "Seq2SeqLM": _Kind("SEQ_TO_SEQ_CAUSAL_LM", batches.text),
    "ImageTextToText": _Kind("IMAGE_TEXT_TO_TEXT", batches.captioned_images),
    "SpeechSeq2Seq": _Kind("SPEECH_SEQ_2_SEQ", batches.transcribed_sound),
    "CTC": _Kind("CTC", batches.transcribed_sound),
    "AudioClassification": _Kind("AUDIO_CLASSIFICATION", batches.labelled_sound),
    "ImageClassification": _Kind("IMAGE_CLASSIFICATION", batches.labelled_images),
}


class Task(NamedTuple):
    model: nn.Module
    make_batch: Callable[[int], Any]  # from a batch's index; torch is seeded with it first
    loss: Callable[[nn.Module, Any], torch.Tensor]


def meta_model(spec: str) -> nn.Module:
    """The full-size model, without memory."""
    if _FUNCTION.fullmatch(spec):
        try:
            return _call_function(spec, "meta").model
        except ConfigError as error:
            if "meta" not in str(error.__cause__):
                raise
        warn(f"{spec} reads a tensor's value while building, so it is built in memory.")
        return _call_function(spec, "cpu").model
    transformers = require("transformers")
    config = _read_config(spec)
    architecture = getattr(transformers, config.architectures[0], None) if config.architectures else None
    with _as_bad_input(f"Cannot build {spec}"), torch.device("meta"):
        return architecture(config) if architecture else _build(config, spec)


def load_task(spec: str, full: bool) -> Task:
    """The model with random weights, the same in every process."""
    torch.manual_seed(0)
    if _FUNCTION.fullmatch(spec):
        return _call_function(spec, "cpu")
    config = _read_config(spec)
    settings = shrinking.without_noise(config.to_dict())
    if config.is_encoder_decoder and settings.get("decoder_start_token_id") is None:
        settings["decoder_start_token_id"] = 0
    if "ctc_loss_reduction" in settings:  # ranks average a sum, which one process does not
        settings["ctc_loss_reduction"] = "mean"
    if full:
        with _as_bad_input(f"Cannot build {spec}"):
            config = type(config).from_dict(settings)
    else:
        with _as_bad_input(f"Cannot shrink {spec}", "Pass --full, or package.module:function."):
            config = type(config).from_dict(shrinking.shrink(settings))
            _require_small(config, spec)
    model = _build(config, spec)
    make_batch = _KINDS[_kind_of(config, spec)].batches(model.eval())
    return Task(model.train(), lambda index: make_batch(), lambda model, batch: model(**batch).loss)


def _require_small(config: Any, spec: str) -> None:
    with torch.device("meta"):
        model = _build(config, spec)
    if sum(param.numel() for param in model.parameters()) > _SHRUNK_LIMIT:
        raise ValueError("it stays too large")


def _call_function(spec: str, device: str) -> Task:
    module, _, name = spec.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with _as_bad_input(f"Cannot get a model from {spec}"):
        function = getattr(importlib.import_module(module), name)
        with torch.device(device):
            result = function()
    if not isinstance(result, tuple | list) or len(result) != 3 or not isinstance(result[0], nn.Module):
        raise ConfigError(f"{spec} must return (model, make_batch, loss), used as loss(model, make_batch(index)).")
    return Task(*result)


@contextlib.contextmanager
def _as_bad_input(what: str, remedy: str = "") -> Iterator[None]:
    """Whatever a user's function or config makes other code raise is bad input."""
    try:
        yield
    except DistgroupsError:
        raise
    except Exception as error:
        raise ConfigError(f"{what}: {type(error).__name__}: {error}\n{remedy}".rstrip()) from error


def _read_config(spec: str) -> Any:
    remedy = "MODEL is a model id, a folder with a config.json, or package.module:function. Remote code is never run."
    with _as_bad_input(f"Cannot read a transformers config from {spec!r}", remedy):
        return require("transformers").AutoConfig.from_pretrained(spec, trust_remote_code=False)


def _build(config: Any, spec: str) -> nn.Module:
    auto_class = getattr(require("transformers"), f"AutoModelFor{_kind_of(config, spec)}")
    return auto_class.from_config(config, dtype=torch.float32)


def _kind_of(config: Any, spec: str) -> str:
    transformers = require("transformers")
    for kind in _likely_kinds(config):
        if type(config) in getattr(transformers, f"MODEL_FOR_{_KINDS[kind].mapping}_MAPPING"):
            return kind
    raise ConfigError(
        f"{spec} is not a language, vision-language, speech or image classification model. "
        "Pass package.module:function instead."
    )


def _likely_kinds(config: Any) -> list[str]:
    architecture = "".join(config.architectures or ())
    if architecture.endswith(("CausalLM", "LMHeadModel")):
        return ["CausalLM"]
    if hasattr(config, "vision_config"):
        return ["ImageTextToText", "CausalLM", "ImageClassification"]
    if architecture.endswith(("AudioClassification", "SequenceClassification")):
        return ["AudioClassification", "Seq2SeqLM", "MaskedLM", "CausalLM"]
    if config.is_encoder_decoder:
        return ["Seq2SeqLM", "SpeechSeq2Seq"]
    return ["CTC", "MaskedLM", "CausalLM", "ImageClassification", "AudioClassification"]
