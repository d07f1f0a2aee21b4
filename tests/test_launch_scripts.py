"""Each script in launch/ under its real launcher, on two CPU ranks."""

import argparse
import os

import pytest
import tokenizers
import torch
import transformers

import distgroups as dg
from launch import common
from tests.support import models
from tests.support.commands import free_port, launched

pytestmark = pytest.mark.launch
WORDS = [f"w{number}" for number in range(models.VOCABULARY)]


@pytest.fixture
def job(tmp_path):
    """The arguments for a tiny pretrained model and a text that it can learn."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    models.llama().save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(" ".join(WORDS * 8))
    paths = [item for name in ("model", "text", "output") for item in (f"--{name}", tmp_path / name)]
    return [*paths, "--recipe", "configs/recipes/finetuning.yaml", "--steps", 10, "--every", 5, "--length", 8]


def assert_learned(folder):
    assert sorted(path.name[:13] for path in folder.glob("checkpoints/step-*")) == ["step-00000005", "step-00000010"]
    tokens = torch.arange(8)[None]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model(tokens, labels=tokens).loss < models.llama()(tokens, labels=tokens).loss


def test_zero3_stops_and_fsdp2_resumes_on_two_machines_through_the_slurm_script(job, cli, tmp_path):
    log, script = tmp_path / "log", ["launch/finetune_accelerate.py", *job]
    for backend, nodes in (("zero3", 1), ("fsdp2", 2)):
        cli(
            "config", tmp_path / "model", "--backend", backend, "--ranks", 2, "--nodes", nodes, "-o", tmp_path / backend
        )
    config = ["--config_file", tmp_path / "zero3/accelerate.yaml", "--main_process_port", 0]
    text = launched(log, "accelerate", "launch", *config, *script, "--stop-after", 5)
    assert "DEEPSPEED on 2 ranks" in text
    assert "step 5" in text
    assert "step 10" not in text

    # Only SLURM's two commands are stood in for: each "node" is a real launcher on loopback.
    srun = 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!'
    for name, body in (("scontrol", "echo 127.0.0.1"), ("srun", srun)):
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "here", "SLURM_NNODES": "2", "MAIN_PORT": str(free_port())}
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    text = launched(log, "bash", "launch/slurm.sbatch", tmp_path / "fsdp2/accelerate.yaml", *script, PATH=path, **slurm)
    assert "FSDP on 2 ranks" in text
    assert "resumed at step 5" in text
    assert "step 10" in text
    assert_learned(tmp_path / "output")


@pytest.mark.parametrize("script", ["fsdp2", "deepspeed", "trainer"])
def test_the_other_scripts(script, job, tmp_path):
    meeting = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    launcher = ["torchrun", "--nproc-per-node", 2]
    if script == "deepspeed":  # on CPU it counts one device for each NUMA node, unless a host file says more
        (tmp_path / "hosts").write_text("localhost slots=2\n")
        launcher = ["deepspeed", "--hostfile", tmp_path / "hosts", "--no_ssh_check"]
    text = launched(tmp_path / "log", *launcher, *meeting, f"launch/finetune_{script}.py", *job)
    assert "step 10" in text
    assert "on 2 ranks" in text
    assert_learned(tmp_path / "output")


def test_an_output_folder_that_holds_a_plain_save_is_resumed(tmp_path):
    def build():
        model = models.tiny()
        plan = models.plan_of(model)
        return plan, model, models.adamw(plan.groups(model))

    plan, model, optimizer = build()
    model(models.batch(0)).backward()
    optimizer.step()
    dg.save(plan, model, tmp_path, optimizer, extra={"step": 7})
    job, args = (*build(), None), argparse.Namespace(output=str(tmp_path))
    with common.open_checkpoints(args, *job) as run:
        assert common.resume(args, run, *job) == 7
        assert models.distance(job[1].state_dict(), model.state_dict()) == 0
        run.save(8)
        run.wait()
        assert common.resume(args, run, *job) == 8
