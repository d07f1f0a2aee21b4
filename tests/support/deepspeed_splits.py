"""Jobs with DeepSpeed's own experts and pipeline stages, on four ranks."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.utils import groups
from torch import nn

import distgroups as dg
from tests.support import jobs, models

EXPERTS = 4


def adamw_by_plan(plan, model):
    return models.adamw(plan.groups(model))


class Mixture(nn.Module):
    """No token is dropped and the gate has no noise, so the split does not change what is computed."""

    def __init__(self, ep_size):
        super().__init__()
        self.moe = MoE(models.WIDTH, models.Mlp(), EXPERTS, ep_size, use_rts=False, min_capacity=12)
        self.head = nn.Linear(models.WIDTH, 1)

    def forward(self, x):
        return self.head(self.moe(x)[0]).float().square().mean()


class ExpertJob:
    def __init__(self, ep_size, stage, seed=0, bf16=False, optimizer=adamw_by_plan):
        deepspeed.init_distributed("gloo")
        groups.mpu = None  # a pipeline leaves its own
        torch.manual_seed(seed)
        self.module = Mixture(ep_size)
        self.first = dist.get_rank() % ep_size * (EXPERTS // ep_size)
        self.experts = self.module.moe.deepspeed_moe.experts.deepspeed_experts
        for index, expert in enumerate(self.experts):
            torch.manual_seed(100 * seed + self.first + index)
            expert.load_state_dict(models.Mlp().state_dict())
        self.plan = dg.Plan(dg.Catalog.of(self.module), dg.recipes.no_decay(), lr=1e-2, weight_decay=0.1)
        client = optimizer(self.plan, self.module)
        config = jobs.zero_config(stage, bf16)
        self.model, self.optimizer, *_ = deepspeed.initialize(model=self.module, optimizer=client, config=config)
        assert self.module.moe.deepspeed_moe.ep_group.size() == ep_size

    def train(self, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
            x = torch.randn(4, 3, models.WIDTH, generator=generator).to(self.module.head.weight.dtype)
            self.model.backward(self.model(x))
            self.model.step()
        return self

    def weights(self):
        """This rank's, with the experts under their numbers in the whole model."""
        found = {name: param for name, param in self.module.named_parameters() if "experts" not in name}
        for index, expert in enumerate(self.experts):
            found.update(expert.named_parameters(f"moe.deepspeed_moe.experts.deepspeed_experts.{self.first + index}"))
        return {name: param.detach().clone() for name, param in found.items()}


class PipelineJob:
    def __init__(self, stages, stage, seed=0, bf16=False, optimizer=adamw_by_plan, **settings):
        deepspeed.init_distributed("gloo")
        sizes = (models.VOCABULARY, models.WIDTH)
        layers = [
            TiedLayerSpec("embed", nn.Embedding, *sizes),
            *(LayerSpec(models.Block) for _ in range(3)),
            TiedLayerSpec("embed", nn.Embedding, *sizes, forward_fn=lambda module, x: x @ module.weight.T),
        ]
        self.module = PipelineModule(
            layers,
            num_stages=stages,
            partition_method="uniform",
            loss_fn=lambda y, _: y.float().square().mean(),
            seed_layers=True,
            seed_fn=torch.manual_seed,
            base_seed=100 * seed,
        )
        self.plan = dg.Plan(dg.Catalog.of(self.module), dg.recipes.no_decay(), lr=1e-2, weight_decay=0.1)
        client = optimizer(self.plan, self.module)
        config = jobs.zero_config(stage, bf16) | settings
        self.model, self.optimizer, *_ = deepspeed.initialize(model=self.module, optimizer=client, config=config)
        assert self.model.num_stages == stages
        assert len(self.plan.catalog) < 22

    def train(self, steps):
        for step in steps:
            tokens = models.batch(step).chunk(self.model.dp_world_size)[self.model.grid.get_data_parallel_id()]
            self.model.train_batch(iter([(tokens, tokens)]))
        return self

    def weights(self):
        return {name: param.detach().clone() for name, param in self.module.named_parameters()}


def of_all_ranks(weights):
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), weights)
    return {name: tensor for some in gathered for name, tensor in some.items()}
