"""The benchmark's simulation of a large job says of a small one just what real ranks do."""

from unittest import mock

import pytest
import torch.distributed as dist

import distgroups as dg
from scripts.benchmarks import whole_tensors
from tests.support import jobs, models, ranks

RANKS, BUCKET_BYTES = 4, 10_000


def like_70b():
    """Its matrices have the same proportions."""
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 8, "num_key_value_heads": 1}
    return models.llama(num_hidden_layers=5, **sizes)


def measured_step():
    model = like_70b()
    plan = whole_tensors.muon_plan(model)
    whole_tensors.loss_of(jobs.fsdp2(model)).backward()
    optimizer = dg.WholeTensorOptimizer(plan, model, whole_tensors.MAKERS, optimizer="muon", bucket_bytes=BUCKET_BYTES)
    optimizer.step()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        collectives = whole_tensors.collectives(optimizer.step)
    sent = sum(call.args[1].nbytes for call in spy.call_args_list)
    momenta = [state["momentum_buffer"] for state in optimizer.state.values() if "momentum_buffer" in state]
    return collectives, sent, sum(momentum.nbytes for momentum in momenta)


@pytest.mark.slow
def test_it_predicts_each_ranks_collectives_traffic_and_state():
    shapes = whole_tensors.muon_shapes(whole_tensors.muon_plan(like_70b()))
    step = whole_tensors.simulate(shapes, RANKS, BUCKET_BYTES)
    assert step.waves > 1
    assert step.collectives > 1 + 2 * step.waves
    expected = list(zip([step.collectives] * RANKS, step.bytes_sent, step.bytes_owned, strict=True))
    assert ranks.run(RANKS, measured_step) == expected


def test_a_70b_llama_is_even_on_64_ranks():
    shapes = whole_tensors.muon_shapes(whole_tensors.muon_plan(whole_tensors.llama_70b()))
    step = whole_tensors.simulate(shapes, 64)
    assert sum(step.bytes_owned) == 4 * 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
    assert max(step.work_over_even, *map(whole_tensors.over_mean, (step.bytes_owned, step.bytes_sent))) < 1.15
