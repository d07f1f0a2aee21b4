"""One `Layout` serves every collective call."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.support import jobs, models, ranks


def two_stages(sharded, folder):
    """Ranks 0 and 1 hold the embedding, and ranks 2 and 3 the head, whose weight is a copy of it."""
    stage, whole = dist.get_rank() // 2, models.tiny()
    mesh = jobs.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
    model = nn.ModuleDict({"head": whole.head} if stage else {"embed": whole.embed})
    plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
    if sharded:
        jobs.fully_shard(model["head" if stage else "embed"], mesh=mesh)
    everyone = dg.Layout(stage=stage, shared={"table": "head.weight" if stage else "embed.weight"})
    assert not dg.verify(plan, model, raise_on_error=False).ok
    assert dg.verify(plan, model, layout=everyone).findings == ()

    one_stage = dg.Layout(stage=stage, group=mesh.get_group())
    dg.save(plan, model, folder / str(stage), layout=one_stage)
    saved = dg.digest(plan, model, version=2, layout=one_stage)
    zeros = {entry.name: torch.zeros(entry.shape) for entry in plan.catalog}
    dg.update(plan, model, zeros, layout=one_stage)
    assert dg.group_stats(plan, model, layout=everyone) == {"weight_norm/default": 0}
    dg.load(plan, model, folder / str(stage), layout=one_stage)
    assert dg.digest(plan, model, version=2, layout=one_stage) == saved
    return dg.group_stats(plan, model, layout=everyone)


@pytest.mark.parametrize("sharded", [False, True])
def test_stages_are_verified_measured_with_their_tie_counted_once_and_saved_apart(sharded, tmp_path):
    whole = models.tiny().requires_grad_(False)
    norm = math.hypot(whole.embed.weight.double().norm(), whole.head.bias.double().norm())
    assert ranks.same(ranks.run(4, two_stages, sharded, tmp_path)) == {"weight_norm/default": pytest.approx(norm)}


def hand_placed():
    model, layout = nn.PReLU(), dg.Layout(local=dg.where())
    plan, mine = dg.Plan(dg.Catalog.of(model), lr=1), {"weight": torch.tensor([3.0 + dist.get_rank()])}
    with pytest.raises(dg.CheckpointError, match="Ranks read different values"):
        dg.update(plan, model, mine)
    dg.update(plan, model, mine, layout=layout)
    assert dg.verify(plan, model, layout=layout).findings == ()
    return dg.group_stats(plan, model, layout=layout)


def test_local_tensors_may_differ_and_all_count():
    assert ranks.same(ranks.run(2, hand_placed)) == {"weight_norm/default": 5}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda plan: dg.verify(plan, layout={"stage": 0}), "must be a distgroups.Layout"),
        (lambda plan: dg.Layout(local="*.experts.*"), "local is a selector"),
        (lambda plan: dg.Layout(shared=["lm_head.weight"]), "shared maps a label"),
        (lambda plan: dg.Layout(names=str.upper), "names maps a name"),
        (lambda plan: dg.Layout(local=dg.where(), part=(2, 2)), "0 <= index < count"),
        (lambda plan: dg.Layout(part=(0, 2)), "part needs local="),
    ],
)
def test_a_layout_that_cannot_be_meant_is_refused(call, said):
    with pytest.raises(dg.ConfigError, match=said):
        call(models.plan_of(models.tiny()))
