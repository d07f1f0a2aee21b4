import copy
import io
import pickle

import pytest
import torch
from accelerate import init_empty_weights
from torch import nn
from torch.optim.optimizer import _foreach_supported_types

import distgroups as dg
from tests.support import models, ranks
from tests.support.backends import WORLDS
from tests.support.jobs import Job


def through_torch_save(param):
    torch.save(param, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("trip", [copy.deepcopy, lambda param: pickle.loads(pickle.dumps(param)), through_torch_save])
def test_tags_survive_repeated_copies(trip):
    param = dg.Parameter(torch.arange(3.0), requires_grad=False, mup_type="norm", sizes=[1, 2])
    copied = trip(trip(trip(param)))
    assert isinstance(copied, nn.Parameter)
    assert copied.data_ptr() != param.data_ptr()
    assert (copied.tags, copied.tolist(), copied.requires_grad) == (param.tags, [0, 1, 2], False)


def tagged():
    model = models.tiny()
    model.embed.weight = model.head.weight = dg.Parameter(model.embed.weight, slow=True)
    model.blocks[0].mlp.up.weight = dg.Parameter(model.blocks[0].mlp.up.weight, other=1)
    return model


def by_tag(model):
    slow = dg.where(tag="slow").scale(lr=0.5)
    return dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), slow, lr=1e-2, weight_decay=0.1)


def train(backend):
    return Job(backend, make=tagged, plan=by_tag, compiled=backend == "ddp").train(5).weights()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "fsdp2_tp", "zero0", "zero2", "zero3"])
def test_tagged_parameters_train_under_every_backend(backend):
    assert models.distance(ranks.run(WORLDS[backend], train, backend)[0], models.reference()) < 5e-6


def test_tags_outlive_to_empty_in_the_catalog_and_a_deepcopy_keeps_ties():
    model = copy.deepcopy(tagged())
    plan = by_tag(model)
    dg.retie(plan.catalog, model.to("meta").to_empty(device="cpu"), keep="first")
    assert plan.groups(model)[0]["param_names"] == ["embed.weight"]
    assert plan.catalog["head.weight"].tags == {"slow": True}


def test_it_works_with_accelerates_empty_weights_and_keeps_torchs_fast_kernels():
    with init_empty_weights():
        module = nn.Module()
        module.weight = dg.Parameter(torch.ones(2), a=1)
    assert module.weight.is_meta
    assert module.weight.tags == {"a": 1}
    assert type(module.weight) in _foreach_supported_types
