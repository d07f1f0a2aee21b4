"""Saving, on stand-ins for what Azure, R2, Google's zonal buckets, NFS, mountpoint-s3 and Cray's DVS do."""

import builtins
import errno
import fcntl
import io
import itertools
import os
import signal
import threading
import weakref
from pathlib import Path

import fsspec
import pytest
import torch.distributed as dist
from fsspec.spec import AbstractBufferedFile
from torch import nn

import distgroups as dg
from distgroups.checkpoint.format.run_manifest import RunManifest
from distgroups.checkpoint.storage import local, uploads
from distgroups.checkpoint.storage.locations import storage_at
from tests.checkpoint.test_takeover import TWO_FILES, save_value, value_in
from tests.support import jobs, ranks
from tests.support.operations import without_flushes  # noqa: F401
from tests.support.runs import Marked
from tests.support.storages import ObjectStore, files_in, use_s3

pytestmark = pytest.mark.usefixtures("without_flushes")
MIB = 1 << 20


def small(root, **options):
    return Marked(root, nn.PReLU(), **options)


def test_a_listing_that_the_file_system_keeps_hides_no_new_file(tmp_path):
    for value in range(3):
        save_value(value, f"store://{tmp_path}", TWO_FILES)
        assert value_in(f"store://{tmp_path}") == value
    storage = storage_at(f"store://{tmp_path}")
    assert "new" not in storage.list_files()
    (tmp_path / "new").touch()  # as another rank would
    assert storage.exists("new")


def test_on_s3_no_thread_can_leave_a_listing_for_another(s3_endpoint, bucket):
    storage = storage_at(bucket)
    storage.write_bytes("file", b"")
    assert storage.list_files() == {"file": 0}
    assert not storage._file_system.dircache


@pytest.fixture
def s3_calls(s3_endpoint, bucket, monkeypatch):
    """Each call's method and arguments. `answers` may hold a function to run in place of a method."""
    s3 = use_s3(s3_endpoint)
    calls, call_s3 = type("Calls", (list,), {"answers": {}})(), s3._call_s3

    async def record(method, *args, **kwargs):
        calls.append((method, kwargs))
        return calls.answers[method]() if method in calls.answers else await call_s3(method, *args, **kwargs)

    monkeypatch.setattr(s3, "_call_s3", record)
    monkeypatch.setattr(s3, "call_s3", fsspec.asyn.sync_wrapper(record, obj=s3))
    return calls


def test_an_old_steps_files_go_in_one_request(s3_endpoint, bucket, s3_calls):
    marked, s3 = small(bucket, keep=1).save(1), use_s3(s3_endpoint)
    s3.pipe({f"{marked.run.path()}/rank-{number:05d}.safetensors": b"" for number in range(1, 20)})
    s3_calls.clear()
    marked.save(2)
    assert [len(call["Delete"]["Objects"]) for method, call in s3_calls if method == "delete_objects"] == [20]
    assert not [call for method, call in s3_calls if method == "delete_object" and "rank-" in call["Key"]]
    assert len(s3.find(bucket)) == 3  # with the claim


def test_a_removal_in_bulk_takes_no_name_for_a_pattern_and_hides_no_failure(s3_endpoint, bucket, s3_calls):
    def deny():
        raise PermissionError("Access Denied")

    s3, names = use_s3(s3_endpoint), list("abcd")
    s3.pipe({f"{bucket}/{folder}/{name}": b"" for folder in ("run[1]", "run1") for name in names})
    storage_at(f"{bucket}/run[1]").remove(names)
    other = storage_at(f"{bucket}/run1")
    assert (storage_at(bucket).list_folders(), list(other.list_files())) == (["run1"], names)
    s3_calls.answers.update(delete_objects=lambda: {"Errors": [{"Code": "AccessDenied"}]}, delete_object=deny)
    with pytest.raises(PermissionError):
        other.remove(names)
    s3_calls.answers = {"delete_objects": deny}  # as a store does that has no such request
    other.remove(names)
    assert s3.find(bucket) == []


class AzureStore(ObjectStore):
    """As in adlfs, `rm` deletes all at once, but by default it first asks for each path in turn."""

    protocol = ("azure", "abfs")
    async_impl = True

    def rm(self, path, expand_path=True):
        for one in path if expand_path else ():
            self.info(one)
        ObjectStore.before("delete all", path)
        for one in path:
            os.unlink(one)


