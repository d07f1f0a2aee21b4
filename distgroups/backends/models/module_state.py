"""What modules put into `state_dict()` besides their parameters and buffers, and how they take it back.

The model's own `state_dict()` cannot be used: a wrapper's may gather every weight.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import is_dtensor, unsharded_class
from distgroups.backends.models.adapter import TensorRef
from distgroups.backends.models.fsdp1 import wrapper_class
from distgroups.backends.models.live import LiveModel
from distgroups.backends.models.plain import WRAPPER_SEGMENTS
from distgroups.backends.upstream import imported_class, reads

EXTRA_STATE = "_extra_state"  # the key of what `get_extra_state()` returns


class ModuleValue(NamedTuple):
    """One such value, such as a quantized layer's scales, under the key that its own module gives it."""

    module: nn.Module
    local_key: str
    value: Any
    is_buffer: bool = False

    @classmethod
    def of_buffer(cls, ref: TensorRef) -> ModuleValue:
        tensor = ref.tensor.coalesce() if ref.tensor.is_sparse else ref.tensor  # so that equal ones have equal digests
        return cls(ref.module, ref.attribute, tensor, is_buffer=True)

    @property
    def is_extra_state(self) -> bool:
        return self.local_key.endswith(EXTRA_STATE)


def module_values(live: LiveModel) -> dict[str, ModuleValue]:
    """By key in the state dict, with no wrapper's segments."""
    refs = live.parameters | live.buffers
    known_tensors = {id(ref.tensor) for ref in refs.values()}
    found = {}
    custom_classes = set(filter(_has_custom_state, set(map(type, live.modules.values()))))
    for name, module in reversed(live.modules.items()):  # inner modules first, so that a value goes to its maker
        if not (module._state_dict_hooks or type(module) in custom_classes):
            continue
        for local_key, value in _custom_state(module).items():
            key = _without_wrappers(f"{name}." if name else "", local_key, live.modules)
            is_weight = key in refs or id(value) in known_tensors or is_dtensor(value)
            if not is_weight and key not in found:
                found[key] = ModuleValue(module, local_key, value)
    return dict(sorted(found.items()))


def place_for(module: nn.Module, local_key: str) -> ModuleValue | None:
    """For a key that the module does not list: where it would go, unless the module certainly has no use for it."""
    if local_key in module._buffers:
        is_persistent = local_key not in module._non_persistent_buffers_set
        return ModuleValue(module, local_key, None, is_buffer=True) if is_persistent else None
    cls: Any = unsharded_class(type(module))
    has_own_loader = (
        cls._load_from_state_dict is not nn.Module._load_from_state_dict or module._load_state_dict_pre_hooks
    )
    takes_extra_state = local_key == EXTRA_STATE and cls.set_extra_state is not nn.Module.set_extra_state
    return ModuleValue(module, local_key, None) if has_own_loader or takes_extra_state else None


def has_buffer(place: ModuleValue) -> bool:
    return place.module._buffers.get(place.local_key) is not None


def _has_custom_state(module_class: type) -> bool:
    """False of a class that leaves all of its state dict to torch."""
    cls = unsharded_class(module_class)
    methods = ("state_dict", "get_extra_state", "_save_to_state_dict")
    return any(getattr(cls, method) is not getattr(nn.Module, method) for method in methods)


def _custom_state(module: nn.Module) -> dict[str, Any]:
    """A module's part of the state dict. It runs the user's code."""
    cls: Any = unsharded_class(type(module))
    state: dict[str, Any] = {}
    if cls.state_dict is not nn.Module.state_dict or module._state_dict_hooks:
        would_gather = any(isinstance(inner, wrapper_class()) for inner in module.modules())
        if not would_gather:
            takes_keep_vars = _takes_keyword(module.state_dict, "keep_vars")
            return module.state_dict(keep_vars=True) if takes_keep_vars else module.state_dict()
    has_extra_state = cls.get_extra_state is not nn.Module.get_extra_state
    if has_extra_state or cls._save_to_state_dict is not nn.Module._save_to_state_dict:
        module._save_to_state_dict(state, "", True)
    if _is_4bit(module) and module.quant_state is not None:  # FSDP replaces the weight, which then has none
        scales = module.quant_state.as_dict(packed=True)  # type: ignore[union-attr,operator]
        state = {f"weight.{key}": value for key, value in scales.items()} | state
    return state


