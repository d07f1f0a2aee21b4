"""`gather` gives whole tensors by name on every backend and layout, and no rank can leave the others hanging."""

import gc
import pickle
import warnings
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file
from torch import nn

import distgroups as dg
from distgroups.checkpoint.gathering import itinerary
from distgroups.ranks.exchange import Exchange
from tests.support import backends, jobs, models, ranks, splits
from tests.support.deepspeed_splits import ExpertJob, PipelineJob, of_all_ranks
from tests.support.gathering import assert_identical, small_buckets
from tests.support.jobs import Job
from tests.support.splits import Split
from tests.support.warning_filters import warnings_as


def as_the_backend_gathers(names):
    warnings.simplefilter("error", dg.DistgroupsWarning)
    for backend in names:
        job = Job(backend).train(1)
        with small_buckets():
            gathered = dict(dg.gather(job.plan, job.model))
            halved = dict(dg.gather(job.plan, job.model, dtype=torch.bfloat16, to=1))
        expected = job.weights() | {"temperature": torch.tensor(0.5)}
        assert_identical(gathered, expected)
        assert_identical(halved, {name: one.bfloat16() for name, one in expected.items() if dist.get_rank() == 1})
        digests = dg.digest(job.plan, job.model, dtype=torch.bfloat16)
        assert digests == dg.digest(job.plan, {name: one.bfloat16() for name, one in expected.items()})


@pytest.mark.slow
@pytest.mark.parametrize("world", sorted(set(backends.WORLDS.values())))
def test_it_gives_what_each_backend_gathers_itself(world):
    ranks.run(world, as_the_backend_gathers, [name for name, size in backends.WORLDS.items() if size == world])


def changes_inside_the_loop(folder):
    for backend in ("ddp", "fsdp1", "fsdp2", "zero2", "zero3"):
        job = Job(backend)
        dg.save(job.plan, job.model, folder / backend)
        for change in (partial(job.train, 1), partial(dg.load, job.plan, job.model, folder / backend)):
            with small_buckets():
                pairs = dg.gather(job.plan, job.model)
                next(pairs)
                change()
                with pytest.raises(dg.CheckpointError, match="has changed inside the loop"):
                    list(pairs)
        with small_buckets():
            for _ in dg.gather(job.plan, job.model):
                job.train(1)
                break
            gathered = {}
            for name, tensor in dg.gather(job.plan, job.model):
                gathered[name] = tensor
                job.backward()
        assert_identical(gathered, job.weights() | {"temperature": torch.tensor(0.5)})


def test_a_step_or_a_load_inside_the_loop_is_refused_and_a_backward_pass_is_not(tmp_path):
    ranks.run(2, changes_inside_the_loop, tmp_path)


def test_a_change_of_one_element_inside_the_loop_is_refused():
    model = nn.Sequential(nn.Embedding(500, 8), nn.Embedding(500, 8))
    with small_buckets(), pytest.raises(dg.CheckpointError, match="has changed inside the loop"):
        for _ in dg.gather(dg.Catalog.of(model), model):
            model[1].weight.data[11, 3] += 1


def masters_of(job):
    return {name: safe_get_full_fp32_param(param).clone() for name, param in job.module.named_parameters()}


def round_trips_with_masters():
    for backend in ("zero1", "zero2", "zero3"):
        job = Job(backend, bf16=True).train(2)
        weights, masters = job.weights(), masters_of(job)
        assert models.distance(weights, masters) > 1e-3
        with small_buckets():
            kept = dict(dg.gather(job.plan, job.model))
            assert_identical({name: kept[name] for name in masters}, masters)
            dg.update(job.plan, job.model, dg.gather(job.plan, job.model))
        assert_identical(masters_of(job), masters)

        dg.update(job.plan, job.model, models.tiny(seed=1).state_dict())  # as for an EMA, and back
        dg.update(job.plan, job.model, kept)
        assert_identical(masters_of(job), masters)
        assert_identical(job.weights(), weights)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            gathered = dict(dg.gather(job.plan, job.model, dtype=dtype))
            assert_identical({name: gathered[name] for name in masters}, {k: v.to(dtype) for k, v in masters.items()})
            assert dg.digest(job.plan, job.model, dtype=dtype) == dg.digest(job.plan, gathered)
    with pytest.raises(dg.BackendError, match="Pass the engine"):
        dg.gather(job.plan, job.module)


