"""`watch`'s sound scripts under `compare`. Each passes, or is told a reason that a bare run bears out."""

from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from distgroups.base.patches import Patches
from tests.comparing.harness import codes_of, compared
from tests.support import ranks
from tests.support.backends import WORLDS
from tests.watching.sound import CASES

STEPS = 2


class Step(NamedTuple):
    optimizer: int  # its id
    batches: list  # since the step before, each as a list
    is_of_parameters: bool


def _steps_of(script, backend):
    steps, batches, optimizers = [], [], []

    def iterate(original, loader):
        for batch in original(loader):
            batches.append(batch.tolist())
            yield batch

    def stepped(optimizer, *args):
        optimizers.append(optimizer)  # which keeps its id its own
        tensors = (tensor for param_group in optimizer.param_groups for tensor in param_group["params"])
        is_of_parameters = any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors)
        steps.append(Step(id(optimizer), batches.copy(), is_of_parameters))
        batches.clear()

    with Patches() as patches, register_optimizer_step_post_hook(stepped):
        patches.wrap(DataLoader, "__iter__", iterate)
        script(backend)
    return steps[:STEPS]


def world_of(backend):
    return WORLDS.get(backend, 3)


def bare_steps(script, backend):
    """By rank."""
    return ranks.run(world_of(backend), _steps_of, script, backend)


# By the words of each reason: whether it is true of the ranks' steps.
REASONS = {
    "do not come from a torch DataLoader": lambda by_rank: any(
        not any(step.batches for step in steps) for steps in by_rank
    ),
    "A new optimizer takes step 2": lambda by_rank: any(steps[0].optimizer != steps[1].optimizer for steps in by_rank),
    "may have dropped some on purpose": lambda by_rank: len(by_rank[0][1].batches) > len(by_rank[0][0].batches),
    "ranks take their own parts of one batch": lambda by_rank: by_rank[0][0].batches == by_rank[1][0].batches != [],
    "tensors are in no torch.nn.Module": lambda by_rank: not by_rank[0][0].is_of_parameters,
}


def outcome(script):
    """The words of its reason, or "passes". It fails on any finding, and on a reason that is not true."""
    backend = CASES[script][0]
    verdict = compared(script, backend, world=world_of(backend), steps=STEPS)
    if not verdict.report.findings:
        return "passes"
    assert codes_of(verdict) == ["not-compared"], str(verdict)
    words = next((words for words in REASONS if words in str(verdict)), None)
    assert words is not None, f"no check of this reason: {verdict}"
    assert REASONS[words](bare_steps(script, backend)), f"this reason is not true: {verdict}"
    return words
