"""Nothing is lost: not to a killed rank, a full disk, an absent rank, or a folder with other things in it."""

import errno
import itertools
import os
import shutil
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import distgroups as dg
from distgroups.checkpoint.saving import file_writer
from tests.support import models, ranks
from tests.support.jobs import Job

ONE_FILE, MANY_FILES = 10**9, 3000
ALONE = {"RANKS_LEAVE_ALONE": "1"}


def save_seed(seed, folder, limit=ONE_FILE):
    model = models.tiny(seed)
    plan = models.plan_of(model)
    dg.save(plan, model, folder, models.adamw(plan.groups(model)), extra={"seed": seed}, max_file_bytes=limit)


def seed_in(folder):
    """Which save the folder holds. It must be whole: weights, optimizer and extra from the same one."""
    model = models.tiny(seed=9)
    plan = models.plan_of(model)
    seed = dg.load(plan, model, folder, models.adamw(plan.groups(model))).extra["seed"]
    assert dg.digest(plan, model, version=2) == dg.digest(plan, models.tiny(seed), version=2)
    return seed


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if ".distgroups-" not in path.name)


def killed(folder, limit, victim, calls):
    """Kill a rank just before its nth operation on the file system."""
    job, counter = Job("fsdp2", make=lambda: models.tiny(seed=1)), itertools.count()

    def deadly(function):
        def wrapper(*args, **kwargs):
            if next(counter) == calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return wrapper

    if dist.get_rank() == victim:
        for name in ("fsync", "replace", "unlink", "rmdir", "mkdir"):
            setattr(os, name, deadly(getattr(os, name)))
    dist.barrier()
    try:
        dg.save(job.plan, job.model, folder, job.optimizer, extra={"seed": 1}, max_file_bytes=limit, timeout=1)
    except dg.RankError as error:
        return error.ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "victim", "store"),
    [
        (ONE_FILE, ONE_FILE, 0, "tcp"),
        (ONE_FILE, MANY_FILES, 0, "tcp"),
        (MANY_FILES, ONE_FILE, 0, "tcp"),
        (MANY_FILES, MANY_FILES, 0, "tcp"),
        (None, MANY_FILES, 0, "tcp"),
        (MANY_FILES, MANY_FILES, 1, "tcp"),
        # The store decides only how a death is noticed. A file outlives rank 0, so each death takes the timeout.
        (ONE_FILE, ONE_FILE, 0, "file"),
        (MANY_FILES, MANY_FILES, 1, "file"),
    ],
)
def test_a_rank_killed_at_any_point_leaves_one_whole_checkpoint(old, new, victim, store, tmp_path):
    seeds = []
    for calls in itertools.count():
        folder = tmp_path / str(calls)
        if old:
            save_seed(0, folder, old)
        results = ranks.run(2, killed, folder, new, victim, calls, may_die=[victim], env=ALONE, store=store)
        if results[victim] != ranks.DIED:
            break
        assert results[1 - victim] == (victim,)
        try:
            seeds.append(seed_in(folder))
        except dg.CheckpointError:
            assert old is None
            seeds.append(0)
        save_seed(2, folder)  # and the next save clears up
        assert len(listing(folder)) == 3, listing(folder)
    assert seeds == sorted(seeds)
    assert set(seeds) == ({0, 1} if victim == 0 else {0})


def failing(folder, fault):
    job = Job("fsdp2", make=lambda: models.tiny(seed=1))

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if dist.get_rank() == 1 and fault == "No space left":
        os.fsync = full
    elif dist.get_rank() == 1 and fault == "did not read back":
        file_writer.host_memory = lambda data: bytes(data.nbytes)
    os.chdir(folder.parent if fault != "all nodes share" or dist.get_rank() == 0 else folder.parent / "elsewhere")
    with pytest.raises(dg.CheckpointError) as caught:
        dg.save(job.plan, job.model, folder.name, job.optimizer, max_file_bytes=MANY_FILES)
    return str(caught.value)


