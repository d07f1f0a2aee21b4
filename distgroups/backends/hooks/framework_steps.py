"""How many steps the Trainer or Lightning run that this call is inside will take."""

from __future__ import annotations

from typing import NamedTuple

from distgroups.base import call_sites


class Steps(NamedTuple):
    taken: int
    planned: float


def steps_of_framework() -> Steps | None:
    """None outside such a run, and if its length is open."""
    for frame in call_sites.frames():
        module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
        if module == "transformers.trainer" and function == "_inner_training_loop":
            state = getattr(call_sites.variables_of(frame).get("self"), "state", None)
            return None if state is None else Steps(state.global_step, state.max_steps)
        if module.endswith(".trainer.trainer") and "lightning" in module and function == "_run_stage":
            trainer = call_sites.variables_of(frame)["self"]
            planned = 0 if trainer.train_dataloader is None else trainer.estimated_stepping_batches  # it would make one
            return Steps(trainer.global_step, planned) if planned > 0 else None
    return None
