"""An outage is waited out, and neither it nor a denied permission is called damage. No huge file is read whole."""

import collections
import errno
import http.server
import itertools
import os
import random
import re
import threading
import time
import zipfile
from pathlib import Path

import aiohttp
import botocore.exceptions
import fsspec
import pytest
import torch
import torch.distributed as dist
from s3fs.errors import translate_boto_error
from torch import nn

import distgroups as dg
from distgroups.base.errors import DamagedCheckpointError
from distgroups.checkpoint.converting.convert import convert
from distgroups.checkpoint.foreign.contents import Request
from distgroups.checkpoint.storage import interface, local, outages
from distgroups.checkpoint.storage.locations import storage_at
from distgroups.integrations import trainer_damage
from distgroups.ranks import patience
from distgroups.ranks.collectives import Ranks
from tests.support import jobs, ranks
from tests.support.operations import without_flushes  # noqa: F401
from tests.support.runs import Marked
from tests.support.storages import ObjectStore, use_s3

pytestmark = [pytest.mark.usefixtures("without_flushes"), pytest.mark.filterwarnings("error:.*(taken|cannot be read)")]
BLAME = re.compile(r"damaged|truncated|missing|Copy|is not a|no checkpoint")


def from_s3(status, code):
    response = {"Error": {"Code": code, "Message": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(botocore.exceptions.ClientError(response, "GetObject"))


def error_with(class_name, **attributes):
    return type(class_name, (Exception,), attributes)()


def caused_by(cause):
    error = RuntimeError("Failed to upload block")
    error.__cause__ = cause
    return error


@pytest.fixture
def pauses(monkeypatch):
    """Those of the waits, which move a clock of their own on."""
    taken = []
    clock = type("Clock", (), {"sleep": staticmethod(taken.append), "monotonic": staticmethod(lambda: sum(taken))})
    monkeypatch.setattr(outages, "time", clock)
    return taken


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (from_s3(503, "SlowDown"), 600),
        (from_s3(500, "InternalError"), 600),
        (from_s3(502, "502"), 600),
        (error_with("HttpError", code=429), 600),  # gcsfs's
        (caused_by(error_with("HttpResponseError", status_code=503)), 600),  # Azure's, as adlfs wraps it
        (botocore.exceptions.EndpointConnectionError(endpoint_url="there"), 60),
        (botocore.exceptions.ReadTimeoutError(endpoint_url="there"), 60),
        (aiohttp.ServerDisconnectedError(), 60),
        (error_with("ServiceRequestError"), 60),  # Azure's
        (from_s3(403, "AccessDenied"), 0),
        (from_s3(501, "NotImplemented"), 0),
        (botocore.exceptions.NoCredentialsError(), 0),
        (OSError("Forbidden: b/bucket/o"), 0),  # gcsfs's
    ],
)
def test_only_what_may_pass_is_tried_again_and_for_one_timeout_in_all(error, seconds, pauses, tmp_path, monkeypatch):
    def fail(*request):
        raise error

    model = nn.PReLU()
    monkeypatch.setattr(ObjectStore, "before", fail)
    for call in (dg.load, dg.save):
        pauses.clear()
        with pytest.raises(dg.CheckpointError, match="unavailable" if seconds else "Cannot"):
            call(dg.Catalog.of(model), model, f"store://{tmp_path}", timeout=600)
        assert sum(pauses) == pytest.approx(seconds)


def test_the_pauses_grow_differ_on_equal_seeds_and_leave_the_runs_random_state(pauses, capsys):
    def fail():
        raise outages.OutageError("503", has_answered=True)

    schedules = []
    for _ in range(2):
        pauses.clear()
        random.seed(0)
        state = random.getstate()
        with patience.Patience(1800).applied(), pytest.raises(OSError, match="after 1800 s of trying"):
            outages.patiently(fail)
        assert random.getstate() == state
        schedules.append(list(pauses))
    assert schedules[0] != schedules[1]
    assert pauses[0] <= 0.2 < 5 < max(pauses) <= 10
    assert capsys.readouterr().err.count("Trying for up to 1800 s") == 2


def readers(folder, scheme):
    """Each way to read, and what it gives for the newest checkpoint."""
    marked = Marked(folder / "run", nn.PReLU()).save(1, 2)
    plan, model, root = marked.plan, marked.model, f"{scheme}{folder}"
    dg.save(plan, model, f"{root}/model", extra={"step": 2})
    torch.save(model.state_dict(), folder / "model.pt")
    digests, names = dg.digest(plan, model), itertools.count()

    def converts(source):
        convert(f"{root}/{source}", target := f"memory://{folder}/{next(names)}", Request(), 1000, False)
        return dg.digest(plan, target) == digests

    return {
        "resume": lambda: Marked(f"{root}/run", nn.PReLU()).resume() == 2,
        "load": lambda: dg.load(plan, model, f"{root}/model").extra["step"] == 2,
        "digest": lambda: dg.digest(plan, f"{root}/run") == digests,
        "convert": lambda: converts("model"),
        "convert a pickle": lambda: converts("model.pt"),
    }


def fails_without_blame(read, cause):
    with pytest.raises(dg.CheckpointError, match=cause) as caught:
        read()
    assert not isinstance(caught.value, DamagedCheckpointError)
    assert not BLAME.search(str(caught.value))