def test_on_azure_a_removal_waits_for_no_request_for_each_file(tmp_path, monkeypatch):
    fsspec.register_implementation("azure", AzureStore, clobber=True)
    names, requests = list("abcdef"), []
    for name in names:
        (tmp_path / name).touch()
    monkeypatch.setattr(ObjectStore, "before", lambda operation, path: requests.append(operation))
    storage_at(f"azure://{tmp_path}").remove(names)
    assert (requests, files_in(tmp_path)) == (["delete all", "list"], [])


@pytest.mark.parametrize(("max_parts", "expected"), [(10_000, [5, 5, 5]), (3, [6, 6])])
def test_an_uploads_parts_are_equal_and_few_enough(max_parts, expected, s3_endpoint, bucket, s3_calls, monkeypatch):
    monkeypatch.setattr(use_s3(s3_endpoint), "default_block_size", 5 * MIB)  # as in s3fs 2024.6
    monkeypatch.setattr(uploads, "_MAX_PARTS", max_parts)
    model = nn.Sequential(nn.Linear(1000, 1500, bias=False), nn.Linear(1000, 2600, bias=False))
    with dg.Checkpoints(bucket, dg.Catalog.of(model), model, keep=1) as run:  # so it is read back
        run.save(1)
    *sizes, last = [len(call["Body"]) / MIB for method, call in s3_calls if method == "upload_part"]
    assert sizes == expected
    assert last < sizes[0]


class ZonalStore(ObjectStore):
    """As in gcsfs, an object stays open unless `open` is told otherwise, and then has no size yet."""

    protocol = ("zonal", "gcs")

    def _open(self, path, mode="rb", finalize_on_close=False, **kwargs):
        return super()._open(path, mode) if finalize_on_close else _Unfinalized(self, path, mode)


class _Unfinalized(AbstractBufferedFile):
    def _upload_chunk(self, final=False):
        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        Path(self.path).touch()


def test_a_zonal_buckets_objects_are_finalized(tmp_path):
    fsspec.register_implementation("zonal", ZonalStore, clobber=True)
    assert small(f"zonal://{tmp_path}/run").save(1).resume() == 1
    save_value(1, f"zonal://{tmp_path}/model", TWO_FILES)
    assert value_in(tmp_path / "model") == 1


def test_a_size_that_nfs_has_cached_during_a_save_costs_no_checkpoint(tmp_path, monkeypatch):
    """A file's first `stat` is kept until the file is opened. Here `steps()` has seen each one half written."""
    size_of, open_file, opened = local._size_of, local.LocalFile, set()

    def cached_size(entry):
        return size_of(entry) // (2 if "rank-" in entry.name and entry.path not in opened else 1)

    monkeypatch.setattr(local, "_size_of", cached_size)
    monkeypatch.setattr(local, "LocalFile", lambda path: (opened.add(str(path)), open_file(path))[1])
    marked = small(tmp_path, keep=2).save(1, 2, 3)
    opened.clear()
    assert marked.run.steps() == [2, 3]
    os.truncate(Path(marked.run.path(), "rank-00000.safetensors"), 100)
    assert marked.run.steps() == [2]


@pytest.mark.parametrize("can_rename", [False, True])  # it can in a directory bucket
def test_a_mounted_bucket_is_refused_before_anything_changes(can_rename, tmp_path, monkeypatch):
    """As in mountpoint-s3, `fsync` completes the upload, a later write is EIO, and a rename is ENOSYS."""
    small(tmp_path / "run").save(1)
    save_value(0, tmp_path / "model", TWO_FILES)
    before, completed, open_file = set(tmp_path.rglob("*")), set(), open

    class Upload(io.FileIO):
        def write(self, data):
            if self.fileno() in completed:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return super().write(data)

    def open_upload(path, mode="r", *args, **kwargs):
        if mode != "xb":
            return open_file(path, mode, *args, **kwargs)
        upload = Upload(path, "x")
        completed.discard(upload.fileno())
        return upload

    def refuse(*paths):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(builtins, "open", open_upload)
    monkeypatch.setattr(os, "fsync", completed.add)
    if not can_rename:
        monkeypatch.setattr(os, "replace", refuse)
    for save in (lambda: small(tmp_path / "run").run.save(2), lambda: save_value(1, tmp_path / "model", TWO_FILES)):
        with pytest.raises(dg.CheckpointError, match="mounted bucket, pass the bucket's URL"):
            save()
    assert set(tmp_path.rglob("*")) == before
    assert (small(tmp_path / "run").resume(), value_in(tmp_path / "model")) == (1, 0)


