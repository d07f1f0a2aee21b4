"""Ranks that rightly differ: DeepSpeed's experts and pipeline stages."""

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.support.deepspeed_splits import PipelineJob


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = MoE(models.WIDTH, models.Mlp(), num_experts=2, ep_size=2, use_rts=False, min_capacity=1)
        self.head = nn.Linear(models.WIDTH, 1)

    def forward(self, x):
        return self.head(self.moe(x)[0]).square().mean()


def experts(stage):
    deepspeed.init_distributed("gloo")
    torch.manual_seed(dist.get_rank())
    model = Mixture()
    faster = dg.where("*experts*").scale(lr=2)
    plan = dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), faster, lr=1e-2, weight_decay=0.1)
    dg.verify(plan, model, values=False)
    client = models.adamw(plan.groups(model))
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=client, config=jobs.zero_config(stage))
    for _ in range(2):
        engine.backward(engine(torch.randn(4, 3, models.WIDTH)))
        engine.step()
    assert dg.verify(plan, engine, optimizer).findings == ()
    expert = next(param for name, param in model.named_parameters() if "experts" in name)
    value = expert.detach().clone()
    if dist.get_rank() == 3:
        expert.data[0, 0] += 1
    groups = [(g["name"], g["lr"], g["weight_decay"]) for g in client.param_groups if g.get("moe")]
    return groups, value, dg.verify(plan, engine, raise_on_error=False)


@pytest.mark.parametrize("stage", [0, 2])
def test_experts_get_their_groups_and_are_compared_only_with_their_replicas(stage):
    groups, values, reports = zip(*ranks.run(4, experts, stage), strict=True)
    assert ranks.same(groups) == [("ep_size_2", 0.02, 0.1), ("ep_size_2", 0.02, 0.0)]
    assert not torch.equal(values[0], values[1])
    assert torch.equal(values[0], values[2])
    found = {finding.code: finding for finding in ranks.same(reports).findings}
    assert found["replicas-differ"].ranks == (3,)


def pipeline(fault):
    deepspeed.init_distributed("gloo")
    sizes = (models.VOCABULARY, models.WIDTH)
    layers = [
        TiedLayerSpec("embed", nn.Embedding, *sizes),
        *(LayerSpec(models.Block) for _ in range(3)),
        TiedLayerSpec("embed", nn.Embedding, *sizes, forward_fn=lambda module, x: x @ module.weight.T),
    ]
    model = PipelineModule(layers, num_stages=2, partition_method="uniform", loss_fn=lambda y, _: y.square().mean())
    factor = 0.1 if fault == "options" and model.stage_id else 0.5
    plan = dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), dg.where(role="embedding").scale(lr=factor), lr=1e-2)
    assert dg.verify(plan).ok
    config = jobs.zero_config(1 if fault is None else 0)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=models.adamw(plan.groups(model)), config=config)
    if fault is None:
        engine.train_batch(iter([(models.batch(0), models.batch(0))]))
    if fault == "values" and model.stage_id:
        model.tied_modules["embed"].weight.data[0, 0] += 1
    norm = dg.group_stats(plan, engine)["weight_norm/lr_x0.5"] / float(model.tied_modules["embed"].weight.norm())
    return plan.catalog.fingerprint(), dg.verify(plan, engine, optimizer, raise_on_error=False), norm


@pytest.mark.parametrize("fault", [None, "values", "options"])
def test_pipeline_stages_differ_but_their_tied_layers_may_not(fault):
    fingerprints, reports, norms = zip(*ranks.run(4, pipeline, fault), strict=True)
    assert len(set(fingerprints)) == 2
    found = [(finding.code, finding.names, finding.ranks) for finding in ranks.same(reports).findings]
    assert found == ([(f"shared-{fault}-differ", ("tied_modules.embed.weight",), (2, 3))] if fault else [])
    assert norms[0] == pytest.approx(1)


def stages_with_unequal_groups():
    """The last of four stages holds only the embedding, and so has no group without decay."""
    for job in (PipelineJob(4, 1), PipelineJob(4, 0, fp16={"enabled": True, "loss_scale": 1})):
        (finding,) = dg.verify(job.plan, job.model, job.optimizer, raise_on_error=False).findings
        assert (finding.code, finding.ranks) == ("stages-differ-groups", (3,))
    for job in (PipelineJob(4, 0), PipelineJob(4, 1, bf16=True, data_types={"grad_accum_dtype": "fp32"})):
        assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
        job.train([0])


def test_stages_must_have_as_many_groups_only_where_deepspeed_would_hang():
    ranks.run(4, stages_with_unequal_groups)
