"""What a model of transformers says of itself, and how its weights are converted."""

from __future__ import annotations

import copy
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from distgroups.backends.models.live import LiveModel
from distgroups.backends.models.skeleton import skeleton_of
from distgroups.backends.upstream import imported_class, reads
from distgroups.sharding.pieces import Shape
from distgroups.sharding.tiles import Tiling
from distgroups.sharding.tracing import Traced, UntraceableError

# What a transformers model declares about itself, partly in private attributes.


class DeclaredTie(NamedTuple):
    """Two tensors that the config says are one."""

    source: torch.Tensor
    target: torch.Tensor


def embeddings(module: Any, side: Literal["input", "output"]) -> Any:
    """What `get_input_embeddings` or `get_output_embeddings` returns, or None."""
    try:
        return getattr(module, f"get_{side}_embeddings")()
    except (AttributeError, NotImplementedError):
        return None


def declared_ties(live: LiveModel) -> Iterator[DeclaredTie]:
    for node in live.root.walk():
        config: Any = node.module.__dict__.get("config")
        if "all_tied_weights_keys" not in node.module.__dict__ and hasattr(config, "get_text_config"):
            config = config.get_text_config(decoder=True)  # transformers 4 goes by that one
        if getattr(config, "tie_word_embeddings", False):
            for tie in _ties_of(node.module):
                if tie.source is not None and tie.target is not None:
                    yield tie


def _ties_of(model: Any) -> list[DeclaredTie]:
    if "all_tied_weights_keys" in model.__dict__:  # transformers 5 lists the ties that it made
        pairs = model.all_tied_weights_keys.items()
        return [DeclaredTie(_resolve(model, source), _resolve(model, target)) for target, source in pairs]
    return [
        DeclaredTie(_resolve(embeddings(model, "input"), "weight"), _resolve(embeddings(model, "output"), "weight"))
    ]


def _resolve(module: Any, name: str) -> Any:
    for segment in name.split("."):  # by attribute, which PEFT's wrappers forward to the active copy
        module = getattr(module, segment, None)
    return module


def base_prefix(live: LiveModel) -> str:
    """The prefix by which a model with a head differs from the bare model."""
    return getattr(live.root.cls, "base_model_prefix", "")


def obsolete_keys(live: LiveModel) -> list[str]:
    """Regular expressions for keys that old checkpoints hold and the model says it no longer needs."""
    patterns: list[str] = []
    for node in live.root.walk():
        if is_pretrained_model(node.module):
            patterns.extend(getattr(node.module, "_keys_to_ignore_on_load_unexpected", None) or ())
    return patterns


def is_pretrained_model(module: Any) -> bool:
    return isinstance(module, imported_class("transformers.modeling_utils", "PreTrainedModel"))


_LAST_CONFIG_FILES: dict[str, dict[str, str]] = {}  # by the settings that they were made of


@reads("transformers")
def config_files(live: LiveModel, dtype: torch.dtype | None) -> dict[str, str]:
    """The files beside the weights that `from_pretrained` reads. Empty for a model that is not transformers'."""
    model = live.root.module
    if not is_pretrained_model(model):
        return {}
    generation_config = model.generation_config if model.can_generate() else None
    # Making the texts takes milliseconds, and a run asks at every save.
    settings = repr([live.root.cls, dtype, _settings_of(model.config), _settings_of(generation_config)])
    if settings not in _LAST_CONFIG_FILES:
        config = copy.deepcopy(model.config)
        config.architectures = [live.root.cls.__name__]
        config.dtype = dtype
        files = {"config.json": config.to_json_string()}
        if generation_config is not None:
            files["generation_config.json"] = generation_config.to_json_string()
        _LAST_CONFIG_FILES.clear()
        _LAST_CONFIG_FILES[settings] = files
    return _LAST_CONFIG_FILES[settings]


def _settings_of(config: Any) -> Any:
    """A config's own `repr` is as slow as its text."""
    if not hasattr(config, "to_json_string"):
        return config
    return [type(config), {name: _settings_of(value) for name, value in vars(config).items()}]


# transformers' conversions between a model's tensors and those that `save_pretrained` writes.
#
# They are transformers' own tables and functions, run on `Traced` stand-ins, so no value is read.


class KeyTarget(NamedTuple):
    """Where the tables send one key."""

    name: str  # if the key is split, the first of the names
    converter: Any = None  # None if it is only renamed
    pattern: str | None = None  # the converter's that it matched


