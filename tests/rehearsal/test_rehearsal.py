import functools
import sys

import numpy as np
import psutil
import pytest
import torch
import transformers

import distgroups as dg
from distgroups.base.text import template
from distgroups.rehearsal import run
from distgroups.rehearsal.launching import launch
from distgroups.rehearsal.models import EMBEDDED, load_task, meta_model
from distgroups.rehearsal.training import Job, loss_of, make_plan, train_alone

CPU = torch.device("cpu")


@functools.cache
def rehearsal_of(model=EMBEDDED, precision="fp32"):
    return run.Rehearsal(Job(model, precision=precision))


def without_options(record):
    """As from a backend that shows the right options, and steps with others."""
    for step in record.steps:
        for tensor in step.tensors.values():
            tensor.options = {}
    return record


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_each_generated_config_starts_its_backend_and_matches_one_process(cli):
    status, text = cli("rehearse", "--backend", "ddp,fsdp1,zero2", "--recipe", "configs/recipes/finetuning.yaml")
    rows = {line.split()[0]: line.split()[1:] for line in text.splitlines() if line.endswith("pass")}
    assert status == 0, text
    assert {backend: row[:6] for backend, row in rows.items()} == {
        "ddp": ["ddp", "x2", "100%", "100%", "100%", "100%"],
        "fsdp1": ["fsdp1", "x2", "50%", "50%", "50%", "50%"],
        "zero2": ["zero2", "x2", "100%", "100%", "50%", "50%"],
    }


@pytest.mark.launch
def test_through_the_real_launcher(cli):
    status, text = cli("rehearse", "--backend", "zero2")
    assert status == 0, text
    assert "zero2 x2" in text, text


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_hsdp_on_four_ranks(cli):
    status, text = cli("rehearse", "--backend", "hsdp", "--ranks", 4)
    assert status == 0, text
    assert "hsdp x4  50% to 50%" in text, text


@pytest.mark.parametrize("fault", [{}, {"weight_decay": 0}, {"lr": 1.02}], ids=str)
@pytest.mark.parametrize("role", ["embedding", "attention"])
def test_the_tolerance_fails_a_dropped_decay_and_a_wrong_lr(role, fault):
    rehearsal, task = rehearsal_of(), load_task(EMBEDDED, False)
    rules = [
        dg.recipes.no_decay(),
        dg.where(role="embedding").scale(lr=0.5),
        *([dg.where(role=role).scale(**fault)] if fault else []),
    ]
    plan = dg.Plan(rehearsal.plan.catalog, *rules, lr=1e-3, weight_decay=0.1)
    record = train_alone(task, plan, rehearsal.job, rehearsal.device)
    assert rehearsal.references.judge(record).report.ok == (not fault)
    verdict = rehearsal.references.judge(without_options(record))
    assert verdict.report.ok == (not fault)
    assert ("1.02 times as far" in str(verdict)) == ("lr" in fault)


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_a_mean_of_means_fails_against_the_merged_batch(cli):
    status, text = cli("rehearse", "tests.rehearsal.faulty:uneven", "--backend", "ddp")
    assert status == 1, text
    assert "samples-reweighted: at step 1" in text, text
    assert "rank 0 counts 2.5 times and rank 1 counts 0.625 times" in text, text


@pytest.mark.parametrize(("task", "why"), [("ragged", "do not train as one"), ("normed", "depends on what shares")])
def test_where_a_merged_batch_is_no_reference_the_batches_are_taken_in_turn(task, why):
    rehearsal = rehearsal_of(f"tests.rehearsal.faulty:{task}")
    record = train_alone(rehearsal.job.task(), rehearsal.plan, rehearsal.job, CPU, merges=False)
    verdict = rehearsal.references.judge(record)
    assert verdict.report.ok, str(verdict)
    assert why in str(verdict)
    for tensor in record.steps[0].tensors.values():
        tensor.gradient = 2 * tensor.gradient
    assert rehearsal.references.judge(record).report.findings[0].code == "gradient-scaled"


