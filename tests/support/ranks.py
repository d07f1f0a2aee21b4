"""Run a function on real ranks, forked from a warm server and meeting through a file."""

import multiprocessing
import os
import pickle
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


def run(world, function, *args, timeout=90, env=None, may_die=(), backend="gloo", **kwargs):
    """Return each rank's result. A rank in `may_die` that is killed gives DIED."""
    with tempfile.TemporaryDirectory() as folder:
        call = (world, Path(folder), env or {}, backend, function, args, kwargs)
        processes = [_CONTEXT.Process(target=_main, args=(rank, *call)) for rank in range(world)]
        try:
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


def _main(rank, world, folder, env, backend, function, args, kwargs):
    try:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": 0}
        os.environ.update({key: str(value) for key, value in sizes.items()}, MASTER_ADDR="127.0.0.1", **env)
        torch.set_num_threads(1)
        meeting = {"init_method": f"file://{folder}/store", "timeout": timedelta(seconds=60)}
        dist.init_process_group(backend, rank=rank, world_size=world, **meeting)
        assert dist.get_world_size() == world > 1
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