@ranks.on_both_stores
@pytest.mark.parametrize("fault", ["No space left", "did not read back", "all nodes share"])
def test_a_failing_file_system_is_one_error_and_the_old_checkpoint_stays(fault, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    save_seed(0, folder := tmp_path / "checkpoint")
    before = listing(folder)
    assert fault in ranks.same(ranks.run(2, failing, folder, fault))
    assert (seed_in(folder), listing(folder)) == (0, before)


def rank_0_alone(folder):
    job, message = Job("zero3"), None
    if dist.get_rank() == 0:
        with pytest.raises(dg.RankError) as caught:
            dg.save(job.catalog, job.model, folder, timeout=1)
        message = str(caught.value)
        assert not folder.exists()
    dist.barrier()
    with pytest.raises(dg.RankError, match="different arguments"):
        dg.save(job.catalog, job.model, folder / str(dist.get_rank()))
    dg.save(job.catalog, job.model, folder)
    return message


@ranks.on_both_stores
def test_saving_on_rank_0_alone_names_the_others_and_the_job_can_go_on(tmp_path):
    assert "ranks 1-2 did not reach distgroups.save" in ranks.run(3, rank_0_alone, tmp_path / "new")[0]
    assert (tmp_path / "new" / "model.safetensors").exists()


def drifted(folder):
    job = Job("ddp")
    job.module.norm.bias.data += dist.get_rank()
    with warnings.catch_warnings(record=True) as caught:
        dg.save(job.catalog, job.model, folder)
    return [str(warning.message) for warning in caught if warning.category is dg.DistgroupsWarning]


@ranks.on_both_stores
def test_replicas_that_differ_are_saved_with_a_warning(tmp_path):
    (said,), unsaid = ranks.run(2, drifted, tmp_path)
    assert "lowest rank's" in said
    assert unsaid == []


def test_files_that_it_did_not_write_stay(tmp_path):
    save_seed(0, tmp_path, MANY_FILES)
    theirs = [tmp_path / "tokenizer.json", tmp_path / "best.safetensors", next(tmp_path.glob("distgroups-*")) / "notes"]
    for path in theirs:
        shutil.copy(next(tmp_path.glob("model-00001*")), path)
    for seed, limit in enumerate([MANY_FILES, ONE_FILE, MANY_FILES], 1):
        save_seed(seed, tmp_path, limit)
        assert seed_in(tmp_path) == seed
    assert all(path.exists() for path in theirs)
    assert len(list(tmp_path.glob("model-*"))) == len(list(tmp_path.glob("model-*-of-00003*"))) == 3


def test_someone_elses_weights_are_not_replaced(tmp_path):
    save_file({"theirs": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(dg.CheckpointError, match="will not be replaced"):
        save_seed(0, tmp_path)
    assert listing(tmp_path) == ["model.safetensors"]


def test_its_own_config_is_replaced_and_an_edited_one_is_kept(tmp_path):
    for layers in (1, 2):
        model = models.llama(num_hidden_layers=layers)
        dg.save(dg.Catalog.of(model), model, tmp_path)
        assert f'"num_hidden_layers": {layers}' in (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text("{}")
    with pytest.warns(dg.DistgroupsWarning, match="left as it is"):
        dg.save(dg.Catalog.of(model), model, tmp_path)
    assert (tmp_path / "config.json").read_text() == "{}"


def test_a_partial_save_takes_away_the_config_of_the_whole_one(tmp_path):
    model = models.llama()
    for trainable_only in (False, True):
        dg.save(dg.Catalog.of(model), model, tmp_path, trainable_only=trainable_only)
        assert (tmp_path / "config.json").exists() != trainable_only


def test_extra_state_that_needs_pickle_is_not_dropped_in_silence(tmp_path):
    model = type("Counting", (torch.nn.PReLU,), {"get_extra_state": lambda self: object()})()
    with pytest.raises(dg.CheckpointError, match="get_extra_state"):
        dg.save(dg.Catalog.of(model), model, tmp_path)


def stages_in_turn(folder):
    groups, model = [dist.new_group([0]), dist.new_group([1])], models.tiny()
    if dist.get_rank() == 0:
        dg.save(dg.Catalog.of(model), model, folder, layout=dg.Layout(group=groups[0]))
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(dg.CheckpointError) as caught:
            dg.save(dg.Catalog.of(model), model, folder, layout=dg.Layout(group=groups[1]))
        return str(caught.value)


@ranks.on_both_stores
def test_one_pipeline_stage_does_not_replace_anothers_save(tmp_path):
    assert "its own folder" in ranks.run(2, stages_in_turn, tmp_path)[1]


@pytest.mark.parametrize("extra", [{"a": torch.ones(5000)}, {"a": object()}, [1]])
def test_extra_data_that_would_not_come_back_is_refused(extra, tmp_path):
    model = models.tiny()
    with pytest.raises(dg.CheckpointError, match="extra "):
        dg.save(dg.Catalog.of(model), model, tmp_path, extra=extra)


def warnings_as_errors(folder):
    job, said = Job("ddp"), []
    warnings.simplefilter("error", dg.DistgroupsWarning)
    for extra in ({"pos": dist.get_rank()}, None):
        job.module.norm.bias.data += dist.get_rank()
        with pytest.raises(dg.RankError) as caught:
            dg.save(job.catalog, job.model, folder, extra=extra, timeout=20)
        said.append(str(caught.value))
    return said


def test_a_warning_that_is_set_to_raise_does_so_on_every_rank(tmp_path):
    first, second = ranks.same(ranks.run(2, warnings_as_errors, tmp_path))
    assert "extra differs" in first
    assert "lowest rank's" in second
