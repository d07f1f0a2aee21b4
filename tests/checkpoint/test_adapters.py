"""PEFT opens what a save wrote, `load` opens what PEFT wrote, and neither's files get in the other's way."""

import itertools
import json
import os
import shutil
import signal
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import distgroups as dg
from distgroups.checkpoint.inspecting.diff import compare
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from tests.checkpoint.test_saving import ALONE, listing
from tests.checkpoint.test_state_dict import quantized
from tests.support import models, ranks
from tests.support.jobs import Job

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
CASES = {
    "linear": {"task_type": "CAUSAL_LM"},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "all_biases": {"bias": "all", "modules_to_save": ["o_proj"]},
    "lora_biases": {"bias": "lora_only", "lora_bias": True},
    "named": {"adapter_name": "french", "use_dora": True, "modules_to_save": ["lm_head"]},
}


def base():
    return models.llama(attention_bias=True, tie_word_embeddings=False)


def adapted(seed, adapter_name="default", **settings):
    config = peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj", "v_proj"], **settings})
    model = peft.get_peft_model(base(), config, adapter_name)
    torch.manual_seed(seed)
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.normal_(std=0.3)
    return model


def plan_of(model):
    return dg.Plan(dg.Catalog.of(model), lr=1e-2)


def logits(model):
    return model.eval()(input_ids=torch.arange(6).view(1, 6)).logits


def opened_by_peft(folder):
    return logits(peft.PeftModel.from_pretrained(base(), folder))


def save(model, folder):
    dg.save(plan_of(model), model, folder, trainable_only=True)


def peft_folder(root, case):
    return root / case / "theirs" / CASES[case].get("adapter_name", "")


def load_and_save(backend, root):
    warnings.simplefilter("error", dg.DistgroupsWarning)
    for case, settings in CASES.items():
        job = Job(backend, make=lambda settings=settings: adapted(1, **settings), plan=plan_of)
        assert dg.load(job.plan, job.model, peft_folder(root, case)) == dg.LoadResult()
        dg.save(job.plan, job.model, root / case / "ours", job.optimizer, trainable_only=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_an_adapter_goes_from_peft_through_sharded_ranks_and_back(backend, tmp_path):
    for case, settings in CASES.items():
        adapted(0, **settings).save_pretrained(tmp_path / case / "theirs")
    ranks.run(3, load_and_save, backend, tmp_path)
    for case, settings in CASES.items():
        theirs, ours = peft_folder(tmp_path, case), tmp_path / case / "ours"
        model = adapted(0, **settings)
        torch.testing.assert_close(load_file(ours / WEIGHTS), load_file(theirs / WEIGHTS), rtol=0, atol=0)
        assert peft.PeftConfig.from_pretrained(ours) == peft.PeftConfig.from_pretrained(theirs)
        assert torch.equal(opened_by_peft(ours), opened_by_peft(theirs))
        assert torch.equal(opened_by_peft(ours), logits(model))
        trained = {name for name, param in model.named_parameters() if param.requires_grad}
        assert load_file(ours / "model.safetensors").keys() == trained
        expected = dg.digest(plan_of(model), model, version=2)
        for path in (theirs, ours, ours / WEIGHTS):
            found = dg.digest(plan_of(model), path, version=2)
            assert found.keys() >= trained
            assert found.items() <= expected.items()


def test_diff_compares_a_save_with_pefts_folder(tmp_path):
    save(adapted(0), tmp_path / "ours")
    for seed, expected in [(0, set()), (1, {"values differ"})]:
        adapted(seed).save_pretrained(tmp_path / "theirs")
        with Checkpoint.open(tmp_path / "ours") as first, Checkpoint.open(tmp_path / "theirs") as second:
            assert {difference.what for difference in compare(first, second)} == expected


def test_the_two_files_load_without_the_rest_of_the_save(tmp_path):
    save(adapted(0), tmp_path / "ours")
    shutil.copytree(tmp_path / "ours", tmp_path / "copy", ignore=shutil.ignore_patterns("model*", "distgroups-*"))
    model = adapted(1, adapter_name="other")
    dg.load(plan_of(model), model, tmp_path / "copy")
    assert torch.equal(logits(model), logits(adapted(0)))


def test_an_adapter_with_other_layers_is_refused(tmp_path):
    adapted(0).save_pretrained(tmp_path)
    model = adapted(1, target_modules=["q_proj", "k_proj"])
    with pytest.raises(dg.CheckpointError, match=r"(?s)missing.*k_proj.*PeftConfig"):
        dg.load(plan_of(model), model, tmp_path)


@pytest.mark.parametrize("writer", ["peft", "adapter", "whole", "run"])
@pytest.mark.parametrize(
    "change", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 4}}], ids=str
)
def test_an_adapter_of_another_scale_is_refused_whoever_wrote_it(writer, change, tmp_path):
    saved, model = adapted(0), adapted(1, **change)
    if writer == "peft":
        saved.save_pretrained(tmp_path)
    elif writer == "run":
        with dg.Checkpoints(tmp_path, plan_of(saved), saved) as run:
            run.save(1)
    else:
        dg.save(plan_of(saved), saved, tmp_path, trainable_only=writer == "adapter")
    before = logits(model)
    with pytest.raises(dg.CheckpointError, match=f"{next(iter(change))} is .* there and .* in the model"):
        dg.load(plan_of(model), model, tmp_path)
    assert torch.equal(logits(model), before)
    alike = adapted(1)
    dg.load(plan_of(alike), alike, tmp_path)
    assert torch.equal(logits(alike), logits(saved))