def _takes_keyword(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(one.name == name or one.kind is one.VAR_KEYWORD for one in parameters)


def _without_wrappers(prefix: str, local_key: str, modules: Mapping[str, nn.Module]) -> str:
    *path, last = local_key.split(".")
    for segment in path:
        if segment not in WRAPPER_SEGMENTS or prefix + segment in modules:
            prefix += f"{segment}."
    return prefix + last


def _is_4bit(module: nn.Module) -> bool:
    return isinstance(module, imported_class("bitsandbytes.nn.modules", "Linear4bit"))


def has_packed_weight(module: nn.Module) -> bool:
    """Whether it is one of torch's quantized layers, whose weight is no parameter."""
    return hasattr(module, "_packed_params")


def resizes_buffers(module: nn.Module) -> bool:
    """Whether the module is known to give its buffers their shapes only when it sees data."""
    observer = imported_class("torch.ao.quantization.observer", "ObserverBase")
    fake_quantizer = imported_class("torch.ao.quantization.fake_quantize", "FakeQuantizeBase")
    return isinstance(module, observer | fake_quantizer)


def restore_values(module: Any, given: Sequence[tuple[ModuleValue, Any]], device: torch.device | None) -> None:
    """Put each value into its place in the module. A buffer that is not set goes to `device`."""
    current, saved = {}, {}
    for place, value in given:
        if not place.is_buffer:
            current[place.local_key], saved[place.local_key] = place.value, value
        elif place.value is not None:
            setattr(module, place.local_key, value.to(place.value.device, place.value.dtype))
        else:
            setattr(module, place.local_key, None if value is None else value.to(device))
    if saved:
        _load_state(module, current, saved)


def _load_state(module: Any, current: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Both mappings are by local key."""
    if _is_4bit(module) and any(".quant_state." in key for key in saved):
        _restore_4bit(module, saved)
        return
    # Many modules show a tensor of theirs and never read it back, so write through it as well.
    for key, tensor in _same_shaped_tensors(current, saved):
        tensor.copy_(saved[key])
    if isinstance(module, imported_class("bitsandbytes.nn.modules", "Linear8bitLt")):
        return  # that was all that it needs, and its own loader fails once it has run
    # Its own tensors go along because a module's loader may look for them.
    own = {key: tensor for key, tensor in (module._parameters | module._buffers).items() if tensor is not None}
    errors: list[str] = []
    module._load_from_state_dict(own | dict(saved), "", {}, True, [], [], errors)
    if errors:
        raise RuntimeError("; ".join(errors))


def _same_shaped_tensors(current: Mapping[str, Any], saved: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in saved.items():
        tensor = current.get(key)
        are_tensors = isinstance(tensor, torch.Tensor) and isinstance(value, torch.Tensor)
        if key != EXTRA_STATE and are_tensors and tensor.shape == value.shape:  # type: ignore[union-attr]
            yield key, tensor  # type: ignore[misc]


@reads("bitsandbytes")
def _restore_4bit(layer: Any, saved: Mapping[str, Any]) -> None:
    """bitsandbytes writes the scales into the state dict, and leaves it to the caller to read them."""
    quant_state_class = imported_class("bitsandbytes.functional", "QuantState")
    fields = {key.removeprefix("weight."): value for key, value in saved.items()}
    layer.quant_state = quant_state_class.from_dict(fields, device=layer.weight.device)
    if hasattr(layer.weight, "quant_state"):
        layer.weight.quant_state = layer.quant_state
        layer.weight.blocksize = layer.quant_state.blocksize
