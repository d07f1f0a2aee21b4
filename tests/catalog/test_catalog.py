import copy
import gc
import pickle
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import distgroups as dg
from tests.support import models


def test_entries_come_in_registration_order_with_ties_under_their_first_name():
    model = models.tiny()
    catalog = dg.Catalog.of(model)
    assert [entry.name for entry in catalog] == [name for name, _ in model.named_parameters()]
    assert catalog.ties == (("embed.weight", "head.weight"),)
    assert catalog["head.weight"] is catalog["embed.weight"]
    assert catalog["head.weight"].roles == ("embedding.input", "head")
    assert [(buffer.name, buffer.shape) for buffer in catalog.buffers] == [("temperature", ())]
    assert catalog.bind(model)["embed.weight"] is model.head.weight
    with pytest.raises(KeyError, match=r"Did you mean embed\.weight"):
        catalog["embed.wieght"]


def test_it_runs_no_tensor_operation_and_keeps_no_tensor_alive():
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, function, *args, **kwargs):
            raise AssertionError(function)

    model = models.tiny()
    with Forbid():
        plan = models.plan_of(model)
    watched = [weakref.ref(model), *map(weakref.ref, model.parameters())]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in watched)
    with torch.device("meta"):
        assert dg.Catalog.of(models.tiny()) == plan.catalog


def test_it_is_immutable_and_survives_pickle_and_json():
    catalog = dg.Catalog.of(models.tiny(), {"*.gain": {"tags": {"a": [1, {"b": None}]}}})
    assert (
        pickle.loads(pickle.dumps(catalog))
        == dg.Catalog.from_json(catalog.to_json())
        == copy.deepcopy(catalog)
        == catalog
    )
    with pytest.raises(AttributeError):
        catalog.entries = ()
    with pytest.raises(TypeError):
        catalog["blocks.0.gain"].tags["a"] = 1
    with pytest.raises(dg.CatalogError, match="upgrade"):
        dg.Catalog.from_json('{"version": 2}')


CHANGES = {
    "shape was": lambda model: model.resize_token_embeddings(50, mean_resizing=False) and model,
    "gone from the model": lambda model: get_peft_model(model, LoraConfig(target_modules=["q_proj"])),
    "no longer one parameter with lm_head.weight": lambda model: model.to("meta"),
    "now frozen": lambda model: model.model.norm.requires_grad_(False) and model,
    "now tied to": lambda model: (
        setattr(model.model.norm, "weight", model.model.layers[0].input_layernorm.weight) or model
    ),
    "buffer was absent": lambda model: model.register_buffer("extra", torch.ones(1)) or model,
}


@pytest.mark.parametrize("said", CHANGES)
def test_binding_a_changed_model_lists_the_differences(said):
    model = models.llama()
    catalog = dg.Catalog.of(model)
    changed = CHANGES[said](model)
    with pytest.raises(dg.CatalogError, match=r"retie|after the last change") as caught:
        catalog.bind(changed)
    assert said in str(caught.value)
    assert catalog.diff(dg.Catalog.of(changed))
    assert catalog.fingerprint() != dg.Catalog.of(changed).fingerprint()


def test_a_cast_to_bf16_does_not_make_it_stale():
    model = models.tiny()
    assert len(dg.Catalog.of(model).bind(model.bfloat16())) == 18


def test_only_a_real_wrapper_loses_its_segment():
    model = nn.ModuleDict({"module": nn.DataParallel(torch.compile(nn.PReLU(), backend="eager"))})
    assert [entry.name for entry in dg.Catalog.of(nn.DataParallel(model))] == ["module.weight"]


def test_a_lazy_module_is_refused():
    with pytest.raises(dg.CatalogError, match="forward pass"):
        dg.Catalog.of(nn.Sequential(nn.LazyLinear(3)))


def test_overrides_correct_any_fact_by_glob():
    fields = {"role": "mixer.state", "kind": "bias", "component": "input", "layer": 7, "fan_in": 2, "fan_out": 3}
    catalog = dg.Catalog.of(models.tiny(), {"*.gain": fields, "head.weight": "linear"})
    assert {field: getattr(catalog["blocks.1.gain"], field) for field in fields} == fields
    assert catalog["blocks.1.gain"].reason == "override '*.gain'"
    assert catalog["embed.weight"].roles == ("embedding.input", "linear")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"*.gian": "other"}, "Did you mean gain"),
        ({"*.gain": {"rol": "other"}}, "Did you mean role"),
        ({"*.gain": "normalisation"}, "Did you mean normalization"),
        ({"*.gain": {"layer": -1}}, "whole number"),
        ({"*.gain": {"tags": {"a": object()}}}, "cannot go into a catalog"),
    ],
)
def test_bad_overrides(overrides, said):
    with pytest.raises(dg.CatalogError, match=said):
        dg.Catalog.of(models.tiny(), overrides)


def test_retie_merges_different_values_only_when_told_which_wins():
    catalog, model = dg.Catalog.of(models.tiny()), models.tiny(tied=False)
    head = model.head.weight
    with pytest.raises(dg.CatalogError, match="Say which wins"):
        dg.retie(catalog, model)
    with pytest.raises(dg.CatalogError, match="names of tied parameters"):
        dg.retie(catalog, model, keep="norm.weight")
    assert model.embed.weight is not head
    assert dg.retie(catalog, model, keep="head.weight") == ["embed.weight"]
    assert model.embed.weight is head
    dg.retie(catalog, model.to("meta").to_empty(device="cpu"), keep="first")
    assert model.embed.weight is model.head.weight


def test_materialize_keeps_ties_tags_and_what_is_already_real():
    with torch.device("meta"):
        model = models.tiny()
        model.norm.weight = dg.Parameter(torch.ones(10), requires_grad=False, mup_type="norm")
    model.temperature = torch.tensor(3.0)
    catalog, params = dg.Catalog.of(model), list(model.parameters())
    assert dg.Catalog.of(dg.materialize(model, "cpu")) == catalog
    assert all(a is b for a, b in zip(params, model.parameters(), strict=True))
    assert all(param.isnan().all() for param in params)
    assert model.temperature == 3


def test_a_buffer_that_no_checkpoint_fills_is_found_after_materialize():
    model = nn.Module()
    model.register_buffer("positions", torch.arange(3, device="meta"), persistent=False)
    catalog = dg.Catalog.of(dg.materialize(model, "cpu"))
    assert [found.code for found in dg.verify(catalog, model, raise_on_error=False).findings] == ["buffer-unset"]
    model.positions.zero_()
    assert dg.verify(catalog, model).ok
