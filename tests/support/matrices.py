"""Optimizers that need whole tensors, plans for them, and what one process makes of those."""

import functools

import pytorch_optimizer
import torch

import distgroups as dg
from tests.support import models


class Whitening(torch.optim.Optimizer):
    """A Shampoo that neither rounds nor magnifies noise. Each update depends on the whole weight and gradient.

    As others' optimizers do, it counts steps in its groups and keeps a list of matrices.
    """

    def __init__(self, params, lr=1e-2, weight_decay=0.0, damping=1e-3):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "damping": damping})
        assert all(param.ndim == 2 for group in self.param_groups for param in group["params"])

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in (param for param in group["params"] if param.grad is not None):
                assert type(param.grad) is torch.Tensor
                assert param.grad.shape == param.shape
                state = self.state[param]
                if not state:
                    state["momentum"] = torch.zeros_like(param)
                    state["sides"] = [group["damping"] * torch.eye(size, dtype=param.dtype) for size in param.shape]
                state["momentum"].lerp_(param.grad, 0.5)
                left, right = state["sides"]
                left += param.grad @ param.grad.T
                right += param.grad.T @ param.grad
                update = torch.linalg.solve(left, state["momentum"]) @ right / right.norm()
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param -= group["lr"] * update * param.norm() / update.norm().clamp(min=1e-3) / group["step"]


SOAP = functools.partial(pytorch_optimizer.SOAP, precondition_frequency=2, eps=1e-3)
SHAMPOO = functools.partial(pytorch_optimizer.Shampoo, matrix_eps=1e-2, momentum=0.5)
MAKERS = {"muon": Whitening, "adamw": models.adamw}


def plan_of(model):
    return models.plan_of(model, dg.recipes.muon())


def whole(makers=MAKERS, **keywords):
    """The arguments that give a `Job` a `WholeTensorOptimizer`."""
    return {
        "plan": plan_of,
        "groups": lambda plan, model: dg.WholeTensorOptimizer(plan, model, makers, **keywords),
        "optimizer": lambda built: built,
    }


class ByHand:
    """The optimizers themselves, in one process, on groups that owe nothing to distgroups."""

    def __init__(self, model, makers=MAKERS, schedule=None):
        slow, undecayed, hidden = models.groups_by_hand(model)
        self.model = model
        self.optimizers = [makers["muon"]([hidden]), makers["adamw"]([slow, undecayed])]
        self.schedulers = [schedule(optimizer) for optimizer in self.optimizers] if schedule else []

    def train(self, steps, loss=lambda model, step: model(models.batch(step)), clip=None):
        for step in range(steps):
            loss(self.model, step).backward()
            if clip:
                assert torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip) > clip
            for stepped in self.optimizers + self.schedulers:
                stepped.step()
            self.model.zero_grad()
        return {name: param.detach() for name, param in self.model.named_parameters()}


def reference(makers=MAKERS, make=models.tiny, steps=5, scheduled=False):
    return ByHand(make(), makers, models.schedule if scheduled else None).train(steps)