@pytest.mark.parametrize("way", ["resume", "load", "digest", "convert", "convert a pickle"])
def test_an_outage_or_a_denial_from_any_request_on_is_no_damage(way, pauses, tmp_path, monkeypatch):
    read, requests = readers(tmp_path, "store://")[way], []
    monkeypatch.setattr(ObjectStore, "before", lambda *request: requests.append(request))
    assert read()
    for struck in dict.fromkeys(requests):
        for status, code in ((503, "SlowDown"), (403, "AccessDenied")):

            def strike(*request, struck=struck, status=status, code=code):
                if request == struck:
                    raise from_s3(status, code)

            monkeypatch.setattr(ObjectStore, "before", strike)
            fails_without_blame(read, code)
    counter = itertools.count()

    def strike_most(*request):
        if next(counter) % 4 < 3:
            raise from_s3(503, "SlowDown")

    monkeypatch.setattr(ObjectStore, "before", strike_most)
    assert read()


def test_a_file_that_may_not_be_read_is_no_damage_to_trainer_or_any_reader(tmp_path, monkeypatch):
    ways = readers(tmp_path, "")
    (tmp_path / "model" / "trainer_state.json").write_text("{}")
    torch.save({}, tmp_path / "model" / "scheduler.pt")
    ways["Trainer"] = lambda: trainer_damage.require_sound(tmp_path / "model", Ranks.alone("resume"))
    open_file, opened, denied = local.LocalFile, {}, None

    def open_unless_denied(path):
        opened[path] = True
        if path == denied:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return open_file(path)

    monkeypatch.setattr(local, "LocalFile", open_unless_denied)
    for read in ways.values():
        opened.clear()
        denied = None
        read()
        assert opened
        for denied in list(opened):  # noqa: B007 (the opener reads it)
            fails_without_blame(read, "Permission denied")


def test_saves_outlast_an_outage_of_each_request(pauses, tmp_path, monkeypatch):
    attempts = collections.Counter()

    def strike(*request):
        attempts[request] += 1
        if attempts[request] < 3:
            raise from_s3(503, "SlowDown")

    monkeypatch.setattr(ObjectStore, "before", strike)
    assert Marked(f"store://{tmp_path}", nn.PReLU(), keep=1).save(1, 2).run.steps() == [2]
    assert {operation for operation, _ in attempts} == {"list", "head", "get", "put", "delete"}
    assert Marked(tmp_path, nn.PReLU()).resume() == 2


class Busy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        body = b"<Error><Code>ServiceUnavailable</Code><Message>Busy</Message></Error>"
        self.send_response(503)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def test_a_503_is_known_as_it_comes_through_s3fs(pauses, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setitem(fsspec.config.conf, "s3", {})
        use_s3(f"http://127.0.0.1:{server.server_port}")
        fsspec.config.conf["s3"]["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        try:
            fails_without_blame(Marked("s3://bucket/run", nn.PReLU(), timeout=100).resume, "after 100 s of trying")
        finally:
            server.shutdown()
    assert server.requests == len(pauses) + 1 > 10


def resume_while_one_rank_is_throttled(folder):
    marked = Marked(f"store://{folder}", jobs.fsdp2(nn.Sequential(nn.Linear(4, 4))), timeout=1).save(1, 2)
    assert marked.model[0].weight.to_local().shape[0] == 2

    def strike(operation, path):
        if dist.get_rank() == 1 and "rank-" in path and time.monotonic() < end:
            raise from_s3(503, "SlowDown")

    ObjectStore.before, end = strike, time.monotonic() + 0.3
    assert marked.resume() == 2
    end = float("inf")
    fails_without_blame(marked.resume, "On rank 1: .* after [1-9] s of trying")


def test_the_other_ranks_wait_too_and_learn_the_cause(tmp_path):
    ranks.run(2, resume_while_one_rank_is_throttled, tmp_path)


@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ("model", "*/manifest.json"),
        ("model", "*.index.json"),
        ("step", "manifest.json"),
        ("dcp", ".metadata"),
        ("deepspeed", "latest"),
    ],
)
def test_a_file_of_8_gb_is_not_read_whole(source, pattern, tmp_path):
    marked = Marked(tmp_path / "run", nn.Linear(1, 1)).save(1)
    dg.save(marked.plan, marked.model, tmp_path / "model", max_file_bytes=1)
    folder = Path(marked.run.path()) if source == "step" else tmp_path / source
    if not folder.exists():
        folder.mkdir()
        (folder / pattern).touch()
    os.truncate(next(folder.glob(pattern)), 8_000_000_000)  # a hole, which takes no room
    with pytest.raises(dg.CheckpointError, match=r"has 8\.0 GB, and the limit for what is read whole is 1\.0 GB"):
        convert(str(folder), str(tmp_path / "out"), Request(), 1000, False)


def test_a_resume_passes_over_a_huge_manifest_and_starts_from_0_beside_a_data_sets(tmp_path):
    marked = Marked(tmp_path / "run", nn.PReLU()).save(1, 2)
    os.truncate(Path(marked.run.path(), "manifest.json"), 8_000_000_000)
    with pytest.warns(dg.DistgroupsWarning, match="step 2: .* 8.0 GB"):
        assert marked.resume() == 1
    storage_at(tmp_path / "new" / "data").make_folder()
    with open(tmp_path / "new" / "data" / "manifest.json", "wb") as file:
        file.truncate(8_000_000_000)
    assert Marked(tmp_path / "new", nn.PReLU()).resume() == 0


def test_a_pickle_that_unpacks_to_more_than_the_limit_is_not_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(interface, "_MAX_WHOLE_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(200_000))
    with pytest.raises(dg.CheckpointError, match=r"data\.pkl has 200\.0 kB"):
        convert(str(tmp_path / "model.pt"), str(tmp_path / "out"), Request(), 1000, False)
