"""Make `trainer.save_model()` write the model where Trainer writes nothing: under FSDP, and for an adapter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from distgroups.backends import LiveModel
from distgroups.backends.libraries import peft_internals
from distgroups.backends.models.module_state import module_values
from distgroups.base.patches import Patches
from distgroups.catalog import Catalog, Entry
from distgroups.checkpoint import gather


def save_whole_model(patches: Patches, trainer: Any) -> None:
    """Trainer's own checkpoints stay sharded."""
    from torch.distributed.fsdp import StateDictType

    accelerator = trainer.accelerator

    def save_model(original: Callable[..., Any], output_dir: str | None = None, _internal_call: bool = False) -> Any:
        plugin = accelerator.state.fsdp_plugin
        is_checkpoint = _internal_call and output_dir is not None
        if is_checkpoint or plugin.state_dict_type == StateDictType.FULL_STATE_DICT:
            return original(output_dir, _internal_call)
        with Patches() as meanwhile:
            meanwhile.set_attribute(plugin, "state_dict_type", StateDictType.FULL_STATE_DICT)
            return original(output_dir, _internal_call)

    patches.wrap(trainer, "save_model", save_model)
    if not accelerator.is_fsdp2 and accelerator.device.type == "cpu":
        patches.wrap(accelerator, "get_state_dict", _gather_state_dict)


def save_adapter(patches: Patches, trainer: Any) -> None:
    """Under ZeRO-3, transformers 4 writes an empty one, unless the config has DeepSpeed gather the whole model."""

    def get_state_dict(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        try:
            return original(model, *args, **kwargs)
        except ValueError:
            buffers = {name: ref.tensor for name, ref in LiveModel(model).buffers.items() if ref.persistent}
            return _gathered(model, lambda entry: entry.trainable) | buffers

    if peft_internals.is_peft_model(LiveModel(trainer.model)):
        patches.wrap(trainer.accelerator, "get_state_dict", get_state_dict)


def _gather_state_dict(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """accelerate has FSDP1 move the gathered weights to the CPU, which crashes the process if they are there."""
    others = {key: one.value for key, one in module_values(LiveModel(model)).items()}
    tensors = _gathered(model, select=None)
    return tensors | others if tensors else {}


def _gathered(model: Any, select: Callable[[Entry], bool] | None) -> dict[str, Any]:
    """Under each of their names, on the first rank."""
    catalog = Catalog.of(model)  # it may be another than the one that is trained
    aliases = {entry.name: entry.aliases for entry in catalog} | {one.name: one.aliases for one in catalog.buffers}
    tensors = dict(gather(catalog, model, select=select, to=0))
    return {alias: tensor for name, tensor in tensors.items() for alias in aliases.get(name, [name])}