def assert_fails_and_leaves_no_process(cli, folder, said, timeout=200):
    status, text = cli("rehearse", "tests.rehearsal.faulty:task", "--backend", "ddp", "--timeout", timeout)
    assert status == 1, text
    assert "FAIL" in text, text
    assert said in text, text
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(folder) in " ".join(p.info["cmdline"] or ())]


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.parametrize(("fault", "said"), [("raise", "ValueError: [bold]out of luck"), ("skew", "differ from one")])
def test_a_fault_is_a_failed_row_with_its_cause(fault, said, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", fault)
    assert_fails_and_leaves_no_process(cli, tmp_path, said)


@pytest.mark.launch
def test_a_rank_that_dies_is_a_failed_row(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT", "die")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_fails_and_leaves_no_process(cli, tmp_path, "signal 9")


# As a rank does, its child has a session of its own. It ignores SIGTERM.
HANGS = """
import os, signal, sys, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open(sys.argv[1], "w").close()
time.sleep(600)
"""


def test_a_launch_that_hangs_is_ended_with_all_its_processes(cli, monkeypatch, tmp_path):
    hangs = [sys.executable, "-S", "-c", HANGS, str(tmp_path / "hung")]
    monkeypatch.setattr(run, "launch", lambda command, *others: launch(hangs, *others))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_fails_and_leaves_no_process(cli, tmp_path, "It hung", timeout=2)
    assert (tmp_path / "hung").exists()


def test_without_deepspeed_its_rows_are_skipped_with_the_install_line(cli, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *args: None)
    status, text = cli("rehearse", "--backend", "zero3")
    assert status == 2
    assert "skipped" in text
    assert "pip install 'distgroups[deepspeed]'" in text
    assert "pip install 'distgroups[hf]'" in cli("inspect", "gpt2")[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", ["llama", "gpt2", "bert", "t5", "bart", "opt", "mixtral", "gemma3_text", "deepseek_v3"]
)
def test_a_shrunk_config_keeps_its_structure_and_ties_and_trains(model_type, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    task, full = load_task(str(tmp_path), False), dg.Catalog.of(meta_model(str(tmp_path)))
    plan = make_plan(task.model, None)
    assert {template(entry.name) for entry in plan.catalog} == {template(entry.name) for entry in full}
    assert plan.catalog.ties == full.ties
    assert sum(entry.numel for entry in plan.catalog) < 2e6
    batch = task.make_batch(0)
    assert task.loss(task.model, batch) == task.loss(task.model, batch)  # no dropout
    last = train_alone(task, plan, Job("", ranks=1), CPU).steps[-1]
    assert np.isfinite([tensor.update for tensor in last.tensors.values()]).all()


@pytest.mark.parametrize("factor", [1, 0.95, 1.05])
@pytest.mark.parametrize("role", ["embedding", "attention"])
def test_the_bf16_tolerance_passes_other_rounding_and_fails_a_wrong_lr(role, factor):
    job = Job(EMBEDDED, precision="bf16")
    rehearsal = rehearsal_of(precision="bf16")
    rules = [dg.recipes.no_decay(), dg.where(role="embedding").scale(lr=0.5)]
    rules.append(dg.where(role="embedding" if role == "embedding" else ("attention", "feed_forward")).scale(lr=factor))
    plan = dg.Plan(rehearsal.plan.catalog, *rules, lr=1e-3, weight_decay=0.1)
    task = job.task()
    task = task._replace(loss=torch.autocast("cpu", torch.bfloat16)(task.loss))
    record = train_alone(task, plan, job._replace(precision="fp32"), CPU)
    verdict = rehearsal.references.judge(without_options(record))
    assert verdict.report.ok == (factor == 1), str(verdict)


@pytest.mark.filterwarnings("error::distgroups.DistgroupsWarning")
@pytest.mark.parametrize(
    ("model_type", "first_layer"),
    [
        ("llava", "patch_embedding.weight"),
        ("gemma3", "patch_embedding.weight"),
        ("qwen3_vl", "patch_embed.proj.weight"),
        ("whisper", "encoder.conv1.weight"),
        ("wav2vec2", "conv_layers.0.conv.weight"),
        ("vit", "patch_embeddings.projection.weight"),
    ],
)
def test_images_and_sound_reach_the_first_layer(model_type, first_layer, tmp_path):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    task = load_task(str(tmp_path), False)
    loss = loss_of(task, task.model, [0], CPU)
    assert loss == loss_of(task, task.model, [0], CPU)
    loss.backward()
    (weight,) = (param for name, param in task.model.named_parameters() if name.endswith(first_layer))
    assert weight.grad.isfinite().all()