def test_saves_need_no_lock(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(524, "Unknown error 524")  # the kernel's own ENOTSUPP, which Cray's DVS lets out

    for name in ("flock", "lockf"):
        monkeypatch.setattr(fcntl, name, refuse)
    for value in (1, 2):
        save_value(value, tmp_path / "model", TWO_FILES)
    assert (small(tmp_path / "run", keep=1).save(1, 2).resume(), value_in(tmp_path / "model")) == (2, 2)


def signalled_while_deleting(marked, folder, deleter=True, is_full=lambda: False):
    """Step 1 has 30 more files, and the signal comes as the first is deleted. Returns the changes from then on."""
    changes, is_deleting = [], threading.Event()
    for number in range(10, 40):
        (next(folder.glob("step-00000001-*")) / f"rank-{number:05d}.safetensors").touch()

    def before(operation, path):
        if operation == "delete" and "rank-" in path and deleter and not is_deleting.is_set():
            is_deleting.set()
            assert marked.run._retention._hurry.wait(20)
        elif operation in ("put", "delete") and is_deleting.is_set():
            changes.append((operation, Path(path).parent.name[:13], Path(path).name))
        if operation == "put" and "rank-" in path and is_deleting.is_set() and is_full():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, marked.run as run:
        patch.setattr(ObjectStore, "before", before)
        marked.mark(2)
        run.save(2)
        assert not deleter or is_deleting.wait(20)
        if dist.is_initialized():
            dist.barrier()
        marked.mark(3)
        signal.raise_signal(signal.SIGUSR1)
        assert run.save_if_signalled(3)
    assert marked.resume() == 3
    assert {path.parent.name[:13] for path in folder.glob("step-*/*")} == {"step-00000003"}
    return changes


@pytest.mark.parametrize("needs_room", [False, True])
def test_a_signalled_save_waits_for_no_deletion_unless_it_needs_the_room(needs_room, tmp_path):
    marked = small(f"store://{tmp_path}", keep=1, signals=signal.SIGUSR1).save(1)
    changes = signalled_while_deleting(marked, tmp_path, is_full=lambda: needs_room and any(tmp_path.glob("*/*39.s*")))
    ahead = changes[: changes.index(("put", "step-00000003", "manifest.json"))]
    assert sum(step == "step-00000001" and "rank-" in name for _, step, name in ahead) == (30 if needs_room else 0)
    assert not [change for change in ahead if change[1] == "step-00000002"]


def signalled_on_own_disks(folder):
    own = folder / str(dist.get_rank())
    marked = Marked(f"store://{own}", jobs.fsdp2(nn.Sequential(nn.Linear(4, 4))), keep=1, signals=signal.SIGUSR1)
    assert marked.model[0].weight.to_local().shape[0] == 2
    return signalled_while_deleting(marked.save(1), own, deleter=dist.get_rank() == 1)


def test_a_deletion_that_a_signal_stops_on_one_node_is_made_up_for_on_all(tmp_path):
    changes = ranks.run(2, signalled_on_own_disks, tmp_path)[1]
    assert changes[0][:2] == ("put", "step-00000003")
    assert len(files_in(tmp_path)) == 4


def test_a_signal_at_the_step_in_flight_lets_that_save_finish_its_deleting(tmp_path):
    with small(tmp_path, keep=1, signals=signal.SIGUSR1).save(1).run as run:
        run.save(2)
        signal.raise_signal(signal.SIGUSR1)
        assert run.save_if_signalled(2)
    assert len(files_in(tmp_path)) == 2


def test_a_saves_requests_grow_only_once_keep_is_reached_and_then_in_proportion(tmp_path, monkeypatch):
    requests, counts = [], {}
    monkeypatch.setattr(ObjectStore, "before", lambda operation, path: requests.append(operation))
    for keep in (4, 8, 16):
        marked = small(f"store://{tmp_path}/{keep}", keep=keep)
        for step in range(1, keep + 2):
            requests.clear()
            marked.save(step)
            counts[keep, step] = len(requests)
    assert len({counts[16, step] for step in range(2, 17)}) == 1
    assert (counts[8, 9] - counts[4, 5], counts[16, 17] - counts[8, 9]) == (3 * 4, 3 * 8)  # list, head and get


def test_a_save_holds_few_manifests_at_a_time(tmp_path, monkeypatch):
    marked, alive, most = small(tmp_path, keep=10).save(*range(1, 11)), set(), []
    from_bytes, numbers = RunManifest.from_bytes, itertools.count()

    def counted(data, path):
        manifest = from_bytes(data, path)
        alive.add(number := next(numbers))
        weakref.finalize(manifest, alive.remove, number)
        most.append(len(alive))
        return manifest

    monkeypatch.setattr(RunManifest, "from_bytes", counted)
    assert marked.save(11).run.steps() == list(range(2, 12))
    assert len(most) == 21
    assert max(most) == 2
