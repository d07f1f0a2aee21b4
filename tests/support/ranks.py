"""Run a function on real ranks, forked from a warm server and meeting through a file or over loopback."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
DIED = "died"
_MEETING_TIMEOUT = timedelta(seconds=60)
_store_kind = "file"

# Runs a test twice. Users have a TCP store, which can vanish with rank 0 and limits the size of a value.
on_both_stores = pytest.mark.usefixtures("each_store")


@pytest.fixture(params=["file", pytest.param("tcp", marks=pytest.mark.slow)])
def each_store(request, monkeypatch):
    monkeypatch.setattr(f"{__name__}._store_kind", request.param)


def run(world, function, *args, timeout=90, env=None, may_die=(), backend="gloo", store=None, **kwargs):
    """Return each rank's result. A rank in `may_die` that is killed gives DIED."""
    with tempfile.TemporaryDirectory() as folder:
        listener = socket.create_server(("127.0.0.1", 0)) if (store or _store_kind) == "tcp" else None
        call = (world, Path(folder), listener, env or {}, backend, function, args, kwargs)
        processes = [_CONTEXT.Process(target=_main, args=(rank, *call)) for rank in range(world)]
        try:
            with listener or contextlib.nullcontext():
                for process in processes:
                    process.start()
            deadline = time.monotonic() + timeout
            while alive := [process.sentinel for process in processes if process.exitcode is None]:
                failed = any(p.exitcode for rank, p in enumerate(processes) if rank not in may_die)
                if failed or not wait(alive, max(0, deadline - time.monotonic())):
                    break
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join()
        if errors := sorted(Path(folder).glob("error-*"), key=os.path.getmtime):
            pytest.fail(f"{errors[0].name}:\n{errors[0].read_text()}", pytrace=False)
        assert all(code == 0 or (code and rank in may_die) for rank, code in enumerate(codes)), f"exit codes {codes}"
        return [DIED if code else pickle.loads(Path(folder, str(rank)).read_bytes()) for rank, code in enumerate(codes)]


def _open_store(rank, world, folder, listener):
    """Rank 0 hosts a TCP store, on the socket that it is handed."""
    if listener is None:
        return dist.FileStore(str(folder / "store"), world)
    host, port = listener.getsockname()
    if rank == 0:
        return dist.TCPStore(host, port, world, True, _MEETING_TIMEOUT, master_listen_fd=listener.detach())
    listener.close()
    return dist.TCPStore(host, port, world, False, _MEETING_TIMEOUT)


def _main(rank, world, folder, listener, env, backend, function, args, kwargs):
    try:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": 0}
        os.environ.update({key: str(value) for key, value in sizes.items()}, MASTER_ADDR="127.0.0.1", **env)
        torch.set_num_threads(1)
        store = _open_store(rank, world, folder, listener)
        dist.init_process_group(backend, rank=rank, world_size=world, store=store, timeout=_MEETING_TIMEOUT)
        assert dist.get_world_size() == world
        (folder / str(rank)).write_bytes(pickle.dumps(function(*args, **kwargs)))
    except BaseException:
        (folder / f"error-{rank}").write_text(traceback.format_exc())
        os._exit(1)
    if not env.get("RANKS_LEAVE_ALONE"):
        dist.barrier()  # gloo drops what is in flight when a peer exits
    os._exit(0)


def same(results):
    """The one result that every rank returned."""
    assert all(result == results[0] for result in results), results
    return results[0]
