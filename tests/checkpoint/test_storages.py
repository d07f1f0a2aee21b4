"""`save`, `load`, `Checkpoints` and the commands on S3, on an object store that fails, and on a forgetful NFS."""

import itertools
import os
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers
from torch import nn

import distgroups as dg
from distgroups.checkpoint.storage import local
from tests.checkpoint.test_run_faults import die_at
from tests.checkpoint.test_saving import ALONE, MANY_FILES, save_seed, seed_in
from tests.support import jobs, models, ranks
from tests.support.runs import Marked
from tests.support.storages import ObjectStore, files_in, use_s3


def three_steps_through_s3(backend, endpoint, bucket):
    use_s3(endpoint)
    job = jobs.Job(backend)
    with dg.Checkpoints(f"{bucket}/run", job.plan, job.model, job.optimizer, keep=2) as run:
        job.steps = run.resume()
        for _ in range(3):
            run.save(job.train(1).steps)
    dg.save(job.plan, job.model, f"{bucket}/model", max_file_bytes=MANY_FILES)
    return job.weights()


@pytest.mark.slow
def test_a_run_moves_from_zero3_to_fsdp2_through_s3(s3_endpoint, bucket, cli):
    ranks.run(3, three_steps_through_s3, "zero3", s3_endpoint, bucket)
    weights = ranks.run(2, three_steps_through_s3, "fsdp2", s3_endpoint, bucket)[0]
    assert models.distance(weights, models.reference(steps=6)) < 5e-6
    run, s3 = Marked(f"{bucket}/run").run, use_s3(s3_endpoint)
    assert run.steps() == [5, 6]
    assert len(s3.find(f"{bucket}/run")) == 2 * 3 + 1  # and the claim
    assert len(s3.find(f"{bucket}/model")) == 5
    assert cli("diff", f"{bucket}/run", f"{bucket}/model")[0] == cli("digest", run.path(5), "--version", 2)[0] == 0
    assert cli("diff", run.path(5), f"{bucket}/model")[0] == 1


def test_from_pretrained_opens_a_copy_of_what_was_saved_to_s3(s3_endpoint, bucket, tmp_path):
    for seed in (0, 1):
        model = models.llama(seed)
        dg.save(dg.Catalog.of(model), model, f"{bucket}/model")
    use_s3(s3_endpoint).get(f"{bucket}/model", str(tmp_path / "copy"), recursive=True)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    assert models.distance(opened.state_dict(), model.state_dict()) == 0


@pytest.mark.slow
def test_an_upload_in_parts_appears_whole_or_leaves_nothing(s3_endpoint, bucket, monkeypatch):
    s3, model = use_s3(s3_endpoint), nn.Linear(1024, 3000, bias=False)
    monkeypatch.setattr(s3, "default_block_size", 5 << 20)  # the smallest part that S3 takes
    run = dg.Checkpoints(bucket, dg.Catalog.of(model), model, keep=1)
    run.save(1)
    run.wait()
    call_s3, files = s3.call_s3, s3.find(bucket)
    for failing in ("upload_part", "complete_multipart_upload"):

        def fail(method, *args, failing=failing, **kwargs):
            if method == failing and kwargs.get("PartNumber") != 1:
                raise PermissionError("the keys have expired")
            return call_s3(method, *args, **kwargs)

        monkeypatch.setattr(s3, "call_s3", fail)
        run.save(2)
        with pytest.raises(dg.CheckpointError, match="the keys have expired"):
            run.wait()
        assert s3.find(bucket) == files
        assert not s3.list_multipart_uploads(bucket.removeprefix("s3://"))
    assert dg.digest(dg.Catalog.of(model), bucket, version=2) == dg.digest(dg.Catalog.of(model), model, version=2)


def test_a_misspelt_bucket_is_not_made(s3_endpoint, bucket):
    for save in (lambda url: save_seed(0, url), lambda url: Marked(url).save(1)):
        with pytest.raises(dg.CheckpointError, match=r"(?i)bucket"):
            save(f"{bucket}-misspelt/folder")
    with pytest.raises(dg.CheckpointError, match="no bucket"):
        Marked(f"{bucket}-misspelt/folder").resume()
    assert Marked(f"{bucket}/folder").resume() == 0
    assert not use_s3(s3_endpoint).exists(f"{bucket}-misspelt")


def killed_in_save(folder, operations):
    dist.barrier()
    dist.destroy_process_group()
    die = die_at(operations)
    ObjectStore.before = lambda operation, path: die() if operation in ("put", "delete") else None
    if os.environ["RANK"] == "0":
        save_seed(1, f"store://{folder}", MANY_FILES)


