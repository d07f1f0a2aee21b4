"""Small runs for the tests of `Checkpoints`."""

import contextlib
import warnings

import torch

import distgroups as dg
from tests.support import models


class Holder:
    """The least that `state=` takes."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Marked:
    """A run in which every weight, every moment and an object hold the step, so that a mixture would show."""

    def __init__(self, root, model=None, **options):
        self.model = models.tiny() if model is None else model
        self.plan = dg.Plan(dg.Catalog.of(self.model), lr=0.0)
        self.optimizer = torch.optim.AdamW(self.plan.groups(self.model))
        self.holder = Holder()
        self.run = dg.Checkpoints(root, self.plan, self.model, self.optimizer, state={"mark": self.holder}, **options)

    def tensors(self):
        moments = [state[name] for state in self.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq", "step")]
        return [getattr(one, "_local_tensor", one).data for one in [*self.model.parameters(), *moments]]

    def mark(self, step):
        if not self.optimizer.state:
            for param in self.model.parameters():
                param.grad = torch.zeros_like(param)
            self.optimizer.step()
        for tensor in self.tensors():
            tensor.fill_(step)
        self.holder.value = torch.tensor(step)

    def save(self, *steps):
        for step in steps:
            self.mark(step)
            self.run.save(step)
        self.run.wait()
        return self

    def resume(self, *args):
        step = self.run.resume(*args)
        if step:
            assert self.optimizer.state
            assert self.holder.value == step
            assert all((tensor == step).all() for tensor in self.tensors())
        return step


@contextlib.contextmanager
def our_warnings():
    """A list that has their texts once the block has ended."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(warning.message) for warning in caught if warning.category is dg.DistgroupsWarning]
