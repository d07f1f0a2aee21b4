"""Which ranks go together, as each backend says, against what training does."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.nn.parallel import DistributedDataParallel

from distgroups.backends import LiveModel
from tests.support import jobs, models, ranks

LEFT_OUT = ("norm.weight", "norm.bias")


def is_kept_equal(spread):
    return spread.keeps_equal(spread.replicas or frozenset(range(dist.get_world_size())))


def ddp_ignoring(model):
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(LEFT_OUT))
    return DistributedDataParallel(model)


def fsdp2_ignoring(model):
    mesh = jobs.init_device_mesh("cpu", (2,))
    return jobs.fully_shard(model, mesh=mesh, ignored_params=set(model.norm.parameters()))


WRAPPERS = {
    "ddp": ddp_ignoring,
    "replicate": lambda model: replicate(model, ignored_modules=[model.norm]),
    "fsdp1": lambda model: jobs.fsdp1(model, "NO_SHARD", ignored_modules=[model.norm]),
    "fsdp2": fsdp2_ignoring,
}


def not_kept_equal(model):
    live = LiveModel(model)
    return {name for name, ref in live.parameters.items() if not is_kept_equal(live.spread(ref.tensor))}


def differing_whole_tensors(model):
    live = LiveModel(model)
    pieces = {name: live.piece(ref.tensor) for name, ref in live.parameters.items()}
    whole = {name: piece.data for name, piece in pieces.items() if piece.region.is_whole}
    both = [None, None]
    dist.all_gather_object(both, whole)
    return {name for name in both[0].keys() & both[1].keys() if not torch.equal(both[0][name], both[1][name])}


def claims_and_facts():
    found = {}
    for name, wrap in {**WRAPPERS, "none": lambda model: model}.items():
        model = wrap(models.tiny())
        before = not_kept_equal(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        model(models.batch(dist.get_rank())).backward()
        optimizer.step()
        found[name] = (before, not_kept_equal(model), differing_whole_tensors(model))
    return found


def test_what_no_wrapper_keeps_equal_is_what_drifts():
    found = ranks.same(ranks.run(2, claims_and_facts))
    every_name = {name for name, _ in models.tiny().named_parameters(remove_duplicate=False)}
    assert found == {"none": (every_name,) * 3} | dict.fromkeys(WRAPPERS, (set(LEFT_OUT),) * 3)


def spread_of_a_norm(backend):
    live = LiveModel(jobs.Job(backend).model)
    param = live.parameters["norm.weight"].tensor
    spread = live.spread(param)
    assert spread.replicas == live.piece(param).replicas
    return sorted(spread.holders), sorted(spread.replicas), is_kept_equal(spread)


@pytest.mark.parametrize(
    ("backend", "world", "on_rank_0"),
    [
        ("hsdp", 4, ([0, 1, 2, 3], [0, 2], True)),
        ("fsdp1_HYBRID_SHARD", 4, ([0, 1, 2, 3], [0, 2], True)),
        ("fsdp2_tp", 4, ([0, 2], [0, 1], False)),  # nothing but equal arithmetic keeps it equal along "tp"
        ("zero2", 2, ([0, 1], [0, 1], True)),
        ("zero3", 2, ([0, 1], [0], True)),
    ],
)
def test_holders_and_replicas(backend, world, on_rank_0):
    assert ranks.run(world, spread_of_a_norm, backend)[0] == on_rank_0
