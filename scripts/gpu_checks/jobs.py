"""The tests' tiny model under a real wrapper, on a given device."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, OffloadPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from distgroups.backends.libraries.deepspeed_internals import run_on_cpu
from tests.support import models

FIRST_SCALE_POWER = 20  # the first steps overflow, and are skipped
# Adafactor needs whole matrices as Muon does. Muon rounds to bfloat16, differently on each device.
_MAKERS = {"muon": torch.optim.Adafactor, "adamw": models.adamw}


class Job:
    """With `by_hand` the groups owe nothing to distgroups."""

    def __init__(self, device, wrapper, optimizer="adamw", precision="fp32", offload=False, seed=0, by_hand=False):
        self.device = device
        self._is_zero = wrapper.startswith("zero")
        self._autocasts = precision == "fp16" and not self._is_zero
        self.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**FIRST_SCALE_POWER, enabled=self._autocasts)
        with torch.device("cpu"):  # the same values as the reference
            model = models.tiny(seed)
        self.plan = models.plan_of(model, dg.recipes.muon()) if optimizer == "whole" else models.plan_of(model)
        if not self._is_zero:
            model = _wrap(model, wrapper, device, offload)
        if optimizer == "whole":
            self.optimizer = dg.WholeTensorOptimizer(self.plan, model, _MAKERS)
        else:
            groups = models.groups_by_hand(model) if by_hand else self.plan.groups(model)
            self.optimizer = torch.optim.AdamW(groups, eps=1e-5, fused=True if optimizer == "fused" else None)
        if self._is_zero:
            model, self.optimizer = _start_engine(model, self.optimizer, int(wrapper[-1]), device, precision, offload)
        self.model = model

    def train(self, steps):
        for step in steps:
            with torch.device("cpu"):
                batch = models.batch(step).chunk(dist.get_world_size())[dist.get_rank()]
            with torch.autocast(self.device.type, torch.float16, enabled=self._autocasts):
                loss = self.model(batch.to(self.device))
            if self._is_zero:
                self.model.backward(loss)
                self.model.step()
            else:
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()

    def loss_scale(self):
        return self.optimizer.loss_scale if self._is_zero else self.scaler.get_scale()

    def checkpoints(self, root):
        state = {"scaler": self.scaler} if self._autocasts else None
        return dg.Checkpoints(root, self.plan, self.model, self.optimizer, state=state)


class WholeByHand:
    """What the optimizer "whole" comes to in one process."""

    def __init__(self, groups):
        *others, hidden = groups
        self._optimizers = [_MAKERS["muon"]([hidden]), _MAKERS["adamw"](others)]

    def step(self):
        for optimizer in self._optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self._optimizers:
            optimizer.zero_grad()


def _wrap(model, wrapper, device, offload):
    if wrapper == "ddp":
        return DistributedDataParallel(model.to(device))
    if wrapper == "fsdp1":
        options = {"auto_wrap_policy": ModuleWrapPolicy({models.Block}), "cpu_offload": CPUOffload(offload)}
        return FullyShardedDataParallel(model, device_id=device, use_orig_params=True, **options)
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)  # `init_device_mesh` would put NCCL beside gloo
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, offload_policy=policy)
    return model


def _start_engine(model, optimizer, stage, device, precision, offload):
    if device.type == "cpu":
        run_on_cpu()
    import deepspeed

    from tests.support.jobs import zero_config

    if device.type == "cpu":  # it asks for fp16 hardware, and torch computes fp16 on any CPU
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    config = zero_config(stage)
    config["fp16"] = {"enabled": precision == "fp16", "initial_scale_power": FIRST_SCALE_POWER, "hysteresis": 1}
    if offload:
        for key in ["offload_optimizer", "offload_param"] if stage == 3 else ["offload_optimizer"]:
            config["zero_optimization"][key] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, optimizer
