import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.verification.faults import only_finding, raised

TIE = ("embed.weight", "head.weight")


def broken(how):
    model = models.tiny()
    plan = models.plan_of(model)
    if dist.get_rank() > 0:
        values = model.state_dict()
        if how == "assign":
            model.load_state_dict(values, assign=True)
        else:
            model.head.weight = nn.Parameter(values["embed.weight"].clone())
    report = raised(plan, model)
    dg.retie(plan.catalog, model)
    assert dg.verify(plan, model).ok
    return report


@pytest.mark.parametrize("how", ["assign", "copy"])
def test_a_tie_that_became_two_equal_tensors(how):
    report = ranks.same(ranks.run(3, broken, how))
    assert [(found.code, found.names, found.ranks) for found in report.findings] == [("tie-broken", TIE, (1, 2))]
    assert "retie" in str(report)


def split(backend):
    model = models.tiny()
    plan = models.plan_of(model)
    mesh = jobs.init_device_mesh("cpu", (2,))
    if backend == "fsdp1":
        model = jobs.fsdp1(model, auto_wrap_policy=ModuleWrapPolicy({nn.Embedding}))
    elif backend == "tp":
        jobs.parallelize_module(model, mesh, {"embed": jobs.RowwiseParallel(), "head": jobs.ColwiseParallel()})
    else:
        jobs.fully_shard([model.embed, model.head] if backend == "one unit" else model.embed, mesh=mesh)
        jobs.fully_shard(model, mesh=mesh)
    return dg.verify(plan, model, raise_on_error=False)


@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "tp"])
def test_a_tie_across_units_or_tensor_parallelism(backend):
    found = only_finding(2, split, backend)
    assert (found.code, found.names, found.ranks) == ("tie-split", TIE, (0, 1))


def emptied_before_sharding():
    model = models.tiny()
    plan = models.plan_of(model)
    model.to("meta").to_empty(device="cpu")
    assert model.head.weight is not model.embed.weight
    jobs.fully_shard(model, mesh=jobs.init_device_mesh("cpu", (2,)))
    assert model.head.weight.to_local().numel() < model.head.weight.numel()
    return [found.code for found in dg.verify(plan, model, values=False, raise_on_error=False).findings]


def test_a_tie_that_broke_before_it_came_into_one_unit_is_not_called_split():
    assert ranks.same(ranks.run(2, emptied_before_sharding)) == ["tie-broken"]


def test_tied_modules_in_one_unit_are_fine():
    assert ranks.same(ranks.run(2, split, "one unit")).findings == ()


VIEWS = {
    "same": lambda flat: (flat[:10], flat[:10]),
    "overlapping": lambda flat: (flat[:10], flat[9:19]),
    "strided overlap": lambda flat: (flat[::2], flat[10:]),
    "neighbours": lambda flat: (flat[:10], flat[10:]),
    "interleaved": lambda flat: (flat[::2], flat[1::2]),
}


def on_one_buffer():
    found = {}
    for how, views in VIEWS.items():
        model = models.tiny()
        model.norm.weight, model.norm.bias = map(nn.Parameter, views(torch.ones(20)))
        report = dg.verify(dg.Catalog.of(model), model, raise_on_error=False)
        found[how] = [(finding.code, set(finding.names)) for finding in report.findings]
    return found


def test_two_parameters_on_the_same_memory():
    shared = [("memory-shared", {"norm.weight", "norm.bias"})]
    expected = {"same": shared, "overlapping": shared, "strided overlap": shared, "neighbours": [], "interleaved": []}
    assert ranks.same(ranks.run(2, on_one_buffer)) == expected


def adapted(**kwargs):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(models.llama(), LoraConfig(target_modules=["q_proj"], **kwargs))
    return dg.verify(dg.Catalog.of(model), model, raise_on_error=False)


def test_a_declared_tie_that_modules_to_save_broke():
    found = only_finding(2, adapted, modules_to_save=["lm_head"])
    assert found.code == "tie-declared"
    assert any("lm_head.modules_to_save" in name for name in found.names)


def test_declared_ties_that_hold_raise_no_alarm():
    assert adapted().findings == ()
    assert adapted(modules_to_save=["embed_tokens"], ensure_weight_tying=True).findings == ()
    model = models.llama(tie_word_embeddings=False)
    assert dg.verify(dg.Catalog.of(model), model).findings == ()


def stages(fault, sharded):
    """Ranks 0 and 1 hold the embedding, and ranks 2 and 3 its copy in the head."""
    stage = dist.get_rank() // 2
    mesh = jobs.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"]
    whole = models.tiny()
    model = nn.ModuleDict({"head": whole.head} if stage else {"embed": whole.embed})
    if stage and fault == "values":
        model.head.weight.data[-1, -1] += 1
    plan = dg.Plan(dg.Catalog.of(model), lr=0.2 if stage and fault == "options" else 0.1)
    if sharded > stage:
        jobs.fully_shard(model["head" if stage else "embed"], mesh=mesh)
    return dg.verify(plan, model, layout=dg.Layout(stage=stage, shared={"table": TIE[stage]}), raise_on_error=False)