def test_it_gives_the_master_weights_and_writing_them_back_changes_no_bit():
    ranks.run(2, round_trips_with_masters)


def under_splits():
    whole = splits.whole_model(0)
    expected = {name: one.detach() for name, one in [*whole.named_parameters(), *whole.named_buffers()]}
    for source, target in [((2, 2, None), (1, 2, "fsdp2")), ((2, 1, "fsdp2"), (4, 1, None)), ((1, 2, "ddp"), (2, 2))]:
        job = Split(*source)
        with small_buckets(), warnings_as("ignore"):  # gather gives no extra state
            assert_identical(dict(dg.gather(job.plan, job.model, layout=job.layout)), expected)
            for form in (iter, dict):
                copy = Split(*target, seed=1)
                dg.update(
                    copy.plan, copy.model, form(dg.gather(job.plan, job.model, layout=job.layout)), layout=copy.layout
                )
                assert_identical(dict(dg.gather(copy.plan, copy.model, layout=copy.layout)), expected)
    last = dg.gather(job.plan, job.model, select=dg.where("layers.3.experts.3.*"), layout=job.layout)
    assert [name for name, _ in last] == ["layers.3.experts.3.weight", "layers.3.experts.3.bias"]


@pytest.mark.slow
def test_experts_and_stages_come_under_global_names_and_go_into_another_split():
    ranks.run(4, under_splits)


def under_deepspeeds_splits():
    for job in (ExpertJob(2, stage=1), PipelineJob(2, stage=1)):
        expected = of_all_ranks(job.train([0]).weights())
        assert len(expected) > len(job.weights())
        assert_identical(dg.gather(job.plan, job.model), expected)
        dg.update(job.plan, job.model, ((name, one * 2) for name, one in dg.gather(job.plan, job.model)))
        assert_identical(of_all_ranks(job.weights()), {name: one * 2 for name, one in expected.items()})


def test_deepspeeds_experts_and_stages_need_no_layout():
    ranks.run(2, under_deepspeeds_splits)


def with_own_heads():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1, bias=False))
    catalog, layout = dg.Catalog.of(model), dg.Layout(local=dg.where("1.*"))
    nn.init.constant_(model[1].weight, dist.get_rank())
    doubled = ((name, one * 2) for name, one in dg.gather(catalog, model, layout=layout))
    dg.update(catalog, model, doubled, layout=layout)
    dg.update(catalog, model, dict(dg.gather(catalog, model, layout=layout)), layout=layout)
    dg.update(catalog, model, iter([("1.weight", model[1].weight + 1)]), strict=False, layout=layout)
    return model[1].weight.tolist(), [name for name, _ in dg.gather(catalog, model, layout=layout)]


def test_local_tensors_without_global_names_come_by_rank():
    (first, names), (second, _) = ranks.run(2, with_own_heads)
    assert (first, second) == ([[1, 1]], [[3, 3]])
    assert sorted(names) == ["0.bias", "0.weight", "ranks.0.1.weight", "ranks.1.1.weight"]


