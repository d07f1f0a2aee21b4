import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import distgroups as dg
from distgroups.checkpoint.storage import progress
from tests.support import jobs, models, ranks
from tests.support.backends import MAIN, WORLDS
from tests.support.jobs import Job


def values(seed=0):
    return {name: tensor.clone() for name, tensor in models.tiny(seed).state_dict().items()}


def loaded(path, **kwargs):
    model = models.tiny(seed=1)
    result = dg.load(dg.Catalog.of(model), model, path, **kwargs)
    assert model.head.weight is model.embed.weight
    return model.state_dict(), result


def save_llama(backend, folder, limit):
    job = Job(backend, make=models.llama)
    dg.save(job.catalog, job.model, folder, max_file_bytes=limit)


@ranks.on_both_stores
@pytest.mark.parametrize(("backend", "limit"), [("fsdp1", 10**9), ("fsdp2", 5000), ("zero3", 5000)])
def test_from_pretrained_opens_a_save_as_it_is(backend, limit, tmp_path):
    ranks.run(3, save_llama, backend, tmp_path, limit)
    model, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert models.distance(model.state_dict(), models.llama().state_dict()) == 0
    assert model.config.architectures == ["LlamaForCausalLM"]
    stored = [key for path in tmp_path.glob("*.safetensors") for key in load_file(path)]
    assert sorted(stored) == sorted(name for name, _ in model.named_parameters())
    assert (tmp_path / "model-00001-of-00005.safetensors").exists() == (limit == 5000)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    ],
)
def test_hub_checkpoints_load_as_from_pretrained_does(name, auto):
    from huggingface_hub import hf_hub_download

    expected = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    with torch.device("meta"):
        model = getattr(transformers, auto).from_config(expected.config)
    dg.load(dg.Catalog.of(model), dg.materialize(model, "cpu"), Path(hf_hub_download(name, "model.safetensors")).parent)
    assert models.distance(model.state_dict(), expected.state_dict()) == 0


