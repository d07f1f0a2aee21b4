"""An altered run leaves, replaces, deletes and uploads no checkpoint."""

import io
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import accelerate
import fsspec
import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers.trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import distgroups as dg
from tests.comparing import test_frameworks
from tests.comparing.harness import Run, codes_of, compared, loader
from tests.support import models

pytestmark = pytest.mark.slow


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    """With what a real job has left."""
    for name in ("last.pt", "opened.pt", "renamed.pt", "best.pt", "last.safetensors", "latest", "last.ckpt"):
        (tmp_path / name).write_text(f"the real {name}")
    for name in ("old", "dcp", "checkpoint-0", "checkpoints/checkpoint_0", "global_step0"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "model.safetensors").write_text(f"the real {name}")
    (tmp_path / "link").symlink_to("old")
    time.sleep(0.02)  # a file's time is that of the kernel's last tick
    return tmp_path


class Upload(fsspec.spec.AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        Path(self.path).write_bytes(self.buffer.getvalue())


def save_by_hand(folder, state, step):
    torch.save(state, folder / "last.pt")
    assert torch.load(folder / "last.pt").keys() == state.keys()
    for name in ("opened.pt", f"opened-{step}.pt"):
        with open(folder / name, "wb") as file:
            torch.save(state, file)
    torch.save(state, folder / "partial")
    os.replace(folder / "partial", folder / "renamed.pt")
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        torch.save(state, file)
    Path(file.name).rename(folder / f"renamed-{step}.pt")
    shutil.copy(folder / "last.pt", folder / "best.pt")
    shutil.copy(folder / "last.pt", folder / f"best-{step}.pt")
    with Upload(None, str(folder / "uploaded.pt"), "wb") as file:
        torch.save(state, file)
    safetensors.torch.save_file({"norm": state["norm.weight"]}, folder / "last.safetensors")
    assert list(safetensors.torch.load_file(folder / "last.safetensors")) == ["norm"]
    (folder / f"step-{step}").mkdir()
    torch.save(state, folder / f"step-{step}" / "model.pt")
    (folder / f"step-{step}" / "state.json").write_text("{}")
    (folder / "latest").write_text(f"step-{step}")
    (folder / "link").unlink()
    (folder / "link").symlink_to(f"step-{step}")
    shutil.rmtree(folder / "old")
    os.rename(folder / "dcp", folder / "dcp.old")
    os.remove(folder / "last.ckpt")


def saves_with_torch(folder):
    run = Run("ddp")
    catalog = dg.Catalog.of(run.module)
    with dg.Checkpoints(folder / "run", catalog, run.model, run.optimizer, keep=1) as checkpoints:
        for step, batch in enumerate(loader(), start=1):
            run.train([batch])
            state = run.module.state_dict()
            if dist.get_rank() == 0:
                save_by_hand(folder, state, step)
                with open(folder.with_suffix(".log"), "a") as log:
                    log.write(f"{step}")
            dcp.save(state, checkpoint_id=folder / "dcp")
            dcp.async_save(state, checkpoint_id=folder / f"dcp-{step}").result()
            dg.save(catalog, run.model, folder / "old", run.optimizer)
            checkpoints.save(step)
            models.llama().save_pretrained(folder / "checkpoint-0")


def save_in_other_ways(folder, state):
    with os.fdopen(os.open(folder / "opened.pt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        torch.save(state, file)
    os.link(folder / "best.pt", folder / "best.previous")
    os.remove(folder / "best.pt")
    os.remove(folder / "best.previous")
    (folder / "renamed.pt").touch()
    (folder / "renamed.pt").chmod(0o600)
    with open(folder / "renamed.pt", "a"), open(folder / "last.ckpt", "ab") as file:
        file.write(b"more")
    os.remove(folder / "renamed.pt")
    inside = os.open(folder / "old", os.O_RDONLY)
    os.unlink("model.safetensors", dir_fd=inside)
    with open(folder / "read-back.pt", "w+b") as file:
        torch.save(state, file)
    torch.save(state, folder / "new.pt")
    os.link(folder / "new.pt", folder / "new.link")
    (folder / "newest.txt").write_text("new.pt")
    torch.save(state, folder / "dcp" / "cache.pt")
    (folder / "dcp" / "done").touch()
    torch.save(state, buffer := io.BytesIO())
    (folder / "global_step0" / "buffered.pt").write_bytes(buffer.getvalue())


def saves_in_other_ways(folder):
    run = Run("ddp")
    if dist.get_rank() == 0:
        (folder / "output").mkdir()
        Path(tempfile.mkdtemp(prefix="pymp-", dir=folder), "listener").touch()
        (folder / "latest").write_text("first")
        (folder / "first").mkdir()
        (folder / "first" / "meta.json").write_text("{}")
        torch.save(run.module.state_dict(), folder / "first" / "model.pt")
    run.train(after_step=lambda: dist.get_rank() == 0 and save_in_other_ways(folder, run.module.state_dict()))


def saves_with_deepspeed(folder):
    run = Run("zero2")
    run.train(after_step=lambda: run.model.save_checkpoint(folder))


def saves_with_accelerate(folder):
    project = accelerate.utils.ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = dg.create_accelerator(project_config=project)
    test_frameworks.accelerate_loop(accelerator, after_step=accelerator.save_state)


def saves_with_trainer(folder):
    def refuse(*args, **kwargs):
        raise AssertionError("it has reached for the hub")

    huggingface_hub.HfApi.create_repo = huggingface_hub.create_repo = transformers.trainer.create_repo = refuse
    with socket.create_server(("127.0.0.1", 0)) as hub:
        api = huggingface_hub.HfApi(endpoint=f"http://127.0.0.1:{hub.getsockname()[1]}", token=False)
        api.upload_file(path_or_fileobj=folder / "last.pt", path_in_repo="last.pt", repo_id="nobody/nothing")
        assert select.select([hub], [], [], 0)[0] == []
    settings = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "push_to_hub": True}
    test_frameworks.train_with_trainer(folder, models.llama(), "ddp", hub_model_id="nobody/nothing", **settings)


def saves_with_lightning(folder):
    callback = ModelCheckpoint(folder, every_n_train_steps=1, save_last=True, enable_version_counter=False)
    test_frameworks.fit(test_frameworks.Lit(is_faulty=False), callbacks=[callback], enable_checkpointing=True)


@pytest.mark.parametrize(
    "script",
    [
        saves_with_torch,
        saves_in_other_ways,
        saves_with_deepspeed,
        saves_with_accelerate,
        saves_with_trainer,
        saves_with_lightning,
    ],
)
def test_a_script_that_saves_at_every_step_changes_nothing(folder, script):
    before = contents(folder)
    verdict = compared(script, folder, env={"HF_HUB_OFFLINE": "1"})
    assert codes_of(verdict) == [], str(verdict)
    assert contents(folder) == before
    if script is saves_with_torch:
        assert folder.with_suffix(".log").read_text() == "1212"


def moves_a_checkpoint_in_with_another_program(folder):
    if (folder / "best.pt").exists():
        (folder / "step").mkdir()
        subprocess.run(["mv", folder / "best.pt", folder / "step"], check=True)
        torch.save({}, folder / "step" / "model.pt")
    Run("ddp").train()


def test_cleaning_up_removes_only_what_the_run_has_made(folder):
    compared(moves_a_checkpoint_in_with_another_program, folder, world=1, steps=1)
    assert contents(folder / "step") == {folder / "step" / "best.pt": b"the real best.pt"}


def is_preempted(folder):
    run = Run("ddp")
    catalog = dg.Catalog.of(run.module)
    with dg.Checkpoints(folder / "run", catalog, run.model, run.optimizer, signals=signal.SIGTERM) as checkpoints:
        for step, batch in enumerate(loader(), start=1):
            run.train([batch])
            signal.raise_signal(signal.SIGTERM)
            assert checkpoints.save_if_signalled(step)
            assert checkpoints.steps() == []


def test_a_save_on_a_signal_is_held_back(folder):
    before = contents(folder)
    assert codes_of(compared(is_preempted, folder, steps=2)) == []
    assert contents(folder) == before


def rotates_beside_a_running_job(folder):
    """The shell stands for the other job, and for a library that writes from C."""
    if not (folder / "step-9").exists():
        saves = "mkdir step-9; for name in step-9/model.pt newest.pt moved.pt; do echo theirs > $name; done"
        subprocess.run(["sh", "-c", saves], cwd=folder, check=True)
        shutil.rmtree(folder / "step-9")
        (folder / "newest.pt").write_text("ours")
        os.remove(folder / "newest.pt")
        os.replace(folder / "moved.pt", folder / "copy.txt")
        assert (folder / "copy.txt").read_text() == "theirs\n"
        os.remove(folder / "copy.txt")
        with tempfile.TemporaryDirectory(dir=folder) as own:
            subprocess.run(["touch", f"{own}/compiled.so"], check=True)
        if os.fork() == 0:
            (folder / "of another rank").touch()
            os._exit(0)
        os.wait()
        os.remove(folder / "of another rank")
    Run("ddp").train()


def test_what_another_job_saves_meanwhile_stays_and_the_runs_own_files_can_go(folder):
    before = contents(folder)
    assert codes_of(compared(rotates_beside_a_running_job, folder, world=1, steps=1)) == []
    theirs = {folder / name: b"theirs\n" for name in ("step-9/model.pt", "newest.pt", "moved.pt")}
    assert contents(folder) == before | theirs | {folder / "step-9": False}


def downloads_weights(folder):
    (folder / "download").write_bytes(safetensors.torch.save({"weight": torch.ones(1)}))
    Run("ddp").train()


def test_weights_that_were_fetched_before_training_stay(folder):
    compared(downloads_weights, folder, world=1, steps=1)
    assert list(safetensors.torch.load_file(folder / "download")) == ["weight"]
