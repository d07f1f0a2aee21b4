"""What `save_pretrained` writes for models whose tensors transformers converts, read and written by sharded ranks."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import distgroups as dg
from distgroups.checkpoint.inspecting.diff import compare
from distgroups.checkpoint.stored.blocks import Block
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from tests.support import models, ranks
from tests.support.jobs import Job, fsdp1

tables = pytest.importorskip("transformers.conversion_mapping")
core = pytest.importorskip("transformers.core_model_loading")

SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 37, "num_key_value_heads": 2}
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w3.weight"


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_local_experts=5, experts_implementation="eager")  # for odd sizes
    return transformers.MixtralForCausalLM(config)


def qwen_moe():
    experts = {"num_experts": 11, "moe_intermediate_size": 7, "shared_expert_intermediate_size": 5}
    return transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**TEXT, **experts, tie_word_embeddings=True))


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=transformers.LlamaConfig(**TEXT))
    return transformers.LlavaForConditionalGeneration(config)


FAMILIES = [mixtral, qwen_moe, llava]


def build(family, seed):
    torch.manual_seed(seed)
    model = family()
    with torch.no_grad():
        for param in model.parameters():
            param.normal_(std=0.1)
    return model


def plan_of(model):
    return dg.Plan(dg.Catalog.of(model), lr=1e-2)


def stored(folder):
    return {key: tensor for path in folder.glob("model*.safetensors") for key, tensor in load_file(path).items()}


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


class LayerJob(Job):
    """Each layer is one unit, with its block of experts."""

    def _wrap(self, model):
        layers = [module for module in model.modules() if type(module).__name__.endswith("coderLayer")]
        if self.backend == "fsdp1":
            return fsdp1(model, auto_wrap_policy=ModuleWrapPolicy({type(layer) for layer in layers}))
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh)
        return model


def step(job):
    tokens = torch.arange(12).view(2, 6)
    loss = job.model(input_ids=tokens, labels=tokens).loss
    if job.is_zero:
        job.model.backward(loss)
        job.model.step()
    else:
        loss.backward()
        job.optimizer.step()
        job.optimizer.zero_grad()


def load_and_save(backend, root):
    elements_read = []
    fill = Block.fill

    def counting(block):
        elements_read.append(block.data.numel())
        fill(block)

    Block.fill = counting
    results = {}
    for family in FAMILIES:
        folder = root / family.__name__
        job = LayerJob(backend, make=lambda family=family: build(family, seed=1), plan=plan_of)
        elements_read.clear()
        assert dg.load(job.plan, job.model, folder / "theirs", check_digests=False) == dg.LoadResult()
        results[family.__name__] = {"read": sum(elements_read), "weights": job.weights()}
        dg.save(job.plan, job.model, folder / "ours", original_format=True, max_file_bytes=5000)

    job = LayerJob(backend, make=lambda: build(mixtral, seed=0), plan=plan_of)
    step(job)
    dg.save(job.plan, job.model, root / "resume", job.optimizer, original_format=True)
    step(job)
    resumed = LayerJob(backend, make=lambda: build(mixtral, seed=1), plan=plan_of)
    assert dg.load(resumed.plan, resumed.model, root / "resume", resumed.optimizer) == dg.LoadResult()
    step(resumed)
    assert_same(resumed.weights(), job.weights())
    return results


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero3"])
def test_sharded_ranks_read_and_write_what_save_pretrained_does(backend, tmp_path):
    for family in FAMILIES:
        build(family, seed=0).save_pretrained(tmp_path / family.__name__ / "theirs", max_shard_size=9000)
    results = ranks.run(3, load_and_save, backend, tmp_path)
    for family in FAMILIES:
        theirs, ours = tmp_path / family.__name__ / "theirs", tmp_path / family.__name__ / "ours"
        expected = type(family()).from_pretrained(theirs)
        assert not stored(theirs).keys() <= expected.state_dict().keys()
        assert_same(results[0][family.__name__]["weights"], expected.named_parameters())
        assert_same(stored(ours), stored(theirs))
        assert_same(type(expected).from_pretrained(ours).state_dict(), expected.state_dict())
        if backend != "zero3":  # whose master copies are read too
            assert sum(result[family.__name__]["read"] for result in results) == expected.num_parameters()
        catalog = dg.Catalog.of(expected)
        assert dg.digest(catalog, ours, version=2) == dg.digest(catalog, expected, version=2)
        with Checkpoint.open(theirs) as first, Checkpoint.open(ours) as second:
            assert list(compare(first, second)) == []


def test_a_damaged_expert_is_caught_by_the_digests(tmp_path):
    model = build(mixtral, seed=0)
    dg.save(plan_of(model), model, tmp_path, original_format=True)
    data = bytearray((tmp_path / "model.safetensors").read_bytes())
    header_end = 8 + int.from_bytes(data[:8], "little")
    data[header_end + json.loads(data[8:header_end])[EXPERT]["data_offsets"][0]] ^= 1
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(dg.CheckpointError, match=r"layers.0.mlp.experts.gate_up_proj in .* do not match the digests"):
        dg.load(plan_of(model), model, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_update_and_load_take_either_format(family, tmp_path):
    saved = build(family, seed=0)
    saved.save_pretrained(tmp_path / "original")
    saved.save_pretrained(tmp_path / "plain", save_original_format=False)
    loaded, updated = build(family, seed=1), build(family, seed=1)
    dg.load(plan_of(loaded), loaded, tmp_path / "plain")
    dg.update(plan_of(updated), updated, stored(tmp_path / "original"))
    assert_same(loaded.state_dict(), saved.state_dict())
    assert_same(updated.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {key: tensors[key] for key in tensors if key != EXPERT}, "gate_up_proj.*one is missing"),
        (lambda tensors: tensors | {EXPERT: tensors[EXPERT].half()}, "the one dtype"),
        (lambda tensors: {key.replace(".w2.", ".out."): tensors[key] for key in tensors}, "do not convert"),
    ],
)
def test_experts_that_do_not_fit_are_refused_without_advice_to_skip_them(change, message, tmp_path):
    model = build(mixtral, seed=0)
    model.save_pretrained(tmp_path)
    save_file(change(stored(tmp_path)), tmp_path / "changed.safetensors")
    with pytest.raises(dg.CheckpointError, match=message) as caught:
        dg.load(plan_of(model), model, tmp_path / "changed.safetensors")
    assert "strict" not in str(caught.value)


def convert_llama_with(operation, monkeypatch):
    """A table by which one square matrix is converted, under the same key, and one norm is renamed."""
    table = {
        "llama": lambda: [
            core.WeightRenaming("final_norm.weight", "model.norm.weight"),
            core.WeightConverter("q_proj.weight", "q_proj.weight", [operation]),
        ],
        "legacy": lambda: [core.WeightRenaming("gamma", "weight")],
    }
    monkeypatch.setattr(tables, "get_checkpoint_conversion_mapping", lambda name: table.get(name, list)() or None)


@pytest.mark.parametrize("original", [True, False])
def test_the_other_keys_tell_whether_a_square_matrix_is_stored_transposed(original, monkeypatch, tmp_path):
    convert_llama_with(core.Transpose(), monkeypatch)
    saved, model = models.llama(seed=0), models.llama(seed=1)
    saved.save_pretrained(tmp_path, save_original_format=original)
    dg.load(plan_of(model), model, tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


def test_a_conversion_that_moves_no_whole_boxes_is_refused_by_name(monkeypatch, tmp_path):
    convert_llama_with(core.PermuteForRope(), monkeypatch)
    model = models.llama()
    model.save_pretrained(tmp_path / "theirs")
    with pytest.raises(dg.CheckpointError, match=r"(?s)q_proj.weight.*PermuteForRope"):
        dg.load(plan_of(model), model, tmp_path / "theirs", strict=False)
    with pytest.raises(dg.CheckpointError, match=r"q_proj.weight cannot be written"):
        dg.save(plan_of(model), model, tmp_path / "ours", original_format=True)
    assert not (tmp_path / "ours").exists()


def test_only_a_whole_transformers_model_has_an_original_format(tmp_path):
    model = models.tiny()
    with pytest.raises(dg.CheckpointError, match="this is a Tiny"):
        dg.save(plan_of(model), model, tmp_path, original_format=True)
    with pytest.raises(dg.CheckpointError, match="a whole model"):
        dg.save(plan_of(model), model, tmp_path, original_format=True, trainable_only=True)
