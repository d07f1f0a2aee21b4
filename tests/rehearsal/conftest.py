"""A real launch spends most of its time on imports. So most tests start their ranks from the warm server."""

import os
import runpy
import sys

import pytest

from tests.support import ranks


def _what_accelerate_starts(arguments, settings):
    """The number of ranks, their command and their environment, from accelerate's own launcher."""
    import torch.distributed.run
    from accelerate.commands import launch

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    os.environ.update(settings)
    started = []
    torch.distributed.run.run = lambda args: started.append(
        (int(args.nproc_per_node), [args.training_script, *args.training_script_args], dict(os.environ))
    )
    launch.launch_command(launch.launch_command_parser().parse_args(arguments))
    return started[0]


def _run_module(command):
    sys.argv = command
    try:
        runpy.run_module(command[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


@pytest.fixture
def forked(monkeypatch, tmp_path):
    """`rehearse` starts its ranks by a fork. A failed row's folder is left in `tmp_path`."""

    def launch(command, log, timeout, settings):
        assert command[1:3] == ["-m", "accelerate.commands.launch"]
        ((world, script, environment),) = ranks.run(1, _what_accelerate_starts, command[3:], {**os.environ, **settings})
        environment = {name: value for name, value in environment.items() if not name.startswith("MASTER_")}
        log.touch()
        results = ranks.run(
            world, _run_module, script, env=environment | {"RANKS_LEAVE_ALONE": "1"}, may_die=range(world)
        )
        return int(ranks.DIED in results)

    monkeypatch.setattr("distgroups.rehearsal.run.launch", launch)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
