"""Ranks that DeepSpeed starts over ssh get the command's settings, and no later job does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distgroups.base.imports import when_imported
from distgroups.base.patches import Patches
from distgroups.watching import handover
from distgroups.watching.launcher import launched
from distgroups.watching.settings import VARIABLE, Settings
from tests.support import commands, ranks

ROOT = Path(__file__).parents[2]
# As after a login, each host's command has a new environment, and is no descendant of the launcher.
PDSH = """#!/bin/bash
hosts=$5; shift 5
[[ $1 == pkill* ]] && exit
node=0
for host in ${hosts//,/ }; do
  (env -i PATH="$PATH" DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo DISTGROUPS_LAUNCH="$DISTGROUPS_LAUNCH" \\
    bash -c "${*//%n/$node}" 2>&1 &) | cat &
  node=$((node + 1))
done
wait
"""
TRAINING = """
import os, torch
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 9):
    print("step", step, "with", os.environ["PYTHONPATH"].split(":")[-1], flush=True)
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def cluster(folder, pdsh):
    """A folder to launch from, with stand-ins that reach no other machine."""
    for name, text in (("pdsh", pdsh), ("ssh", "#!/bin/sh\n")):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "hostfile").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    (folder / "train.py").write_text(TRAINING)
    return {"PATH": f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(folder)}


@pytest.mark.launch
def test_steps_ends_a_job_under_deepspeeds_hostfile(tmp_path, monkeypatch):
    settings = cluster(tmp_path, PDSH)
    (tmp_path / ".deepspeed_env").write_text(f"PYTHONPATH={ROOT}:/the/users\n")
    monkeypatch.chdir(tmp_path)
    job = ["deepspeed", "--hostfile", "hostfile", "--num_nodes", 1, "--force_multi", "--master_addr", "127.0.0.1"]
    watch = [sys.executable, "-m", "distgroups", "watch", "--steps", 2, "--"]
    printed = commands.launched(tmp_path / "log", *watch, *job, "train.py", **settings)
    assert "step 2 with /the/users" in printed
    assert "step 3" not in printed
    assert "2 steps of SGD" in printed


def launch_with_accelerate(folder, environment):
    os.environ.clear()
    os.environ.update(environment, DS_ACCELERATOR="cpu")
    os.chdir(folder)
    patches = Patches()
    handover.follow_launchers(patches, when_imported)
    from accelerate.commands import launch
    from deepspeed.launcher import runner

    # DeepSpeed's launcher runs in this process, which has imported it already.
    def as_launcher(original, command, **options):
        if command[0] != "deepspeed":
            return original(command, **options)
        os.environ.update(options["env"])
        runner.main(command[1:])
        return original(["true"], **options)

    patches.wrap(subprocess, "Popen", as_launcher)
    sizes = ["--num_machines=2", "--machine_rank=1", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    arguments = ["--use_deepspeed", "--deepspeed_hostfile=hostfile", "--deepspeed_multinode_launcher=pdsh", *sizes]
    launch.launch_command(launch.launch_command_parser().parse_args([*arguments, "train.py"]))


@pytest.mark.slow
def test_accelerate_passes_the_settings_on_and_leaves_none_for_the_next_job(tmp_path):
    reads = f'import os; print(os.environ["{VARIABLE}"])'
    (tmp_path / "reads.py").write_text(reads)
    exports_and_reads = f'#!/bin/bash\nenv -i bash -c "$6 {sys.executable} reads.py" > arrived\n'
    settings = Settings(steps=2, folder="/a b/$HOME;'%h'").to_json()
    environment = handover.packed({**cluster(tmp_path, exports_and_reads), VARIABLE: settings, "PYTHONPATH": "/users"})
    ranks.run(1, launch_with_accelerate, tmp_path, environment)
    assert (tmp_path / "arrived").read_text() == f"{settings}\n"
    left = (tmp_path / ".deepspeed_env").read_text().splitlines()
    assert [line for line in left if "DISTGROUPS" in line.partition("=")[0]] == []
    assert f"PYTHONPATH=/users:{tmp_path}" in left


def test_a_path_that_the_command_sets_with_env_keeps_our_hooks(capfd):
    prints = f"import os, sys; print(os.environ['{VARIABLE}'], '/users' in sys.path)"
    command = ["env", "-u", VARIABLE, "PYTHONPATH=/users", sys.executable, "-c", prints]
    with launched(command, {**os.environ, VARIABLE: "unpacked"}) as (job, _):
        job.wait(60)
    assert capfd.readouterr().out == "unpacked True\n"
