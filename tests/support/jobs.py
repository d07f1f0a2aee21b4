"""Wrap a model with a real backend, step it, and read it back, all by that backend's own interface."""

import contextlib
import re

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support import models
from tests.support.backends import WORLDS


def blocks_of(model):
    return [module for module in model.modules() if type(module).__name__.endswith(("Block", "DecoderLayer"))]


def zero_config(stage, bf16=False, accumulation=1, **zero):
    sizes = {"reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 15, "stage3_prefetch_bucket_size": 500}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, **sizes, **zero},
    }


def fsdp1(model, strategy="FULL_SHARD", **kwargs):
    if "HYBRID" in strategy:
        kwargs["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    kwargs.setdefault("auto_wrap_policy", ModuleWrapPolicy({type(block) for block in blocks_of(model)}))
    kwargs.setdefault("use_orig_params", True)
    return FSDP(model, sharding_strategy=ShardingStrategy[strategy], device_id=torch.device("cpu"), **kwargs)


def fsdp2(model, mesh=None):
    for module in [*blocks_of(model), model]:
        fully_shard(module, mesh=mesh or init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def under_zero_init(make, config):
    values = make().state_dict()
    deepspeed.init_distributed("gloo")
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = make()
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(values)
    return model


class Job:
    """`backend` is a key of WORLDS. `groups(plan, model)` is called when the backend needs its optimizer."""

    def __init__(
        self,
        backend,
        make=models.tiny,
        plan=models.plan_of,
        groups=None,
        optimizer=models.adamw,
        bf16=False,
        accumulation=1,
        scheduled=False,
        compiled=False,
        config=None,
    ):
        assert backend in WORLDS
        self.backend, self.accumulation, self.steps = backend, accumulation, 0
        self.share = (dist.get_rank(), dist.get_world_size())
        self.is_zero = backend.startswith("zero")
        if self.is_zero:
            config = config or self._zero_config(bf16)
        self.module = model = under_zero_init(make, config) if backend == "zero_init" else make()
        self.plan = plan(model)
        self.catalog = self.plan.catalog
        groups = groups or (lambda plan, model: plan.groups(model))
        if compiled:
            if self.is_zero:  # ZeRO-3's hooks cannot be put on a compiled wrapper
                model.blocks[0].mlp.compile(backend="eager")
            else:
                model.blocks[0].mlp = torch.compile(model.blocks[0].mlp, backend="eager")
            model.blocks[1] = checkpoint_wrapper(model.blocks[1])
        if self.is_zero:
            self.client = optimizer(groups(self.plan, model))
            self.model, self.optimizer, *_ = deepspeed.initialize(model=model, optimizer=self.client, config=config)
        else:
            self.model = self._wrap(model.bfloat16() if bf16 else model)
            self.model = torch.compile(self.model, backend="eager") if compiled and backend == "ddp" else self.model
        self._assert_engaged()
        if not self.is_zero:
            self.optimizer = self.client = optimizer(groups(self.plan, self.model))
        self.scheduler = models.schedule(self.client) if scheduled else None

    def _zero_config(self, bf16):
        stage = 3 if self.backend == "zero_init" else int(self.backend[4])
        extras = {"offload": {"offload_optimizer": {"device": "cpu"}}, "robin": {"round_robin_gradients": True}}
        config = zero_config(stage, bf16, self.accumulation, **extras.get(self.backend[6:], {}))
        if self.backend == "zero3_subgroups":
            config["zero_optimization"]["sub_group_size"] = 50
        if self.backend == "zero1_fp32_grads":
            config["data_types"] = {"grad_accum_dtype": "fp32"}
        return config

    def _wrap(self, model):
        if self.backend == "ddp":
            return DistributedDataParallel(model)
        if self.backend.startswith("fsdp1"):
            return fsdp1(model, self.backend[6:] or "FULL_SHARD")
        if self.backend in ("fsdp2", "hsdp"):
            names = ("replicate", "shard")
            return fsdp2(
                model, init_device_mesh("cpu", (2, 2), mesh_dim_names=names) if self.backend == "hsdp" else None
            )
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        self.share = (mesh["dp"].get_local_rank(), mesh["dp"].size())
        for block in blocks_of(model):
            parallelize_module(block.mlp, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return fsdp2(model, mesh["dp"]) if self.backend == "fsdp2_tp" else model

    def _assert_engaged(self):
        """By the backend's own attributes, so that a silent fallback cannot pass."""
        params, whole = list(self.module.parameters()), sum(entry.numel for entry in self.catalog)
        if self.is_zero:
            assert self.model.dp_world_size == dist.get_world_size() > 1
            assert self.model.zero_optimization_stage() == (3 if self.backend == "zero_init" else int(self.backend[4]))
        if self.backend.startswith(("zero1", "zero2")):
            trained = sum(entry.numel for entry in self.catalog if entry.trainable)
            assert sum(p.numel() for group in self.client.param_groups for p in group["params"]) < trained
        elif self.backend not in ("ddp", "fsdp1_NO_SHARD", "zero0"):
            held = (p.to_local() if isinstance(p, DTensor) else getattr(p, "ds_tensor", p) for p in params)
            assert sum(tensor.numel() for tensor in held) < whole

    def backward(self, micro=0):
        rank, ranks = self.share
        loss = self.model(models.batch(self.steps).chunk(ranks)[rank].chunk(self.accumulation)[micro])
        if self.is_zero:
            self.model.backward(loss)
        else:
            (loss / self.accumulation).backward()

    def train(self, steps):
        for _ in range(steps):
            for micro in range(self.accumulation):
                self.backward(micro)
                if self.is_zero:
                    self.model.step()
            if not self.is_zero:
                self.optimizer.step()
                self.optimizer.zero_grad()
            if self.scheduler:
                self.scheduler.step()
            self.steps += 1
        return self

    def weights(self):
        return whole_weights(self.model)


def gathered(param):
    if len(param.placements) < 2 or not hasattr(param.placements[0], "split_factor"):
        return param.full_tensor()
    # torch 2.9's full_tensor() scrambles uneven rows that TP and then FSDP2 have split.
    dist.all_gather_object(shards := [None] * dist.get_world_size(), param.to_local().detach())
    return torch.cat([shards[rank] for rank in param.device_mesh.mesh.T.flatten().tolist()])


def whole_weights(model):
    inner = getattr(model, "module", model)
    for module in inner.modules():
        getattr(module, "reshard", lambda: None)()
    with contextlib.ExitStack() as stack:
        if isinstance(model, FSDP):
            stack.enter_context(FSDP.summon_full_params(model, writeback=False))
        elif hasattr(next(inner.parameters()), "ds_id"):
            stack.enter_context(deepspeed.zero.GatheredParameters(list(inner.parameters())))
        params = dict(inner.named_parameters())
        if isinstance(model, FSDP) and model._handle:  # NO_SHARD takes a frozen root's parameters off their modules
            params.update(zip(model._flat_param._fqns, model._flat_param._params, strict=True))
        return {
            re.sub(r"^(_orig_mod\.)?module\.|_orig_mod\.|_\w+_wrapped_module\.", "", name): (
                gathered(param) if isinstance(param, DTensor) else param
            )
            .detach()
            .clone()
            for name, param in params.items()
        }
