"""What Lightning gives no public way to ask."""

from __future__ import annotations

from typing import Any

from distgroups.backends.upstream import reads


def remaining_loss_scale(trainer: Any, optimizer: Any) -> float:
    """The factor that is still in the gradients when Lightning calls `on_before_optimizer_step`.

    Lightning has unscaled them by then, except for a fused optimizer, which does so inside its step.
    """
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
        return scaler.get_scale()
    return 1.0


@reads("lightning")
def logged_step(trainer: Any) -> int:
    """The step under which Lightning logs this batch. Unlike `global_step`, it counts batches, and from 0."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def split_progress(trainer: Any) -> tuple[dict[str, Any], list[Any]]:
    """The counters of the fit loop, which are JSON, and the states of this rank's loaders, which it keeps with them."""
    progress = trainer.fit_loop.state_dict()
    return progress, progress["state_dict"].pop("combined_loader", [])


def restore_progress(trainer: Any, progress: dict[str, Any], loader_states: list[Any]) -> None:
    own = progress["state_dict"] | {"combined_loader": loader_states}
    trainer.fit_loop.load_state_dict(progress | {"state_dict": own})


def has_ended_epoch(progress: dict[str, Any]) -> bool:
    return progress["epoch_loop.batch_progress"]["is_last_batch"]


@reads("lightning")
def start_epoch_as_usual(trainer: Any) -> None:
    """After a resume Lightning does not restart its loaders. If they had ended, it would count an empty epoch."""
    trainer.fit_loop.epoch_loop.restarting = False
    trainer.fit_loop.on_iteration_done()
