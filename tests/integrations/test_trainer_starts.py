"""Which checkpoint Trainer goes on from."""

import os
import shutil
import zipfile

import pytest

import distgroups as dg
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.integrations import trainer_starts
from tests.checkpoint.test_runs import file_of
from tests.integrations.test_runs import BEST, preempt, steps_taken_by, trainer_for, with_dropout
from tests.support import models, ranks, trainers
from tests.support.operations import without_flushes  # noqa: F401
from tests.support.runs import our_warnings
from tests.support.storages import files_in

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("without_flushes")]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Steps 2 and 3 of one run: by name in `output`, as steps in `run`, and in Trainer's format in `stock/output`."""
    folder = tmp_path_factory.mktemp("saved")
    preempt(trainer_for("one", folder, with_dropout(0), folder / "run"))
    for where, by_name in [(folder, True), (folder / "stock", False)]:
        trainer = trainer_for("one", where, with_dropout(0), None)
        dg.prepare_trainer(trainer, trainers.plan_of(trainer.model), save_by_name=by_name)
        trainer.args.save_total_limit = None
        trainer.train()
        for step in (1, 4, 5):
            shutil.rmtree(where / f"output/checkpoint-{step}")
    return folder, trainer.model.state_dict()


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy")


def resumed(saved, folder, root=None, resume=True):
    """The first step that it takes, and our warnings. It must end as the unbroken run did."""
    trainer = trainer_for("one", folder, with_dropout(1), root)
    with our_warnings() as said:
        steps = steps_taken_by(trainer, resume)
    assert models.distance(trainer.model.state_dict(), saved[1]) == 0
    return steps[0], " ".join(said)


def flip(path, at=-5):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def flip_a_moment(path):
    with zipfile.ZipFile(path) as archive:
        largest = max((info for info in archive.infolist() if "/data/" in info.filename), key=lambda one: one.file_size)
    flip(path, largest.header_offset + largest.file_size // 2)


DAMAGES = {
    "weight": ("output", "model.safetensors", flip),
    "header": ("output", "model.safetensors", lambda path: flip(path, 8)),
    "moment": ("output", "distgroups-*/*.safetensors", flip),
    "killed": ("output", "trainer_state.json", os.remove),
    "half a state": ("output", "trainer_state.json", lambda path: os.truncate(path, 9)),
    "Trainer's moment": ("stock/output", "optimizer.pt", flip_a_moment),
    "Trainer's weights": ("stock/output", "model.safetensors", lambda path: os.truncate(path, 9000)),
}


def passing_over(output_dir):
    with our_warnings() as said:
        start = trainer_starts.newest(output_dir, None, open_ranks("resume", None, None))
    return start.step, len(said)


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_damage_is_passed_over(damage, folder):
    output, pattern, harm = DAMAGES[damage]
    assert passing_over(folder / output) == (3, 0)
    harm(next((folder / output / "checkpoint-3").glob(pattern)))
    assert passing_over(folder / output) == (2, 1)
    if damage == "weight":
        assert ranks.run(2, passing_over, folder / output) == [(2, 1), (2, 0)]


def test_trainer_falls_back_and_raises_once_none_is_left(saved, folder):
    flip(folder / "output/checkpoint-3/model.safetensors")
    first, said = resumed(saved, folder)
    assert (first, "Step 2 is taken" in said) == (3, True)
    for path in folder.glob("output/*/trainer_state.json"):
        path.unlink()
    with pytest.raises(dg.CheckpointError, match="cannot be resumed"):
        resumed(saved, folder)


def test_a_wrong_crc_in_a_named_folder_is_found_before_any_weight_changes(folder):
    flip_a_moment(folder / "stock/output/checkpoint-3/optimizer.pt")
    trainer = trainer_for("one", folder, with_dropout(1), None)
    with pytest.raises(dg.CheckpointError, match="CRC"):
        trainer.train(resume_from_checkpoint=str(folder / "stock/output/checkpoint-3"))
    assert models.distance(trainer.model.state_dict(), with_dropout(1).state_dict()) == 0


def test_naming_a_step_rolls_back(saved, folder):
    (folder / "run/best").symlink_to(file_of(folder / "run", 2).parent.name)
    later = file_of(folder / "run", 3).parent
    trainer = trainer_for("one", folder, with_dropout(1), folder / "run", save_total_limit=None)
    assert steps_taken_by(trainer, str(folder / "run/best")) == [3, 4, 5]
    assert (models.distance(trainer.model.state_dict(), saved[1]), (later / "abandoned").exists()) == (0, True)
    with pytest.raises(dg.CheckpointError, match="move that one away"):
        resumed(saved, folder, folder / "run", str(later))


@pytest.mark.parametrize("root", [None, "branch"])
def test_another_run_or_its_step_can_be_named_and_is_only_read(root, saved, folder):
    before = files_in(folder / "run")
    wanted, first = (f"store://{file_of(folder / 'run', 2).parent}", 3) if root else (folder / "run", 4)
    assert resumed(saved, folder / "new", root and folder / root, wanted) == (first, "")
    assert files_in(folder / "run") == before


def test_the_newer_of_the_two_folders_is_taken(saved, folder):
    shutil.rmtree(file_of(folder / "run", 3).parent)
    first, said = resumed(saved, folder, folder / "run")
    assert (first, "checkpoint-3 is taken" in said) == (4, True)


def test_the_two_may_be_one_folder(saved, folder):
    assert resumed(saved, folder, folder / "output") == (4, "")
    assert passing_over(folder / "output") == (5, 0)


def test_a_root_that_may_hide_a_newer_one_is_refused_whatever_trainers_folder_has(saved, folder):
    (folder / "dead").symlink_to("unmounted")
    (folder / "renamed").mkdir()
    file_of(folder / "run", 3).parent.rename(folder / "renamed/best")
    for root, said in [("dead", "does not exist"), ("renamed", "could be a checkpoint")]:
        with pytest.raises(dg.CheckpointError, match=said):
            resumed(saved, folder, folder / root)


def test_a_branch_loads_the_best_from_the_run_that_it_left_and_goes_on_without_a_lost_one(tmp_path):
    def trainer(root):
        made = trainers.make(
            "one", models.llama(), tmp_path / "output", save_steps=1, load_best_model_at_end=True, **BEST
        )
        dg.prepare_trainer(made, trainers.plan_of(made.model), checkpoints=tmp_path / root)
        return made

    preempt(trainer("run"))
    steps_taken_by(trainer("branch"), tmp_path / "run")
    steps_taken_by(restarted := trainer("branch"))
    assert "/run/step-00000001-" in restarted.state.best_model_checkpoint
    shutil.rmtree(restarted.state.best_model_checkpoint)
    with pytest.warns(dg.DistgroupsWarning, match="Step 1 was the best"):
        assert steps_taken_by(trainer("run")) == [4, 5]
