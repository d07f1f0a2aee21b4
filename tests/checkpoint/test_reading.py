"""How a checkpoint's bytes are read: in few requests, several at a time, once where that fits, and never mapped."""

import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.backends import LiveModel
from distgroups.checkpoint.loading import copying
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.checkpoint.stored import blocks
from distgroups.sharding.checksum import Algorithm
from tests.checkpoint.converting.support import convert
from tests.support import jobs, ranks
from tests.support.storages import ObjectStore

LAYERS, WIDTH = 40, 128
WEIGHT_BYTES = LAYERS * WIDTH * WIDTH * 4


def stepped(seed, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    catalog, model = dg.Catalog.of(model), wrap(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for param in model.parameters():
        param.grad = param.detach().clone()
    optimizer.step()
    return catalog, model, optimizer


def assert_same_state(found, expected):
    for one, other in zip(found[1:], expected[1:], strict=True):
        states = [part.state_dict().get("state") or part.state_dict() for part in (one, other)]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def requests_of(work):
    """Each as its operation and its file's name, and the bytes that came."""
    requests = []
    before, ObjectStore.before = (
        ObjectStore.before,
        lambda operation, path: requests.append(f"{operation} {Path(path).name}"),
    )
    ObjectStore.bytes_read = 0
    try:
        work()
    finally:
        ObjectStore.before = staticmethod(before)
    return requests, ObjectStore.bytes_read


def resumes_from_a_store(wrap, url):
    saved, fresh = stepped(0, wrap), stepped(1, wrap)
    if wrap is jobs.fsdp2:
        assert saved[1][0].weight.to_local().shape == (WIDTH // dist.get_world_size(), WIDTH)
    copying.UNDER_WAY_BYTES = 0  # so that this small state counts as large
    with dg.Checkpoints(url, *saved) as run:
        run.save(1)
    requests, nbytes = requests_of(dg.Checkpoints(url, *fresh).resume)
    assert_same_state(fresh, saved)
    return requests, nbytes


def test_a_sharded_resume_reads_each_byte_once_in_at_most_ten_requests(tmp_path):
    for requests, nbytes in ranks.run(2, resumes_from_a_store, jobs.fsdp2, f"store://{tmp_path}"):
        assert len(requests) <= 10, requests
        assert nbytes == pytest.approx(3 * WEIGHT_BYTES / 2, rel=0.05)


def test_a_resume_under_ddp_reads_twice_and_still_in_few_requests(tmp_path):
    for requests, nbytes in ranks.run(
        2, resumes_from_a_store, nn.parallel.DistributedDataParallel, f"store://{tmp_path}"
    ):
        assert len(requests) < LAYERS, requests
        assert nbytes >= 2 * 3 * WEIGHT_BYTES


@pytest.mark.parametrize("source", ["save", "run"])
def test_load_and_convert_merge_their_ranges(source, tmp_path):
    saved, fresh, converted, url = stepped(0), stepped(1), stepped(2), f"store://{tmp_path}/source"
    if source == "save":
        dg.save(saved[0], saved[1], url, saved[2])
    else:
        with dg.Checkpoints(url, *saved) as run:
            run.save(1)
    for work in (lambda: dg.load(fresh[0], fresh[1], url, fresh[2]), lambda: convert(url, tmp_path / "converted")):
        requests, _ = requests_of(work)
        assert sum(request.startswith("get") for request in requests) <= 12, requests
    dg.load(converted[0], converted[1], tmp_path / "converted", converted[2])
    assert_same_state(fresh, saved)
    assert_same_state(converted, saved)


def test_several_requests_are_under_way_at_once(tmp_path, monkeypatch):
    saved, fresh, url = stepped(0), stepped(1), f"store://{tmp_path}"
    dg.save(saved[0], saved[1], url)
    meeting = threading.Barrier(4, timeout=30)

    def wait_for_three_others(operation, path):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()

    monkeypatch.setattr(blocks, "_REQUEST_BYTES", WEIGHT_BYTES // 4)
    monkeypatch.setattr(ObjectStore, "before", wait_for_three_others)
    dg.load(fresh[0], fresh[1], url)
    assert_same_state(fresh[:2], saved[:2])


def loads_while_it_is_truncated(folder):
    """The file is cut short just as the first block has been asked for."""
    model = nn.ParameterList(torch.ones(3_000_000) for _ in range(2))
    dg.save(dg.Catalog.of(model), model, folder)
    add_run = Algorithm.add_run

    def truncate_first(*args):
        os.truncate(folder / "model.safetensors", 1000)
        add_run(*args)

    Algorithm.add_run = truncate_first
    with pytest.raises(dg.CheckpointError, match="truncated") as refusal:
        dg.load(dg.Catalog.of(model), model, folder)
    return type(refusal.value).__name__


def test_a_file_that_is_truncated_during_a_load_is_an_error_and_no_signal(tmp_path):
    assert ranks.run(1, loads_while_it_is_truncated, tmp_path) == ["DamagedCheckpointError"]


def test_a_load_that_fails_after_its_check_says_that_the_model_is_partly_loaded(tmp_path, monkeypatch):
    model = nn.Linear(50, 50)
    dg.save(dg.Catalog.of(model), model, tmp_path)
    monkeypatch.setattr(LiveModel, "free_gathered", lambda live: os.truncate(tmp_path / "model.safetensors", 1000))
    with pytest.raises(dg.CheckpointError, match=r"truncated.*partly loaded"):
        dg.load(dg.Catalog.of(model), model, tmp_path)


def is_mapped(address):
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


def forks_beside_a_host_buffer():
    buffer = HostBuffer()
    (copy,) = buffer.copy([torch.ones(10_000_000)])
    middle = copy.data_ptr() + copy.nbytes // 2
    child = os.fork()
    if child == 0:
        has_it = is_mapped(middle)
        can_still_copy = buffer.copy([torch.ones(10_000_000)])[0][-1] == 1
        os._exit(0 if can_still_copy and not has_it else 1)
    return is_mapped(middle), os.waitpid(child, 0)[1], copy[-1].item()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_forked_child_lacks_the_host_buffer():
    assert ranks.run(1, forks_beside_a_host_buffer) == [(True, 0, 1.0)]