@pytest.mark.parametrize("sharded", [0, 1, 2], ids=["whole", "one stage sharded", "both sharded"])
@pytest.mark.parametrize("fault", [None, "values", "options"])
def test_ties_that_the_user_declares_across_stages(fault, sharded):
    found = [(one.code, one.names, one.ranks) for one in ranks.same(ranks.run(4, stages, fault, sharded)).findings]
    assert found == ([(f"shared-{fault}-differ", TIE, (2, 3))] if fault else [])


def with_vocabulary(rows, tied=True):
    model = models.tiny()
    model.embed, model.head = nn.Embedding(rows, models.WIDTH), nn.Linear(models.WIDTH, rows)
    if tied:
        model.head.weight = model.embed.weight
    return model


def distance_after_training(model, alone, loss_of):
    """All ranks take the same batches, so that they should end where one process does."""
    for one in (model, alone):
        optimizer = torch.optim.SGD(one.parameters(), lr=0.1, foreach=False)
        for step in range(3):
            loss_of(one, models.batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
    whole = {name: param.full_tensor() for name, param in model.named_parameters()}
    return models.distance({name: whole[name] for name, _ in alone.named_parameters()}, dict(alone.named_parameters()))


def codes(catalog, model):
    return [finding.code for finding in dg.verify(catalog, model, raise_on_error=False).findings]


def tied_after_fsdp2(rows, units, after_forward):
    alone = with_vocabulary(rows)
    catalog = dg.Catalog.of(alone)
    model = with_vocabulary(rows, tied=False)
    for names in units:
        jobs.fully_shard([getattr(model, name) for name in names], mesh=jobs.init_device_mesh("cpu", (2,)))
    jobs.fully_shard(model, mesh=jobs.init_device_mesh("cpu", (2,)))
    if after_forward:
        with torch.no_grad():
            model(models.batch(0))
        model.reshard()
    model.head.weight = model.embed.weight
    before = codes(catalog, model)
    trains_as_one = distance_after_training(model, alone, lambda one, batch: one(batch)) < 1e-5
    return before, codes(catalog, model), trains_as_one


UNITS = {"apart": [["embed"], ["head"]], "head in the root": [["embed"]], "both in the root": []}


def ties_made_after_fsdp2():
    cases = {"even": (38, False), "uneven": (37, False), "too late": (38, True)}
    return {
        (case, where): tied_after_fsdp2(rows, units, after_forward)
        for case, (rows, after_forward) in cases.items()
        for where, units in UNITS.items()
    }


def test_a_tie_made_after_fsdp2_is_named_exactly_when_it_trains_apart():
    for (case, where), found in ranks.same(ranks.run(2, ties_made_after_fsdp2)).items():
        expected = ([], [], True) if case == "even" else (["tie-split"], ["tie-split"], False)
        if (case, where) == ("too late", "both in the root"):  # the next pass puts its two parameters back
            expected = (["tie-split"], ["tie-broken"], False)
        assert found == expected, (case, where)


def tied_after_tensor_parallelism():
    model = models.tiny()
    catalog = dg.Catalog.of(model)
    styles = {"embed": jobs.RowwiseParallel(), "head": jobs.ColwiseParallel()}
    jobs.parallelize_module(model, jobs.init_device_mesh("cpu", (2,)), styles)
    model.head.weight = model.embed.weight
    return codes(catalog, model)


def test_an_assignment_mends_a_tie_after_tensor_parallelism():
    assert ranks.same(ranks.run(2, tied_after_tensor_parallelism)) == []


def qwen3_in_two_dimensions(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    alone = AutoModelForCausalLM.from_pretrained(folder)
    catalog = dg.Catalog.of(alone)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2, fsdp_size=2))
    assert model.lm_head.weight.to_local().numel() * 4 == alone.lm_head.weight.numel()
    before = codes(catalog, model)
    distance = distance_after_training(model, alone, lambda one, batch: one(batch, labels=batch).loss)
    return before, codes(catalog, model), distance < 1e-5


@pytest.mark.slow
def test_a_tied_model_that_transformers_shards_in_two_dimensions_is_whole(tmp_path):
    pytest.importorskip("transformers.distributed.fsdp")
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen3Config(vocab_size=40, head_dim=4, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    Qwen3ForCausalLM(config).save_pretrained(tmp_path)
    assert ranks.same(ranks.run(4, qwen3_in_two_dimensions, tmp_path, timeout=200)) == ([], [], True)
