"""Small jobs that step in each of the ways that the hooks must tell apart. Each fetches from a loader, and clips."""

import functools

import torch
from torch import nn

import distgroups as dg


class Layers(nn.ModuleList):
    def forward(self, batch):
        return torch.stack([layer(batch) for layer in self]).square().mean()


class SmallJob:
    def __init__(self, tensors):
        self.model = Layers(nn.Linear(4, 4) for _ in range(tensors // 2))
        self.optimizer = self.make_optimizer()
        self._batches = iter(torch.utils.data.DataLoader(torch.randn(10_000, 4), batch_size=4))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-5)

    def step(self, factor=1.0):
        self.train_on(factor * self.model(next(self._batches)))

    def train_on(self, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


class WithTensorRate(SmallJob):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=torch.tensor(1e-5))


class WithWholeTensors(SmallJob):
    def make_optimizer(self):
        plan = dg.Plan(dg.Catalog.of(self.model), lr=1e-5)
        return dg.WholeTensorOptimizer(plan, self.model, Normalized)


class Normalized(torch.optim.Optimizer):
    """It needs whole tensors."""

    def __init__(self, params, lr=1e-5):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for param_group in self.param_groups:
            for param in param_group["params"]:
                param -= param_group["lr"] * param.grad / param.grad.norm()


class Scaled(SmallJob):
    @functools.cached_property
    def scaler(self):
        return torch.amp.GradScaler("cpu", init_scale=256.0)

    def train_on(self, loss):
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


class ScaledAndFused(Scaled):
    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)


class OnDeepSpeed(SmallJob):
    """It needs a process group."""

    def __init__(self, tensors, stage=2):
        import deepspeed

        from tests.support.jobs import zero_config

        super().__init__(tensors)
        config = zero_config(stage) | {"gradient_clipping": 1.0}
        self.model, *_ = deepspeed.initialize(model=self.model, optimizer=self.optimizer, config=config)

    def train_on(self, loss):
        self.model.backward(loss)
        self.model.step()


KINDS = {
    "plain": SmallJob,
    "a rate that is a tensor": WithTensorRate,
    "GradScaler": Scaled,
    "GradScaler, fused": ScaledAndFused,
    "WholeTensorOptimizer": WithWholeTensors,
    "ZeRO-2": OnDeepSpeed,
    "ZeRO-3": functools.partial(OnDeepSpeed, stage=3),
}
