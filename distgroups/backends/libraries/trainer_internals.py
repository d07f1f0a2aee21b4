"""The steps of transformers' Trainer that save and resume. It has no public hook for any of them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from distgroups.backends.upstream import imported_class, reads
from distgroups.base.patches import Patches

Original = Callable[..., Any]

_MODEL_STEPS = ("save_model", "_save")
_SAVE_OPTIMIZER = "_save_optimizer_and_scheduler"
_LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"


class Resumer(Protocol):
    """Each method stands in for one step of resuming, which it gets as `original`."""

    def load_weights(self, original: Original, folder: str, *args: Any, **kwargs: Any) -> None: ...

    def load_engine(self, original: Original, engine: Any, folder: str, *args: Any, **kwargs: Any) -> None: ...

    def load_optimizer(self, original: Original, folder: str | None) -> None: ...

    def load_best(self, original: Original) -> None: ...


@reads("transformers")
def take_over_resuming(patches: Patches, trainer: Any, resumer: Resumer) -> None:
    patches.wrap(trainer, "_load_from_checkpoint", resumer.load_weights)
    if _overrides(trainer, (_LOAD_OPTIMIZER,)):
        patches.wrap(trainer, _LOAD_OPTIMIZER, functools.partial(_load_beneath_subclass, resumer))
    else:
        patches.wrap(trainer, _LOAD_OPTIMIZER, resumer.load_optimizer)
    patches.wrap(trainer, "_load_best_model", resumer.load_best)
    if trainer.is_deepspeed_enabled:
        patches.wrap(trainer, "train", functools.partial(_train_with_engine_loader, resumer))


def _load_beneath_subclass(resumer: Resumer, original: Original, folder: str | None) -> None:
    """The subclass's step runs, to load what it adds. The resumer takes the place of Trainer's, which that calls."""
    has_loaded = False

    def load(stock_step: Original, trainer: Any, folder: str | None) -> None:
        nonlocal has_loaded
        has_loaded = True
        resumer.load_optimizer(functools.partial(stock_step, trainer), folder)

    with Patches() as patches:
        patches.wrap(imported_class("transformers.trainer", "Trainer"), _LOAD_OPTIMIZER, load)
        original(folder)
    if not has_loaded:
        resumer.load_optimizer(lambda folder: None, folder)


@reads("transformers")
def _train_with_engine_loader(resumer: Resumer, original: Original, *args: Any, **kwargs: Any) -> Any:
    """DeepSpeed's step is a function that all Trainers share, so it is replaced only while this one trains."""
    with Patches() as patches:
        patches.wrap(importlib.import_module("transformers.trainer"), "deepspeed_load_checkpoint", resumer.load_engine)
        return original(*args, **kwargs)


@reads("transformers")
def take_over_saving(patches: Patches, trainer: Any, save: Callable[[str], bool]) -> None:
    """`save(folder)` writes the model, the optimizer and the scheduler. If it returns False, Trainer does."""
    patches.wrap(trainer, "_save_checkpoint", functools.partial(_save_checkpoint, trainer, save))


@reads("transformers")
def before_saving_optimizer(patches: Patches, trainer: Any, callback: Callable[[], None]) -> None:
    """Call back on every rank, whenever Trainer is about to write the optimizer in its own format."""

    def call_back_then_save(original: Original, *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    patches.wrap(trainer, _SAVE_OPTIMIZER, call_back_then_save)


def _save_checkpoint(trainer: Any, save: Callable[[str], bool], original: Original, *args: Any, **kwargs: Any) -> Any:
    with Patches() as patches, Patches() as until_called:

        def save_model(save_as_trainer: Original, folder: str, **options: Any) -> None:
            until_called.undo()  # so `save` may call save_model itself
            if save(folder):
                patches.set_attribute(trainer, _SAVE_OPTIMIZER, lambda folder: None)
            else:
                save_as_trainer(folder, **options)

        until_called.wrap(trainer, "save_model", save_model)
        return original(*args, **kwargs)


@reads("transformers")
def take_over_checkpoints(patches: Patches, trainer: Any, save: Original, load_random_state: Original) -> None:
    """Each stands in for that whole step, which it gets as `original`."""
    patches.wrap(trainer, "_save_checkpoint", save)
    patches.wrap(trainer, "_load_rng_state", load_random_state)


@contextlib.contextmanager
def saving_only_progress(trainer: Any, output_dir: str) -> Iterator[None]:
    """In this block a checkpoint is written below `output_dir`, and holds only Trainer's and its callbacks' state."""
    with Patches() as patches:
        patches.set_attribute(trainer, "_get_output_dir", lambda trial: output_dir)
        patches.set_attribute(trainer, "save_model", lambda folder, **options: os.makedirs(folder, exist_ok=True))
        for step in (_SAVE_OPTIMIZER, "_save_scaler", "_save_rng_state"):
            patches.set_attribute(trainer, step, lambda folder: None)
        yield


def demands_only_model(trainer: Any) -> bool:
    """Trainer cannot resume a model that `from_pretrained` has sharded, and saves one only with `save_only_model`."""
    return getattr(trainer, "is_distributed_loading_by_transformers", False)


def saves_model_its_own_way(trainer: Any) -> bool:
    return _overrides(trainer, _MODEL_STEPS)


@reads("transformers")
def resume_with_given_batch_size(patches: Patches, trainer: Any) -> None:
    """transformers 4 takes the saved size for each rank, so the global batch would change with the rank count."""

    def train(original: Original, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("resume_from_checkpoint") and "batch_size" in kwargs:
            kwargs["batch_size"] = trainer.args.train_batch_size
        return original(*args, **kwargs)

    if not trainer.args.auto_find_batch_size:
        patches.wrap(trainer, "_inner_training_loop", train)


def saves_optimizer_its_own_way(trainer: Any) -> bool:
    return _overrides(trainer, (_SAVE_OPTIMIZER,))


def chooses_what_to_decay(trainer: Any) -> bool:
    return _overrides(trainer, ("get_decay_parameter_names",))


@reads("transformers")
def take_over_logged_rate(patches: Patches, trainer: Any, logged_rate: Original) -> None:
    patches.wrap(trainer, "_get_learning_rate", logged_rate)


@reads("transformers")
def _overrides(trainer: Any, steps: tuple[str, ...]) -> bool:
    stock = imported_class("transformers.trainer", "Trainer")
    return any(getattr(type(trainer), step) is not getattr(stock, step) for step in steps)


def save_model_for_checkpoint(trainer: Any, folder: str) -> None:
    trainer.save_model(folder, _internal_call=True)


@reads("transformers")
def save_without_weights(trainer: Any, folder: str) -> None:
    """The tokenizer, the arguments, the config and any custom code. There may be an empty weights file too."""
    trainer._save(folder, state_dict={})
