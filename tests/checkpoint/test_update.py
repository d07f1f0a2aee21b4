"""`update` from a stream, and from one rank."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import distgroups as dg
from distgroups.checkpoint.gathering.under_way import Gathering
from tests.checkpoint.test_original_format import FAMILIES, build
from tests.support import jobs, models, ranks
from tests.support.devices import CARD, fake_card
from tests.support.gathering import assert_identical, small_buckets
from tests.support.jobs import Job


def weights_of(model):
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def on_rank(rank, value, otherwise=None):
    return value if dist.get_rank() == rank else otherwise


def in_every_form():
    warnings.simplefilter("error", dg.DistgroupsWarning)
    source = Job("fsdp1").train(1)
    expected = source.weights()
    state = expected | {"temperature": torch.tensor(0.5)}

    def started_late():
        yield from dg.gather(source.plan, source.model, to=2)

    forms = [
        lambda: dg.gather(source.plan, source.model),
        lambda: dg.gather(source.plan, source.model, to=1),
        lambda: ((f"module.{name}", one) for name, one in dg.gather(source.plan, source.model, to=0)),
        started_late,
        lambda: on_rank(0, state),
        lambda: on_rank(1, state, {}),
        lambda: on_rank(2, state, ()),
        lambda: on_rank(1, state.items()),
        lambda: on_rank(0, None, state),
        lambda: on_rank(0, state, state.items()),
    ]
    for backend in ("fsdp2", "zero3"):
        copy = Job(backend)
        for form in forms:
            dg.update(copy.plan, copy.model, models.tiny(seed=1).state_dict())
            with small_buckets(3000):
                assert dg.update(copy.plan, copy.model, form()) == dg.LoadResult()
            assert_identical(copy.weights(), expected)


@pytest.mark.slow
def test_it_takes_a_stream_or_a_mapping_from_all_ranks_or_from_one():
    ranks.run(3, in_every_form)


def faults():
    job, source = Job("fsdp2"), Job("fsdp2").train(1)
    before, state = job.weights(), models.tiny(seed=1).state_dict()
    unknown, untied = state | {"nose": torch.ones(1)}, state | {"head.weight": state["head.weight"] + 1}
    misshapen, integers = state | {"head.bias": torch.ones(2)}, state | {"head.bias": torch.ones(37).long()}
    lacking = {name: one for name, one in state.items() if name != "head.bias"}
    cases = {
        "nose": unknown,
        "one tensor in the model": untied,
        "shape": misshapen,
        "int64": integers,
        "missing": lacking,
    }
    with small_buckets():
        for problem, tensors in cases.items():
            with pytest.raises(dg.CheckpointError, match=problem) as caught:
                dg.update(job.plan, job.model, on_rank(0, tensors))
            assert "Already written" not in str(caught.value)
            assert_identical(job.weights(), before)
        for problem, tensors in cases.items():
            with pytest.raises(dg.CheckpointError, match=f"(?s){problem}.*Already written: embed.weight") as caught:
                dg.update(job.plan, job.model, tensors.items())
            assert "Nothing was loaded" not in str(caught.value)
        with pytest.raises(dg.CheckpointError, match=r"streams differ in norm.bias"):
            dg.update(job.plan, job.model, (state | {"norm.bias": torch.full((10,), dist.get_rank() + 5.0)}).items())
        assert torch.equal(job.weights()["norm.bias"], state["norm.bias"])

        def failing_at(last, to):
            for name, tensor in dg.gather(source.plan, source.model, to=to):
                if name == last and dist.get_rank() == 1:
                    raise OSError("the line is down")
                yield name, tensor

        for last in list(before)[:6]:  # at the start of a batch, inside one, and at its end
            for to in (None, 1):
                with pytest.raises(dg.RankError, match="On rank 1: OSError: the line is down"):
                    dg.update(job.plan, job.model, failing_at(last, to))
        pairs = dg.gather(source.plan, source.model)
        with pytest.raises(dg.RankError, match=r"out of step.*pass to="):
            dg.update(job.plan, job.model, on_rank(0, pairs))
        with pytest.raises(dg.CheckpointError, match="None on every rank"):
            dg.update(job.plan, job.model, None)
        dg.update(job.plan, job.model, dg.gather(source.plan, source.model))
    assert_identical(job.weights(), source.weights())


def test_a_mapping_changes_nothing_if_it_fails_and_a_stream_says_what_it_has_written():
    ranks.run(2, faults)


def swaps():
    job = Job("zero3", config=jobs.zero_config(3, stage3_param_persistence_threshold=100)).train(1)
    trained, other = job.weights(), models.tiny(seed=1).state_dict()
    with small_buckets(), torch.inference_mode():
        for given in (other, other.items(), on_rank(0, other)):
            for to in (None, 0):
                old = dg.gather(job.plan, job.model, to=to)
                dg.update(job.plan, job.model, given)
                dg.update(job.plan, job.model, old)
                assert_identical(dg.gather(job.plan, job.model, select=dg.where("*")), trained)
        exchanged = {name: name.translate(str.maketrans("01", "10")) for name in other}
        dg.update(job.plan, job.model, ((exchanged[name], one) for name, one in dg.gather(job.plan, job.model)))
    job.backward()
    assert_identical(job.weights(), {exchanged[name]: one for name, one in trained.items()})


def test_an_open_gather_keeps_the_values_that_an_update_replaces_and_training_goes_on_after_inference_mode():
    ranks.run(2, swaps)


def test_a_gather_that_feeds_its_own_model_is_not_fetched_ahead():
    model = models.tiny()
    catalog = dg.Catalog.of(model)
    with small_buckets(), mock.patch.object(Gathering, "fetch_rest") as fetch_rest:
        dg.update(catalog, model, dg.gather(catalog, model))
    fetch_rest.assert_not_called()


def through_the_original_format(folder):
    for family in FAMILIES:
        model, copy = build(family, 0), build(family, 1)
        expected, catalog = weights_of(model), dg.Catalog.of(model)
        model.save_pretrained(folder / family.__name__)
        dist.barrier()
        stored = load_file(folder / family.__name__ / "model.safetensors")
        jobs.fully_shard(model, mesh=jobs.init_device_mesh("cpu", (2,)))
        with small_buckets(20_000):
            assert_identical(dg.gather(catalog, model, original_format=True), stored)
            dg.update(catalog, copy, dg.gather(catalog, model, original_format=True))
        assert_identical(weights_of(copy), expected)
        some = dict(dg.gather(catalog, model, original_format=True, select=dg.where("*layers.1.*")))
        assert_identical(some, {key: one for key, one in stored.items() if "layers.1." in key})


def test_the_original_format_is_what_save_pretrained_writes_and_streams_back(tmp_path):
    ranks.run(2, through_the_original_format, tmp_path)


def on_cards():
    with fake_card() as card, small_buckets():
        model, copy = models.tiny().to(CARD), models.tiny(seed=1).to(CARD)
        catalog = dg.Catalog.of(model)
        devices = {tensor.device for _, tensor in dg.gather(catalog, model)}
        dg.update(catalog, copy, dg.gather(catalog, model))
        dg.update(catalog, model, on_rank(0, models.tiny(seed=2).state_dict()))
        found = [{name: one.cpu() for name, one in weights_of(each).items()} for each in (copy, model)]
    assert_identical(found[0], weights_of(models.tiny()))
    assert_identical(found[1], weights_of(models.tiny(seed=2)))
    return devices, card.largest_collective <= 1024


def test_on_a_card_the_tensors_and_the_collectives_stay_there():
    assert ranks.same(ranks.run(2, on_cards)) == ({CARD}, True)


def test_a_stream_may_reuse_its_buffer():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    buffer = torch.empty(2, 2)
    dg.update(dg.Catalog.of(model), model, ((f"{number}.weight", buffer.fill_(number)) for number in range(2)))
    assert [layer.weight.sum() for layer in model] == [0, 4]


def test_a_stream_that_is_not_strict_returns_what_did_not_match():
    model = nn.Linear(1, 1)
    result = dg.update(dg.Catalog.of(model), model, [("bias", torch.ones(1)), ("nose", torch.ones(1))], strict=False)
    assert (result.missing, result.unexpected, model.bias.item()) == (("weight",), ("nose",), 1)


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ("folder", "not a str"),
        (3, "not a int"),
        ([torch.ones(2)], "the stream gave a Tensor"),
        ([("bias", None)], "bias is a NoneType"),
        ([("bias", torch.ones(1, device="meta"))], "not whole tensors.*Nothing was loaded"),
        ([("bias", torch.ones(1))] * 2, "gives bias twice"),
        ([("bias", torch.full((1,), 1e6))], "cannot hold"),
    ],
)
def test_bad_input_is_refused(tensors, problem):
    model = nn.Linear(1, 1).half()
    before = weights_of(model)
    with pytest.raises(dg.CheckpointError, match=problem):
        dg.update(dg.Catalog.of(model), model, tensors, strict=False)
    assert_identical(weights_of(model), before)
