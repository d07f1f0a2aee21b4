"""The checks, a family to a file. Findings are reported in this order."""

from typing import Any

from distgroups.verification.check import Check
from distgroups.verification.checks import (
    agreement,
    clipping,
    data,
    decay,
    finite,
    gradient_flow,
    gradients,
    initialization,
    interleaving,
    masters,
    members,
    memory,
    muon,
    options,
    rates,
    replicas,
    resuming,
    same_gradients,
    shared,
    state,
    structure,
    suitability,
    updates,
)

CHECKS: tuple[Check[Any], ...] = (
    *agreement.CHECKS,
    *structure.CHECKS,
    *interleaving.CHECKS,
    *memory.CHECKS,
    *replicas.CHECKS,
    *initialization.CHECKS,
    *finite.CHECKS,
    *masters.CHECKS,
    *members.CHECKS,
    *gradients.CHECKS,
    *state.CHECKS,
    *options.CHECKS,
    *rates.CHECKS,
    *suitability.CHECKS,
    *muon.CHECKS,
    *shared.CHECKS,
    # Only a watched job has what these need.
    *same_gradients.CHECKS,
    *gradient_flow.CHECKS,
    *clipping.CHECKS,
    *updates.CHECKS,
    *decay.CHECKS,
    *data.CHECKS,
    *resuming.CHECKS,
)