class Conversions:
    def __init__(self, live: LiveModel) -> None:
        self._core: Any = importlib.import_module("transformers.core_model_loading")
        self._tables: Any = importlib.import_module("transformers.conversion_mapping")
        self._model = skeleton_of(live)

    @classmethod
    def of(cls, live: LiveModel) -> Conversions | None:
        """None unless it is a model of transformers 5 or later."""
        if is_pretrained_model(live.root.module) and importlib.util.find_spec("transformers.conversion_mapping"):
            return cls(live)
        return None

    @reads("transformers")
    def targets(self, keys: Iterable[str]) -> dict[str, KeyTarget]:
        """What `from_pretrained` does with each stored key, in the order in which it joins them."""
        renamings, converters = self._by_kind(self._tables.get_model_conversion_mapping(self._model))
        ordered = sorted(keys, key=self._core.dot_natural_key)
        return {key: _convert_key(_rename_key(key, renamings), converters) for key in ordered}

    @reads("transformers")
    def original_keys(self, names: Iterable[str]) -> dict[str, str]:
        """For each name, the key that it has in the original format, or the pattern of its several keys."""
        transforms = self._tables.get_model_conversion_mapping(self._model, add_legacy=False)
        reverse = [one.reverse_transform() for one in reversed(transforms) if type(one).__name__ != "PrefixChange"]
        renamings, converters = self._by_kind(reverse)
        ordered = sorted(names, key=self._core.dot_natural_key)
        return {name: _rename_key(_convert_key(name, converters).name, renamings) for name in ordered}

    @reads("transformers")
    def convert(self, name: str, targets: Mapping[str, KeyTarget], shapes: Mapping[str, Shape]) -> dict[str, Tiling]:
        """The tensors that are made of the keys whose targets lead to `name`. Raises `UntraceableError`."""
        first_key, first_target = next(iter(targets.items()))
        if len(targets) > 1 and any(target.converter is None for target in targets.values()):
            raise UntraceableError(first_key, "the checkpoint holds the same tensor under another key too")
        if first_target.converter is None:
            return {name: Tiling.whole(first_key, shapes[first_key])}
        converter = copy.deepcopy(first_target.converter)
        for key, target in targets.items():
            converter.add_tensor(name, key, target.pattern, Traced.of(key, shapes[key]))
        try:
            return _traced(lambda: converter.convert(name, model=self._model, config=self._model.config), first_key)
        except UntraceableError as error:
            operations = ", ".join(type(operation).__name__ for operation in converter.operations)
            raise UntraceableError(error.key, f"{error} ({operations})") from error

    @reads("transformers")
    def revert(self, shapes: Mapping[str, Shape]) -> dict[str, Tiling]:
        """The tensors that `save_pretrained` makes of these. Raises `UntraceableError`."""
        revert = self._core.revert_weight_conversion
        tensors = {name: Traced.of(name, shape) for name, shape in shapes.items()}
        return _traced(lambda: revert(self._model, tensors), type(self._model).__name__)

    def kept_alias(self, aliases: Sequence[str]) -> str:
        """The name under which `save_pretrained` keeps a tied tensor."""
        dropped = getattr(self._model, "all_tied_weights_keys", {})
        return next((alias for alias in aliases if alias not in dropped), aliases[0])

    def _by_kind(self, transforms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        renamings = [one for one in transforms if isinstance(one, self._core.WeightRenaming)]
        return renamings, [one for one in transforms if isinstance(one, self._core.WeightConverter)]


def _rename_key(key: str, renamings: Sequence[Any]) -> str:
    for renaming in renamings:
        key, _ = renaming.rename_source_key(key)
    return key


def _convert_key(key: str, converters: Sequence[Any]) -> KeyTarget:
    for converter in converters:
        name, pattern = converter.rename_source_key(key)
        if pattern is not None:
            return KeyTarget(name, converter, pattern)
    return KeyTarget(key)


def _traced(conversion: Callable[[], Mapping[str, Any]], subject: str) -> dict[str, Tiling]:
    try:
        results = conversion()
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise UntraceableError(subject, f"its conversion failed with {error!r}") from error
    tensors = {key: result[0] if isinstance(result, list) else result for key, result in results.items()}
    return {key: tensor.tiling() for key, tensor in tensors.items()}
