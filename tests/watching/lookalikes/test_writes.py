"""`write-lost` and `save-incomplete`."""

import json

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.support import jobs, models, trainers
from tests.watching.harness import Run, own_batch
from tests.watching.lookalikes.cases import QUIET, Said, call, require


def with_an_average(way):
    run = Run("zero3")
    average = jobs.under_zero_init(models.tiny, jobs.zero_config(3))
    pairs = list(zip(average.parameters(), run.module.parameters(), strict=True))
    for step in range(2):
        run.train([own_batch(step)])
        for kept, param in pairs:
            with GatheredParameters([kept, param], modifier_rank=0 if way == "right" else None):  # cause: write-lost
                kept.data.lerp_(param.data, 0.001)
    with GatheredParameters(average.head.bias):
        assert torch.equal(average.head.bias, models.tiny().head.bias) == (way != "right")


def after_training(way):
    run = Run("zero3")
    run.train([own_batch(0)])
    table = run.module.embed.weight
    with GatheredParameters(list(run.module.parameters())), torch.no_grad():  # cause: write-lost
        if way == "one row on one rank" and dist.get_rank() == 0:
            table.data[-1] = 0
        if way in ("taken back", "read"):
            table.data += 0.3
        if way == "taken back":
            table.data -= 0.3
        if way == "read":
            run.module.state_dict()


@pytest.mark.slow
def test_changes_that_zero_throws_away():
    require(
        call,
        {
            (with_an_average, "wrong"): Said("write-lost"),
            (after_training, "one row on one rank"): Said("write-lost", names={"embed.weight"}),
            (with_an_average, "right"): QUIET,
            (after_training, "taken back"): QUIET,
            (after_training, "read"): QUIET,
        },
    )


def saving(backend, way, folder):
    run = Run(backend, models.lora() if "adapter" in way else models.tiny(tied=False))
    run.train([own_batch(0)])
    folder.mkdir(exist_ok=True)
    rank = dist.get_rank()
    own_names = {"a file each": f"model_{rank}.pt", "counted from one": f"model-{rank + 1:05d}-of-00002.pt"}
    path = folder / own_names.get(way, "model.pt")
    state = {name: param.detach() for name, param in run.module.named_parameters()}
    if way == "gathered":
        state = get_model_state_dict(run.model, options=StateDictOptions(full_state_dict=True))
    if way == "by deepspeed":
        run.model.save_checkpoint(folder)
    elif rank > 0 and way not in own_names:
        return
    elif way == "adapter":
        run.module.save_pretrained(folder)  # cause: save-incomplete
    elif way == "empty adapter":
        save_file({}, folder / "adapter_model.safetensors")  # cause: save-incomplete
    elif way == "local":
        save_file({name: one.to_local() for name, one in state.items()}, path)  # cause: save-incomplete
    else:
        torch.save({"step": 1, "model": {} if way == "empty" else state}, path)  # cause: save-incomplete
    if way == "renamed":
        path.rename(folder / "last.pt")


def trainer_without_gathering(folder):
    """It writes an empty file, and removes it."""
    trainer = trainers.make("zero3", models.llama(), folder, max_steps=1, save_strategy="no")
    engage_cpu_ranks(trainer)
    trainer.train()
    trainer.save_model()
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)


@pytest.mark.slow
def test_files_that_lack_the_values(tmp_path):
    expected = {
        ("zero3", "adapter"): Said("save-incomplete", words="a placeholder in"),
        ("ddp", "empty adapter"): Said("save-incomplete", words="holds no tensor"),
        ("fsdp1", "plain"): Said("save-incomplete", words="one rank's shard in"),
        ("fsdp2", "local"): Said("save-incomplete", words="one rank's shard in"),
        ("fsdp2", "renamed"): Said("save-incomplete", words="last.pt"),
        ("ddp", "empty"): Said("save-incomplete", words="holds no tensor"),
        ("fsdp2", "counted from one"): QUIET,
        ("fsdp2", "gathered"): QUIET,
        ("fsdp2", "a file each"): QUIET,
        ("zero3", "by deepspeed"): QUIET,
    }
    variants = {(saving, *variant, tmp_path / " ".join(variant)): said for variant, said in expected.items()}
    require(call, variants | {(trainer_without_gathering, tmp_path / "trainer"): QUIET})


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({}, "holds no tensor"),
        ({"norm.weight": (8,), "mlp.up.weight": (0,)}, "mlp.up.weight: a placeholder"),
        ({"attention.q_proj.weight": (32,)}, "a flattened shard"),
        ({"up.weight": (110,), "up.bias": (22,)}, "up.weight: a flattened shard"),
        ({"_flat_param": (100,)}, "a flattened shard"),
        ({"q.lora_A.weight": (2, 8), "q.lora_B.weight": (4, 4)}, "one rank's shard"),
        ({"model.embed_tokens.weight": (19, 8)}, "19 rows, where config.json has a vocabulary of 37"),
        ({"model.embed_tokens.weight": (36, 8), "norm.weight": (8,), "norm.bias": (8,), "gate.weight": (8,)}, None),
        ({"q.lora_A.weight": (4, 8), "q.lora_B.weight": (8, 4), "pruned.weight": (0, 8), "marker": (0,)}, None),
    ],
)
def test_digest_does_not_pass_such_a_file(cli, tmp_path, shapes, words):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 37, "hidden_size": 8}))
    save_file({key: torch.ones(shape) for key, shape in shapes.items()}, tmp_path / "model.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors"):
        status, output = cli("digest", path)
        assert status == (0 if words is None else 1)
        assert words in output if words else "save-incomplete" not in output