def leaving_early():
    job = Job("fsdp2")
    expected = job.weights() | {"temperature": torch.tensor(0.5)}

    def breaks(pairs):
        for _ in pairs:
            break

    def raises(pairs):
        with pytest.raises(ZeroDivisionError):
            [1 / 0 for _ in pairs]

    def closes(pairs):
        next(pairs)
        pairs.close()

    with small_buckets():
        for leave in (breaks, raises, closes):
            for leavers in ({0}, {1, 2}, {0, 1, 2}):
                pairs = dg.gather(job.plan, job.model)
                if dist.get_rank() in leavers:
                    leave(pairs)
                else:
                    assert_identical(dict(pairs), expected)
                dist.all_reduce(count := torch.ones(1))
                assert count == 3
        pairs = dg.gather(job.plan, job.model)
        if dist.get_rank() == 1:
            assert_identical(dict(pairs), expected)
        del pairs  # the others never begin

        forgotten = [dg.gather(job.plan, job.model)]
        forgotten.append(forgotten)
        del forgotten
        if dist.get_rank() == 0:
            gc.collect()  # the other ranks do not, so this must not wait for them
        assert_identical(dict(dg.gather(job.plan, job.model)), expected)

    out_of_step(job, list(expected))


def out_of_step(job, names):
    with small_buckets():
        for to in (None, 0):
            first, second = dg.gather(job.plan, job.model, to=to), dg.gather(job.plan, job.model, to=to)
            assert list(dg.digest(job.plan, job.model)) == names
            expected = names if to in (None, dist.get_rank()) else []
            assert [(one[0], other[0]) for one, other in zip(first, second, strict=True)] == [
                (name, name) for name in expected
            ]
        first, second = dg.gather(job.plan, job.model), dg.gather(job.plan, job.model, dtype=torch.float16)
        with pytest.raises(dg.RankError, match="out of step"):
            next(second if dist.get_rank() else first)
    with pytest.raises(dg.RankError, match="different arguments"):
        dg.gather(job.plan, job.model, to=dist.get_rank())
    with pytest.raises(dg.ConfigError, match="On rank 2: to is the global rank of one of the 3"):
        dg.gather(job.plan, job.model, to=dist.get_rank() + 1)
    if dist.get_rank() == 0:
        with pytest.raises(dg.RankError, match=r"did not reach distgroups.gather"):
            dg.gather(job.plan, job.model, timeout=0.2)


def test_a_rank_that_leaves_the_loop_does_not_hang_the_others():
    ranks.run(3, leaving_early)


def traffic_of(count, width):
    model = jobs.fsdp2(nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count))))
    catalog = dg.Catalog.of(model)
    with small_buckets(4096):
        list(dg.gather(catalog, model))
        with (
            mock.patch.object(Exchange, "run", autospec=True, side_effect=Exchange.run) as exchanges,
            mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts,
        ):
            before = dist.group.WORLD._get_sequence_number_for_group()
            list(dg.gather(catalog, model))
            collectives = dist.group.WORLD._get_sequence_number_for_group() - before
    return exchanges.call_count, collectives, max(call.args[0].nbytes for call in broadcasts.call_args_list)


def traffic():
    return [traffic_of(4, 32), traffic_of(64, 8), traffic_of(1, 64)]


def test_collectives_follow_the_bytes_and_a_repeated_call_needs_one_exchange():
    few, many, huge = ranks.same(ranks.run(2, traffic))
    assert few == many == (1, 4 * 3, 4096)  # for each bucket a poll, the pieces, and the broadcast
    assert huge == (1, 1 + 4 * 2, 4096)


def test_the_tensors_are_the_callers_to_keep():
    model = models.tiny()
    before = {name: one.clone() for name, one in model.state_dict().items() if name != "head.weight"}
    with small_buckets():
        kept = dict(dg.gather(dg.Catalog.of(model), model))
    model.load_state_dict(models.tiny(seed=1).state_dict())
    assert_identical(kept, before)
    assert not any(tensor.requires_grad for tensor in kept.values())
    assert len(pickle.dumps(kept["norm.bias"])) < 600