@pytest.mark.slow
def test_without_rename_a_save_killed_at_any_write_leaves_one_whole_checkpoint(tmp_path):
    seeds = []
    for operations in itertools.count():
        folder = tmp_path / str(operations)
        save_seed(0, f"store://{folder}", MANY_FILES)
        if ranks.run(2, killed_in_save, folder, operations, may_die=[0], env=ALONE)[0] != ranks.DIED:
            break
        seeds.append(seed_in(f"store://{folder}"))
        for _ in range(2):  # the first spares a save that was about to switch
            save_seed(2, f"store://{folder}")
        assert len(files_in(folder)) == 3
    assert seeds == sorted(seeds)
    assert set(seeds) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refused", "partial"])
def test_a_save_that_fails_at_any_request_leaves_one_whole_checkpoint(fault, tmp_path, monkeypatch):
    seeds = []
    for requests in itertools.count():
        save_seed(0, url := f"store://{tmp_path}/{requests}")
        counter = itertools.count()

        def strike(operation, path, counter=counter, requests=requests):
            is_struck = fault == "refused" or operation == "put"
            if is_struck and next(counter) == requests:
                if fault == "partial":
                    return 10
                raise PermissionError("403 Forbidden")

        with monkeypatch.context() as patch:
            patch.setattr(ObjectStore, "before", strike)
            try:
                save_seed(1, url)
                has_switched = True
            except dg.CheckpointError as error:
                has_switched = "has replaced the old one" in str(error)
        if next(counter) <= requests:
            break
        seeds.append(seed_in(url))
        assert seeds[-1] == has_switched, requests
    assert set(seeds) == {0, 1}


def bytes_read(folder):
    model = jobs.fsdp2(nn.Sequential(nn.Linear(300, 900, bias=False)))
    catalog = dg.Catalog.of(model)
    dg.save(catalog, model, f"{folder}/model")
    with dg.Checkpoints(f"{folder}/run", catalog, model) as run:
        run.save(1)
    counts = []
    for read in (run.resume, lambda: dg.load(catalog, model, f"{folder}/model")):
        ObjectStore.bytes_read = 0
        read()
        counts.append(ObjectStore.bytes_read)
    return counts


def test_a_rank_reads_only_its_own_ranges(tmp_path):
    own_bytes = 300 * 300 * 4
    for counts in ranks.run(3, bytes_read, f"store://{tmp_path}"):  # a load checks them, and reads them again
        assert counts == pytest.approx([own_bytes, 2 * own_bytes], abs=50_000)


def writers(folder):
    """The files that this rank opens to write."""
    opened = set()

    def note(event, arguments):
        if event == "open" and str(folder) in str(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.add(str(arguments[0]))

    sys.addaudithook(note)
    job = jobs.Job("zero3").train(1)
    dg.save(job.plan, job.model, folder / "model", job.optimizer, max_file_bytes=MANY_FILES)
    with dg.Checkpoints(folder / "run", job.plan, job.model, job.optimizer) as run:
        run.save(1)
    return opened


def test_no_file_has_two_writers(tmp_path):
    opened = ranks.run(3, writers, tmp_path)
    assert min(map(len, opened)) > 2
    assert sum(map(len, opened)) == len(set.union(*opened))


def test_a_name_that_nfs_remembers_as_missing_is_waited_for(tmp_path, monkeypatch):
    """A lookup fails for a while although a listing has the name, as after another node has made the file."""
    Marked(tmp_path).save(1)
    forgotten_at = {}

    def forgetful(look_up):
        def wrapper(path, *args, **kwargs):
            is_new = isinstance(path, str | os.PathLike) and "step-" in os.path.basename(path)
            if is_new and time.monotonic() < forgotten_at.setdefault(str(path), time.monotonic() + 0.3):
                raise FileNotFoundError(path)
            return look_up(path, *args, **kwargs)

        return wrapper

    for name in ("lstat", "stat", "scandir"):
        monkeypatch.setattr(os, name, forgetful(getattr(os, name)))
    assert Marked(tmp_path).resume() == 1
    assert forgotten_at
    forgotten_at.clear()
    monkeypatch.setattr(Path, "stat", forgetful(Path.stat))  # Python 3.10's keeps the `os.stat` that it first saw
    monkeypatch.setattr(local, "_wait_if_listed", lambda path: None)  # without the wait, the fault does strike
    with pytest.raises(dg.CheckpointError, match="Cannot read"):
        Marked(tmp_path).run.steps()