def test_an_old_attention_adapter_that_peft_would_rescale_is_refused(tmp_path):
    pytest.importorskip("peft", minversion="0.22")
    layer = torch.nn.TransformerEncoderLayer(4, 2, dim_feedforward=4)
    model = peft.get_peft_model(layer, peft.LoraConfig(r=2, target_modules=["self_attn"]))
    model.save_pretrained(tmp_path)
    assert dg.load(plan_of(model), model, tmp_path) == dg.LoadResult()
    config = json.loads((tmp_path / CONFIG).read_text())
    (tmp_path / CONFIG).write_text(json.dumps(config | {"peft_version": "0.18.0"}))
    with pytest.raises(dg.CheckpointError, match="values need scaling"):
        dg.load(plan_of(model), model, tmp_path)


def test_the_scales_of_a_quantized_base_are_not_missing_from_an_adapter(tmp_path):
    model = peft.get_peft_model(quantized("4bit", seed=0), peft.LoraConfig(r=2, target_modules=["0"]))
    assert any(key.endswith(".absmax") for key in model.state_dict())
    model.save_pretrained(tmp_path)
    assert dg.load(plan_of(model), model, tmp_path) == dg.LoadResult()


def test_what_peft_will_not_find_is_pointed_out(tmp_path):
    model = adapted(0)
    model.base_model.model.lm_head.requires_grad_(True)
    with pytest.warns(dg.DistgroupsWarning, match="lm_head.weight are trained, but are no part"):
        save(model, tmp_path)
    model = peft.get_peft_model(base(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.warns(dg.DistgroupsWarning, match="is not written.*PROMPT_TUNING"):
        save(model, tmp_path)
    assert not list(tmp_path.glob("adapter*"))


def test_a_resized_embedding_goes_with_the_adapter(tmp_path):
    base().save_pretrained(tmp_path / "base")
    resized = type(base()).from_pretrained(tmp_path / "base")
    resized.resize_token_embeddings(resized.config.vocab_size + 3, mean_resizing=False)
    model = peft.get_peft_model(resized, peft.LoraConfig(r=3, target_modules=["q_proj"]))
    save(model, tmp_path / "ours")
    assert torch.equal(
        load_file(tmp_path / "ours" / WEIGHTS)["base_model.model.lm_head.weight"], resized.lm_head.weight
    )


@pytest.mark.parametrize("foreign", ["weights", "config", "pickle"])
def test_another_programs_adapter_files_stay(foreign, tmp_path):
    save(adapted(0), tmp_path)
    kept = [CONFIG]
    if foreign == "weights":
        config = (tmp_path / CONFIG).read_bytes()
        adapted(1).save_pretrained(tmp_path)
        (tmp_path / CONFIG).write_bytes(config)  # PEFT's may be the same as ours to the byte
        kept.append(WEIGHTS)
    elif foreign == "config":
        (tmp_path / CONFIG).write_text(json.dumps({"edited": True}))
    else:
        adapted(1).save_pretrained(tmp_path, safe_serialization=False)
        kept.append("adapter_model.bin")
    before = {name: (tmp_path / name).read_bytes() for name in kept}
    model = adapted(2)
    with pytest.warns(dg.DistgroupsWarning, match="PEFT will not find this save's adapter"):
        save(model, tmp_path)
    dg.save(plan_of(model), model, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.glob("adapter*")} == before


def tiny_adapter(seed):
    return peft.get_peft_model(models.tiny(seed), peft.LoraConfig(r=3, lora_dropout=seed / 2, target_modules=["up"]))


def killed(folder, trainable_only, calls):
    """Kill the first rank just before its nth change to the folder."""
    model, counter = tiny_adapter(1), itertools.count()

    def deadly(function):
        def wrapper(*args, **kwargs):
            if next(counter) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return wrapper

    alone = [dist.new_group([rank]) for rank in range(2)]
    if dist.get_rank() == 0:
        for name in ("replace", "unlink", "rmdir", "mkdir"):
            setattr(os, name, deadly(getattr(os, name)))
        layout = dg.Layout(group=alone[0])
        dg.save(plan_of(model), model, folder, extra={"seed": 1}, trainable_only=trainable_only, layout=layout)


@pytest.mark.slow
@pytest.mark.parametrize("trainable_only", [True, False])
def test_after_a_kill_peft_finds_the_current_save_or_none(trainable_only, tmp_path):
    states = []
    for calls in itertools.count():
        folder = tmp_path / str(calls)
        model = tiny_adapter(0)
        dg.save(plan_of(model), model, folder, extra={"seed": 0}, trainable_only=True)
        results = ranks.run(2, killed, folder, trainable_only, calls, may_die=[0], env=ALONE)
        seed = dg.load(plan_of(model), model, folder).extra["seed"]
        has_config = (folder / CONFIG).exists()
        if has_config:
            assert json.loads((folder / CONFIG).read_text())["lora_dropout"] == seed / 2
        if has_config or (folder / WEIGHTS).exists():
            torch.testing.assert_close(load_file(folder / WEIGHTS), peft.get_peft_model_state_dict(tiny_adapter(seed)))
        states.append((seed, has_config))
        with warnings.catch_warnings():  # and the next save takes nothing that is left for another program's
            warnings.simplefilter("error", dg.DistgroupsWarning)
            save(model, folder)
        assert len(listing(folder)) == 5, listing(folder)
        if results[0] != ranks.DIED:
            break
    assert (states[0], states[-1]) == ((0, True), (1, trainable_only))
    assert {(0, False), (1, False)} <= set(states)