def test_what_is_kept_for_the_next_call_does_not_keep_the_model():
    model = models.tiny()
    list(dg.gather(dg.Catalog.of(model), model))
    dg.digest(dg.Catalog.of(model), model)
    weight = weakref.ref(model.embed.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_call_sees_what_has_changed_since_the_last():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    catalog = dg.Catalog.of(model)
    with mock.patch.object(itinerary, "make_view", wraps=itinerary.make_view) as agreements:
        for _ in range(2):
            model(torch.randn(4, 2))
            assert_identical(dict(dg.gather(catalog, model)), model.state_dict())
            assert list(dict(dg.gather(catalog, model, select=dg.where(ndim=2)))) == ["0.weight"]
            assert dg.digest(catalog, model) == dg.digest(catalog, model.state_dict())
        assert agreements.call_count == 2
    assert_identical(dict(dg.gather(catalog, model, dtype=torch.float16)), model.half().state_dict())
    model[1].running_mean = torch.ones(3)
    assert dg.digest(catalog, model.bfloat16()) == dg.digest(catalog, model.state_dict())
    model.register_buffer("late", torch.ones(2))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    assert_identical(dict(dg.gather(catalog, model)), model.state_dict())


def test_a_call_sees_that_a_layouts_names_were_edited():
    model, names = nn.Sequential(nn.Linear(1, 1, bias=False)), {}
    catalog, layout = dg.Catalog.of(model), dg.Layout(names=names)
    for number in "45":
        names["0"] = number
        assert list(dict(dg.gather(catalog, model, layout=layout))) == [f"{number}.weight"]
        assert list(dg.digest(catalog, model, layout=layout)) == [f"{number}.weight"]


def test_bad_input_is_refused_at_the_call():
    model = models.tiny()
    catalog = dg.Catalog.of(model)
    with pytest.raises(dg.PlanError, match=r"matches no parameter.*head"):
        dg.gather(catalog, model, select=dg.where("haed.*"))
    for bad in ({"select": "head.*"}, {"dtype": torch.int8}, {"dtype": "bfloat16"}, {"to": 1}, {"to": "cpu"}):
        with pytest.raises(dg.ConfigError, match=f"{next(iter(bad))} is"):
            dg.gather(catalog, model, **bad)
    with pytest.raises(dg.CheckpointError, match="for models of transformers"):
        dg.gather(catalog, model, original_format=True)
    pairs = dg.gather(catalog, model)
    list(pairs)
    with pytest.raises(dg.ConfigError, match="serves one loop"):
        list(pairs)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    with pytest.raises(dg.CheckpointError, match="graph are sparse"):
        dg.gather(catalog, model)
    assert len(list(dg.gather(catalog, model, select=dg.where("*")))) == len(catalog)


def test_a_digest_with_a_dtype_is_that_of_the_cast_tensors(tmp_path):
    model = nn.Sequential(nn.Linear(2100, 2100), nn.BatchNorm1d(2100))  # more than one block
    catalog = dg.Catalog.of(model)
    dg.save(catalog, model, tmp_path)
    found = [dg.digest(catalog, subject, dtype=torch.bfloat16) for subject in (model, model.state_dict(), tmp_path)]
    assert found[0] != dg.digest(catalog, model)
    assert found == [dg.digest(catalog, model.bfloat16())] * 3
    assert dg.digest(catalog, {"0.bias": model[0].bias}) == {"0.bias": found[0]["0.bias"]}
    with pytest.raises(dg.CheckpointError, match=r"has 0.wieght, which"):
        dg.digest(catalog, {"0.bias": model[0].bias, "0.wieght": model[0].weight})
    assert dg.digest(catalog, {}) == {}
    with pytest.raises(dg.CheckpointError, match="the model itself"):
        dg.digest(catalog, dg.gather(catalog, model))
    placeholders = {name: torch.empty(0) for name in model.state_dict()}
    save_file(placeholders, tmp_path / "empty.safetensors")
    for subject in (placeholders, tmp_path / "empty.safetensors"):
        with pytest.raises(dg.CheckpointError, match="other shapes"):
            dg.digest(catalog, subject)
