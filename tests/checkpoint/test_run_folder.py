"""What a run may delete, and when it may start from 0."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.checkpoint.running.resuming import newest_extra
from distgroups.checkpoint.storage import urls
from distgroups.checkpoint.storage.flushing import FlushedFile
from distgroups.checkpoint.storage.locations import storage_at
from tests.checkpoint.test_runs import DAMAGES, file_of, flip_byte_of
from tests.checkpoint.test_saving import ALONE
from tests.support import jobs, models, ranks
from tests.support.operations import before_each_change, without_flushes  # noqa: F401
from tests.support.runs import Holder, Marked, our_warnings
from tests.support.storages import ObjectStore, files_in
from tests.test_stored_formats import sample_model

pytestmark = pytest.mark.usefixtures("without_flushes")
RELEASED_RUN = Path(__file__).parents[1] / "samples" / "v2" / "run"


def small(root, **options):
    return Marked(root, nn.PReLU(), **options)


@pytest.mark.parametrize("scheme", ["", "local://"])
def test_deleting_and_abandoning_never_follow_a_link(scheme, tmp_path):
    first, second = tmp_path / "A", tmp_path / "B"
    small(first).save(10, 20)
    second.mkdir()
    for step in first.glob("step-*"):
        (second / step.name).symlink_to(step)
    before, branch = files_in(first), small(f"{scheme}{second}", keep=2)
    assert branch.resume(10) == 10
    branch.save(15)
    with pytest.warns(dg.DistgroupsWarning, match="step 20: .* rollback"):
        assert small(second).resume() == 15
    assert branch.save(30, 40).run.steps() == [30, 40]
    assert (files_in(first), small(first).resume(), len(list(second.glob("[!.]*")))) == (before, 20, 2)


def test_by_default_a_rollback_deletes_nothing(tmp_path):
    marked = small(tmp_path).save(10, 20, 30)
    before = set(files_in(tmp_path))
    marked.resume(10)
    marked.save(20, 30, 30)
    assert before < set(files_in(tmp_path))
    assert len(list(tmp_path.glob("*/manifest.json"))) == 6
    assert small(tmp_path).run.path() == marked.run.path(30)
    assert not any(name.startswith(Path(marked.run.path()).name) for name in before)


def test_a_spared_step_stays_across_a_restart_until_another_is_spared(tmp_path):
    marked = small(tmp_path, keep=1).save(1)
    marked.run.spare([1])
    marked.save(2, 3)
    restarted = small(tmp_path, keep=1)
    assert restarted.resume() == 3
    assert restarted.save(4).run.steps() == [1, 4]
    restarted.run.spare([4])
    assert restarted.save(5).run.steps() == [4, 5]


@pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning")
@pytest.mark.parametrize(("wanted", "taken"), [(None, 20), (10, 10)])
def test_a_spared_step_stays_after_a_fall_back_or_a_rollback(wanted, taken, tmp_path):
    marked = small(tmp_path, keep=3).save(10, 20)
    marked.run.spare([20])
    os.truncate(Path(marked.save(30).run.path(), "rank-00000.safetensors"), 100)
    restarted = small(tmp_path, keep=1)
    assert restarted.resume(wanted) == taken
    restarted.save(35)
    again = small(tmp_path, keep=1)
    assert again.resume() == 35
    assert again.save(45).run.steps() == [20, 45]


@pytest.mark.parametrize("scheme", ["", "local://"])
@pytest.mark.parametrize("inside", ["", "rank-00000.safetensors"])
def test_a_step_stays_while_a_link_in_the_folder_leads_to_it(scheme, inside, tmp_path):
    marked = small(f"{scheme}{tmp_path}", keep=1).save(10)
    (tmp_path / "best").symlink_to(Path(Path(marked.run.path()).name, inside))
    assert marked.save(20, 30).run.steps() == [10, 30]
    (tmp_path / "best").unlink()
    assert marked.save(40).run.steps() == [40]


@pytest.mark.parametrize(("is_rolled_back", "taken"), [(False, 20), (True, 10)])
def test_a_steps_first_copy_stands_in_for_a_damaged_second_unless_it_was_rolled_back(is_rolled_back, taken, tmp_path):
    marked = small(tmp_path).save(10, 20, 20)
    if is_rolled_back:
        marked.resume(10)
    os.truncate(Path(marked.save(20).run.path(), "rank-00000.safetensors"), 100)
    restarted = small(tmp_path, keep=2)
    with pytest.warns(dg.DistgroupsWarning, match="truncated"):
        assert restarted.resume() == taken
    assert restarted.save(25, 30).run.steps() == [25, 30]


@pytest.mark.slow
def test_with_room_for_two_a_restart_can_save_wherever_the_last_job_was_killed(tmp_path, monkeypatch):
    def used(folder):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    def die(number):
        if number >= moment:
            raise OSError("killed")

    def append(file, block, original=FlushedFile.append):
        if used(folder) + len(block) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        original(file, block)
        file._file.flush()

    small(tmp_path / "one").save(1)
    room, steps = 2.1 * used(tmp_path / "one"), []
    monkeypatch.setattr(FlushedFile, "append", append)
    for moment in itertools.count():
        folder = tmp_path / str(moment)
        killed = small(folder, keep=1).save(1)
        with our_warnings() as said, before_each_change("", die):
            try:
                killed.save(2)
            except dg.CheckpointError as error:
                said.append(str(error))
        if not said:
            break
        restarted = small(folder, keep=1)
        steps.append(restarted.resume())
        assert restarted.save(3).run.steps() == [3]
        assert len(files_in(folder)) == 2
    assert steps == sorted(steps)
    assert set(steps) == {1, 2}


@pytest.mark.parametrize("operation", ["list", "head", "get"])
@pytest.mark.parametrize("count", [1, 3, 1000])
def test_a_404_for_the_newest_step_is_retried_and_then_raised(operation, count, tmp_path, monkeypatch):
    small(tmp_path).save(1, 2)
    counter = itertools.count()

    def deny(its_operation, path):
        if its_operation == operation and "step-00000002" in path and next(counter) < count:
            raise FileNotFoundError(path)

    monkeypatch.setattr(urls, "_RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(ObjectStore, "before", deny)
    if count == 1000:
        with pytest.raises(dg.CheckpointError, match='keeps answering "not found"'):
            small(f"store://{tmp_path}").resume()
    else:
        assert small(f"store://{tmp_path}").resume() == 2


def test_a_step_that_is_listed_and_denied_to_every_request_is_not_taken_for_empty(tmp_path, monkeypatch):
    small(tmp_path).save(1, 2)

    def deny(operation, path):
        if "step-00000002" in path:
            raise FileNotFoundError(path)

    monkeypatch.setattr(ObjectStore, "before", deny)
    with pytest.raises(dg.CheckpointError, match="cannot be found"):
        small(f"store://{tmp_path}").resume()


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


# Each gets an empty root, and a step of another run to use.
COULD_BE_CHECKPOINTS = {
    "renamed": lambda root, step: step.rename(root / "best"),
    "a level down": lambda root, step: step.parent.rename(root / "model"),
    "half a copy": lambda root, step: (step.rename(root / step.name) / "manifest.json").unlink(),
    "rsync's": lambda root, step: touch(root / step.name / ".rank-00000.safetensors.Xa1b2c"),
    "an archive": lambda root, step: touch(root / f"{step.name}.tar"),
    "an archive without the id": lambda root, step: touch(root / "old" / "step-00000010.tar.gz"),
    "any archive in the root": lambda root, step: touch(root / "run.tar"),
    "a pickle": lambda root, step: touch(root / "old" / "ckpt.pkl"),
    "a step of unknown files": lambda root, step: touch(root / "step_10" / "x"),
    "a manifest alone": lambda root, step: (step.rename(root / "best") / "rank-00000.safetensors").unlink(),
    "Trainer's": lambda root, step: touch(root / "checkpoint-8" / "trainer_state.json"),
    "Lightning's": lambda root, step: touch(root / "lightning_logs" / "version_0" / "checkpoints" / "last.ckpt"),
    "DCP's": lambda root, step: touch(root / "__0_0.distcp"),
    "one step": lambda root, step: step.replace(root),
    "a dead link as the root": lambda root, step: (root.rmdir(), root.symlink_to(root.with_name("unmounted"))),
    "a dead link as a step": lambda root, step: (root / step.name).symlink_to("unmounted"),
    "a dead link as best": lambda root, step: (root / "best").symlink_to("unmounted"),
}


@pytest.mark.parametrize("case", COULD_BE_CHECKPOINTS)
def test_a_run_does_not_start_from_0_beside_what_could_be_a_checkpoint(case, tmp_path):
    (root := tmp_path / "root").mkdir()
    COULD_BE_CHECKPOINTS[case](root, Path(small(tmp_path / "other").save(20).run.path()))
    for scheme in [""] if "link" in case else ["", "store://"]:
        with pytest.raises(dg.CheckpointError):
            small(f"{scheme}{root}").resume()


def test_a_run_starts_from_0_in_silence_beside_logs_its_model_and_its_unfinished_saves(tmp_path):
    marked = small(tmp_path / "root")
    dg.save(marked.plan, marked.model, tmp_path / "root" / "model")
    for name in ("config.yaml", "data/train.bin", "runs/today/events.out.tfevents.1", "wandb/files/output.log"):
        touch(tmp_path / "root" / name)
    for name in ("samples/step_0/a.png", "train.pt.txt", "data/manifest.json", "data/0.tar", "code/.venv/lib/x.pth"):
        touch(tmp_path / "root" / name)
    (tmp_path / "root" / "latest.log").symlink_to("gone.log")
    for name in ("unfinished", "rank-00000.safetensors"):
        touch(tmp_path / "root" / f"step-00000005-{'a' * 12}" / name)
    (tmp_path / "root" / f"step-00000009-{'b' * 12}").mkdir()
    with our_warnings() as said:
        assert (marked.resume(), small(tmp_path / "not" / "made").resume(), small("memory://new").resume()) == (0, 0, 0)
        marked.save(1)
    assert (said, len(list(tmp_path.glob("root/step-*")))) == ([], 1)


def test_a_copy_that_has_kept_the_mark_of_a_save_in_flight_is_a_checkpoint(tmp_path):
    touch(Path(small(tmp_path).save(5).run.path(), "unfinished"))
    restarted = small(tmp_path, keep=2)
    assert restarted.resume() == 5
    assert restarted.save(6).run.steps() == [5, 6]


def test_a_relative_root_is_one_folder_after_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marked = small("run").save(1)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    marked.save(2)
    assert (small(tmp_path / "run").run.steps(), os.listdir()) == ([1, 2], [])


def test_a_step_of_the_released_version_is_resumed_and_pruned(tmp_path):
    root, model = shutil.copytree(RELEASED_RUN, tmp_path / "run"), sample_model()
    with our_warnings(), dg.Checkpoints(root, dg.Catalog.of(model), model, keep=2) as run:
        assert run.resume(strict=False) == 1
        run.save(2)
        run.wait()
        assert run.steps() == [1, 2]
        run.save(3)
    assert (run.steps(), len(files_in(root))) == ([2, 3], 4)


def test_the_requests_of_a_save_do_not_grow_with_the_steps_that_are_kept(tmp_path, monkeypatch):
    marked, requests, counts = small(f"store://{tmp_path}"), [], []
    monkeypatch.setattr(ObjectStore, "before", lambda *request: requests.append(request))
    for step in range(1, 13):
        requests.clear()
        marked.save(step)
        counts.append(len(requests))
    assert len(set(counts[2:])) == 1


def with_a_storage_that_flips_a_bit(folder):
    marked = Marked(folder, jobs.fsdp2(models.tiny()), keep=1).save(1)
    assert marked.model.embed.weight.to_local().shape[0] < models.VOCABULARY
    finish = FlushedFile.finish
    for key in ("weights/embed.weight", "optimizer/norm.bias/exp_avg", "own/the random state"):

        def finish_badly(file, key=key):
            finish(file)
            if "rank-00001" in file._file.name:
                flip_byte_of(Path(file._file.name), key)

        FlushedFile.finish = finish_badly
        with pytest.raises(dg.CheckpointError, match="did not read back"):
            marked.save(2)
    FlushedFile.finish = finish
    return marked.run.steps(), marked.resume(), marked.save(3).run.steps()


def test_keep_1_reads_the_new_step_back_before_the_old_one_goes(tmp_path):
    assert ranks.same(ranks.run(2, with_a_storage_that_flips_a_bit, tmp_path)) == ([1], 1, [3])


def extra_and_bytes_read(folder):
    extra = newest_extra(storage_at(f"store://{folder}"), open_ranks("resume", None, None))
    return extra, ObjectStore.bytes_read


def save_sharded(folder):
    """Each file is longer than the gap that a request reads past."""
    Marked(folder, jobs.fsdp2(nn.Sequential(nn.Linear(600, 600, bias=False)))).save(1, 2)


def test_the_ranks_share_the_reading_that_finds_the_newest_sound_extra(tmp_path):
    ranks.run(2, save_sharded, tmp_path)
    size = file_of(tmp_path, 2).stat().st_size
    for extra, count in ranks.run(2, extra_and_bytes_read, tmp_path):
        assert (extra, count) == ({"step": 2}, pytest.approx(size, rel=0.1))
    flip_byte_of(file_of(tmp_path, 2, "rank-00001.safetensors"), "optimizer/0.weight/exp_avg")
    with pytest.warns(dg.DistgroupsWarning, match="Step 1 is taken"):
        assert extra_and_bytes_read(tmp_path)[0] == {"step": 1}


@pytest.mark.parametrize("damage", DAMAGES)
def test_without_a_model_each_damage_is_found_that_a_resume_finds(damage, tmp_path):
    Marked(tmp_path).save(1, 3)
    DAMAGES[damage](file_of(tmp_path, 3))
    with pytest.warns(dg.DistgroupsWarning, match="Step 1 is taken"):
        assert extra_and_bytes_read(tmp_path)[0] == {"step": 1}


def save_and_destroy(folder):
    marked = Marked(folder, jobs.fsdp2(models.tiny()), keep=1)
    marked.mark(1)
    marked.run.save(1)
    dist.destroy_process_group()
    marked.run.wait()


@ranks.on_both_stores
def test_a_save_outlasts_the_process_group(tmp_path):
    ranks.run(2, save_and_destroy, tmp_path, env=ALONE)
    with pytest.warns(dg.DistgroupsWarning, match="saved by 2 ranks"):
        assert Marked(tmp_path).resume() == 1


LAST_LINE = """
import sys, torch, distgroups as dg
from tests.support.storages import ObjectStore
ObjectStore.before = lambda operation, path: 1 / 0 if "rank-" in path else None
model = torch.nn.Linear(4096, 4096)
dg.Checkpoints("store://" + sys.argv[1] + "/failing", dg.Catalog.of(model), model).save(1)
dg.Checkpoints(sys.argv[1] + "/sound", dg.Catalog.of(model), model).save(1)
"""


@pytest.mark.slow
def test_a_save_in_a_programs_last_line_finishes_and_its_failure_is_the_programs(tmp_path):
    command = [sys.executable, "-c", LAST_LINE, tmp_path]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=180)
    assert (ended.returncode, ended.stderr.count("The last save has failed")) == (1, 1)
    assert small(tmp_path / "sound").run.steps() == [1]


def two_groups(root, has_second=True, **given):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW([model.weight])
    if has_second:
        optimizer.add_param_group({"params": [model.bias]})
    arguments = {"optimizer": optimizer, "scheduler": None, "state": {"it": Holder(1), "ema": nn.PReLU()}} | given
    if arguments["scheduler"] is True:
        arguments["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return model, optimizer, dg.Checkpoints(root, dg.Catalog.of(model), model, **arguments)


@pytest.mark.parametrize(
    ("saved", "resumed", "message"),
    [
        ({}, {"optimizer": None}, "pass optimizer="),
        ({"scheduler": True}, {}, "pass scheduler="),
        ({}, {"has_second": False}, "the optimizer's of bias"),
        ({}, {"state": {"ema": nn.PReLU()}}, r"state\['it'\]"),
        ({}, {"state": {"it": Holder()}}, r"state\['ema'\]"),
    ],
)
def test_dropping_saved_state_raises_before_anything_changes_unless_strict_is_false(saved, resumed, message, tmp_path):
    trained, optimizer, run = two_groups(tmp_path, **saved)
    trained(torch.ones(2)).sum().backward()
    optimizer.step()
    with run:
        run.save(1)
    model, _, run = two_groups(tmp_path, **resumed)
    before = model.weight.clone()
    with pytest.raises(dg.CheckpointError, match=f"(?s){message}.*strict=False"):
        run.resume()
    assert torch.equal(model.weight, before)
    with our_warnings() as said:
        assert run.resume(strict=False) == 1
    assert torch.equal(model.weight, trained.weight)
    assert any("is dropped" in one for one in said)


@pytest.mark.filterwarnings("ignore:Options differ")
@pytest.mark.parametrize(("winner", "lr"), [("checkpoint", 1e-3), ("optimizer", 0.5)])
def test_options_chooses_whose_rate_wins(winner, lr, tmp_path):
    with two_groups(tmp_path)[2] as run:
        run.save(1)
    _, optimizer, run = two_groups(tmp_path)
    optimizer.param_groups[0]["lr"] = 0.5
    run.resume(options=winner)
    assert optimizer.param_groups[0]["lr"] == lr


def test_a_signalled_save_stores_its_extra_even_if_the_step_was_just_saved(tmp_path):
    with small(tmp_path, signals=signal.SIGUSR1).save(3).run as run:
        signal.raise_signal(signal.SIGUSR1)
        assert run.save_if_signalled(3, {"epoch": 7})
    restarted = small(tmp_path)
    assert (restarted.resume(), restarted.run.extra) == (3, {"epoch": 7, "step": 3})


def test_an_object_whose_state_was_empty_may_be_left_out(tmp_path):
    stateless = Holder()
    stateless.state_dict = dict
    with two_groups(tmp_path, state={"callback": stateless})[2] as run:
        run.save(1)
    assert two_groups(tmp_path, state={})[2].resume() == 1