def from_meta(backend, folder):
    with torch.device("meta"):
        model = models.tiny()
    plan = models.plan_of(model)
    if backend == "fsdp1":
        model = jobs.fsdp1(model, param_init_fn=lambda module: dg.materialize(module, "cpu", recurse=False))
    else:
        with pytest.raises(dg.CheckpointError, match="materialize"):
            dg.load(plan, jobs.fsdp2(model), folder)
        dg.materialize(model, "cpu")
    assert sum(getattr(p, "_local_tensor", p).numel() for p in model.parameters()) < 600
    dg.load(plan, model, folder)
    optimizer = models.adamw(plan.groups(model))
    for step in range(2):
        model(models.batch(step).chunk(3)[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert dg.verify(plan, model, optimizer).ok
    return jobs.whole_weights(model)


@ranks.on_both_stores
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2"])
def test_a_sharded_meta_model_is_materialized_loaded_and_trained(backend, tmp_path):
    save_file(values(), tmp_path / "model.safetensors")
    assert models.distance(ranks.run(3, from_meta, backend, tmp_path)[0], models.reference(steps=2)) < 5e-6


def updated(backend, bf16):
    job = Job(backend, make=lambda: models.tiny(seed=1), bf16=bf16, optimizer=torch.optim.SGD).train(1)
    with torch.no_grad():
        job.model(models.batch(0))  # leaves gathered copies of the old weights behind
    dg.update(job.catalog, job.model, values())
    assert dg.verify(job.plan, job.model, job.optimizer).ok
    job.steps = 0
    return job.train(2).weights()


@pytest.mark.slow
@ranks.on_both_stores
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("backend", [*MAIN, "zero0", "fsdp1_SHARD_GRAD_OP", "fsdp2_tp"])
def test_an_update_reaches_gathered_and_master_copies(backend, bf16):
    weights = ranks.run(WORLDS[backend], updated, backend, bf16)[0]
    assert models.distance(weights, models.reference(steps=2, optimizer=torch.optim.SGD)) < (0.03 if bf16 else 1e-6)


def inner_module(backend):
    job = Job(backend, bf16=True)
    with pytest.raises(dg.BackendError, match="Pass the engine"):
        dg.update(job.catalog, job.module, values())
    return True


@ranks.on_both_stores
@pytest.mark.parametrize("backend", ["zero0", "zero2", "zero3"])
def test_the_module_inside_an_engine_is_refused_since_its_masters_would_revert_it(backend):
    assert ranks.same(ranks.run(2, inner_module, backend))


@pytest.mark.parametrize("kept", [["embed.weight"], ["head.weight"], ["embed.weight", "head.weight"]])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module._fsdp_wrapped_module."])
def test_wrapper_prefixes_and_a_tie_under_either_name(prefix, kept, tmp_path):
    stored = {
        prefix + name.replace("blocks.1.", "blocks.1._checkpoint_wrapped_module."): tensor.double()
        for name, tensor in values().items()
        if name in kept or name not in ("embed.weight", "head.weight")
    }
    files = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for start, path in enumerate(files):
        save_file(dict(list(stored.items())[start::2]), path)
    assert models.distance(loaded(files)[0], values()) == 0


def test_a_child_called_module_keeps_its_name_and_an_ambiguous_key_is_refused():
    model = nn.ModuleDict({"module": nn.ModuleDict({"a": nn.PReLU()}), "a": nn.ModuleDict({"module": nn.PReLU()})})
    catalog = dg.Catalog.of(model)
    dg.update(catalog, model, {"module.module.a.weight": torch.ones(1), "a.module.weight": torch.zeros(1)})
    assert [param.item() for param in model.parameters()] == [1, 0]
    with pytest.raises(dg.CheckpointError, match="could mean"):
        dg.update(catalog, model, {"module.a.module.weight": torch.ones(1)}, strict=False)


def test_an_update_from_the_models_own_tensors_reads_them_all_first():
    model = nn.Sequential(nn.PReLU(init=1.0), nn.PReLU(init=2.0))
    dg.update(dg.Catalog.of(model), model, {"0.weight": model[1].weight, "1.weight": model[0].weight})
    assert [param.item() for param in model.parameters()] == [2, 1]


def test_strict_false_reports_what_it_passed_over(tmp_path):
    save_file({"norm.bias": torch.ones(10), "stray": torch.ones(1)}, tmp_path / "model.safetensors")
    weights, result = loaded(tmp_path, strict=False)
    assert (result.unexpected, len(result.missing), weights["norm.bias"].sum()) == (("stray",), 18, 10)


def test_a_trainable_only_save_holds_the_adapters_and_loads_strictly(tmp_path):
    model, other = models.lora(), models.lora()
    catalog = dg.Catalog.of(model)
    for entry in catalog.select(dg.where(role="adapter")):
        model.get_parameter(entry.name).data.add_(1)
    dg.save(catalog, model, tmp_path, trainable_only=True)
    assert all("lora_" in key or key.endswith("temperature") for key in load_file(tmp_path / "model.safetensors"))
    assert dg.load(catalog, other, tmp_path) == dg.LoadResult()
    assert dg.digest(catalog, other, version=2) == dg.digest(catalog, model, version=2)


def test_a_saved_tie_fills_both_tensors_of_an_untied_model(tmp_path):
    model, untied = models.tiny(), models.tiny(seed=1, tied=False)
    dg.save(dg.Catalog.of(model), model, tmp_path)
    dg.load(dg.Catalog.of(untied), untied, tmp_path)
    assert models.distance(untied.state_dict(), values()) == 0


def test_odd_tensors_survive(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        module = nn.Module()
        module.scalar, module.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.randn(0, 3))
        module.strided, module.half_ = nn.Parameter(torch.randn(5, 3).T), nn.Parameter(torch.randn(3).bfloat16())
        module.register_buffer("mask", torch.randn(5) > 0)
        module.register_buffer("count", torch.tensor(2**40 + seed))
        return module

    model, other = make(0), make(1)
    dg.save(dg.Catalog.of(model), model, tmp_path)
    dg.load(dg.Catalog.of(other), other, tmp_path)
    for weights in (other.state_dict(), load_file(tmp_path / "model.safetensors")):
        torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


def foreign(**changes):
    def write(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        stored = {name: tensor for name, tensor in {**values(), **changes}.items() if tensor is not None}
        save_file(stored, folder / "model.safetensors")

    return write


def edit(pattern, change):
    def write(folder):
        path = sorted(folder.glob(pattern))[-1]
        path.write_bytes(change(path.read_bytes()))

    return write


def point_at(target):
    def change(text):
        index = json.loads(text)
        index["weight_map"]["norm.bias"] = target
        return json.dumps(index).encode()

    return edit("*.index.json", change)


DAMAGE = {
    "missing: norm.bias": foreign(**{"norm.bias": None}),
    "unexpected: stray": foreign(stray=torch.ones(1)),
    "norm.bias: shape (11,)": foreign(**{"norm.bias": torch.ones(11)}),
    "empty ZeRO-3 placeholder": foreign(**{"norm.bias": torch.ones(0)}),
    "quantized": foreign(**{"norm.bias": torch.ones(10, dtype=torch.int8)}),
    "embed.weight and head.weight differ": foreign(**{"head.weight": torch.ones(37, 10)}),
    "is missing": lambda folder: next(folder.glob("model-00002*")).unlink(),
    "truncated": edit("model-*", lambda data: data[:-1]),
    "outside its folder, at '../": point_at("../model.safetensors"),
    "outside its folder, at '/": point_at("/model.safetensors"),
    "not a safetensors index": edit("*.index.json", lambda data: data[:20]),
    "do not match the digests": edit("model-*", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "exp_avg_sq in": edit("*/optimizer-*", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    "manifest.json is missing": lambda folder: next(folder.glob("*/manifest.json")).unlink(),
    "Upgrade distgroups": edit("*/manifest.json", lambda data: b'{"version": 99}'),
    "its own checksum": edit("*/manifest.json", lambda data: data.replace(b'"lr": 0.01', b'"lr": 0.02', 1)),
}


def load_damaged(backend, root):
    source, job = Job(backend).train(1), Job(backend, make=lambda: models.tiny(seed=1))
    before, messages = dg.digest(job.catalog, job.model, version=2), []
    for at, damage in enumerate(DAMAGE.values()):
        folder = root / str(at)
        dg.save(source.plan, source.model, folder, source.optimizer, max_file_bytes=3000)
        if dist.get_rank() == 0:
            damage(folder)
        dist.barrier()
        with pytest.raises(dg.CheckpointError) as caught:
            dg.load(job.plan, job.model, folder, None if (folder / "model.safetensors").exists() else job.optimizer)
        assert dg.digest(job.catalog, job.model, version=2) == before
        assert not job.client.state
        messages.append(str(caught.value))
    return messages


@pytest.mark.slow
@ranks.on_both_stores
@pytest.mark.parametrize("backend", ["fsdp2", "zero2"])
def test_damage_is_one_error_on_every_rank_before_any_weight_changes(backend, tmp_path):
    for expected, message in zip(DAMAGE, ranks.same(ranks.run(3, load_damaged, backend, tmp_path)), strict=True):
        assert expected in message


def different_copies(folder):
    given, path = values(), folder / f"{dist.get_rank()}.safetensors"
    given["norm.bias"][0] += dist.get_rank()
    save_file(given, path)
    for job, call, source in ((Job("ddp"), dg.load, path), (Job("fsdp2"), dg.update, given)):
        with pytest.raises(dg.CheckpointError, match="Ranks read different values"):
            call(job.catalog, job.model, source)
    return job.weights()["norm.bias"].tolist()


@ranks.on_both_stores
def test_ranks_that_read_different_values_load_nothing(tmp_path):
    assert ranks.same(ranks.run(2, different_copies, tmp_path)) == [0] * 10


def test_a_shared_buffer_that_a_cast_split_is_loaded_into_both_copies(tmp_path):
    model, shared = nn.Sequential(nn.PReLU(), nn.PReLU()), torch.ones(1)
    for module in model:
        module.register_buffer("scale", shared)
    catalog = dg.Catalog.of(model)
    dg.update(catalog, model.bfloat16(), {"0.scale": torch.full((1,), 5.0)}, strict=False)
    assert model[0].scale is not model[1].scale
    assert model[0].scale == model[1].scale == 5
    model[1].scale += 1
    with pytest.raises(dg.CheckpointError, match="copies now differ"):
        dg.save(catalog, model, tmp_path)


def test_the_digests_can_be_passed_over(tmp_path):
    model = nn.PReLU(init=0.5)
    dg.save(dg.Catalog.of(model), model, tmp_path)
    edit("model.safetensors", lambda data: data[:-4] + bytes(4))(tmp_path)
    dg.load(dg.Catalog.of(model), model, tmp_path, check_digests=False)
    assert model.weight == 0


def test_a_pickle_is_never_opened(tmp_path):
    torch.save(values(), tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(dg.CheckpointError, match="never opened"):
            loaded(path)


def noisy(folder):
    import contextlib
    import io

    progress.FIRST_SECONDS = 0
    job = Job("fsdp2")
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        dg.save(job.catalog, job.model, folder)
        dg.load(job.catalog, job.model, folder)
    return printed.getvalue()


@ranks.on_both_stores
def test_long_operations_show_progress_on_rank_0_alone(tmp_path):
    first, second = ranks.run(2, noisy, tmp_path)
    assert "saving" in first
    assert "loading" in first
    assert "%" in first
    assert second == ""


def test_nan_in_a_materialized_model_is_an_error_once_it_has_been_loaded():
    with torch.device("meta"):
        model = nn.PReLU()
    catalog = dg.Catalog.of(dg.materialize(model, "cpu"))
    assert dg.verify(catalog, model, raise_on_error=False).ok
    dg.update(catalog, model, {"weight": torch.tensor([torch.nan])})
    assert not dg.verify(catalog, model, raise_on_error=False).ok


class Quantized(torch.nn.Module):
    def __init__(self, codes):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor(codes, dtype=torch.int8), requires_grad=False)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = torch.ones(1)


def test_a_quantized_weight_without_its_scale_loads_only_over_itself(tmp_path):
    save_file({"weight": torch.tensor([1, 2], dtype=torch.int8)}, tmp_path / "model.safetensors")
    same, other = Quantized([1, 2]), Quantized([3, 4])
    with pytest.warns(dg.DistgroupsWarning, match="lacks scale"):
        dg.load(dg.Catalog.of(same), same, tmp_path)
    with pytest.raises(dg.CheckpointError, match="lacks their scales"):
        dg.load(dg.Catalog.of(other), other, tmp_path)
    assert other.weight.tolist() == [3, 4]
