"""`distgroups watch`, with real launchers and interpreters."""

import json
import os
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from distgroups.rehearsal.launching import launch
from tests.support.commands import free_port

TRAINING = """
import os, sys, torch
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(clear=True):
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
    if clear:
        optimizer.zero_grad()
"""


class Watched(NamedTuple):
    status: int
    output: str
    report: dict

    @property
    def codes(self):
        return [finding["code"] for finding in self.report["findings"]]


def watch(folder, *command, options=(), **settings):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    arguments = [
        sys.executable,
        "-m",
        "distgroups",
        "watch",
        "--report",
        folder / "audit.json",
        *options,
        "--",
        *command,
    ]
    status = launch(list(map(str, arguments)), folder / "log", 200, {"PATH": path, **settings})
    assert not list(folder.glob(".*")), "it left files behind"
    return Watched(status, (folder / "log").read_text(), json.loads((folder / "audit.json").read_text()))


def script(folder, text):
    (folder / "train.py").write_text(textwrap.dedent(text))
    return folder / "train.py"


def torchrun(*options):
    return ["torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), *options]


@pytest.mark.launch
def test_a_faulty_script_is_named_with_its_line_and_summed_up(tmp_path):
    options = ["--report", tmp_path / "page.html", "--report", tmp_path / "comment.md"]
    watched = watch(tmp_path, *torchrun(), "launch/faulty/decay_by_shape.py", options=options)
    assert (watched.status, watched.codes) == (1, ["decay-misfiled"]), watched.output
    (finding,) = watched.report["findings"]
    assert (finding["names"], finding["ranks"], finding["step"]) == (["0.weight", "2.weight", "4.weight"], [0, 1], 1)
    assert finding["line"].endswith("decay_by_shape.py:18")
    assert "optimizer = torch.optim.AdamW" in finding["message"]
    assert watched.output.count("distgroups: decay-misfiled") == 1
    summary = watched.output.partition("distgroups watch: summary")[2]
    assert "Sequential, fsdp1, 2 ranks: 20 steps of AdamW" in summary
    assert len(summary.splitlines()) < 30
    facts = [watched.report[key] for key in ("backend", "ranks", "steps", "finished", "exit_status")]
    assert facts == ["fsdp1", 2, 20, True, 0]
    assert watched.report["command"][-1] == "launch/faulty/decay_by_shape.py"
    assert watched.report["versions"]["torch"] == torch.__version__
    assert watched.report["curves"][-1]["step"] == list(range(1, 11))
    assert (tmp_path / "page.html").read_text().count("<svg") == 3
    assert "```python\noptimizer = torch.optim.AdamW" in (tmp_path / "comment.md").read_text()


@pytest.mark.launch
def test_stop_ends_the_job_at_the_first_error_that_is_not_ignored(tmp_path):
    options = ["--stop", "--ignore", "gradients-discarded"]
    watched = watch(tmp_path, *torchrun(), "launch/faulty/accumulation.py", options=options)
    assert (watched.status, watched.codes) == (1, ["epoch-repeated"]), watched.output
    assert "ddp, 2 ranks: 5 steps" in watched.output
    assert "gradients-discarded (ignored)" in watched.report["skipped"]


@pytest.mark.launch
def test_a_plain_interpreter(tmp_path):
    watched = watch(tmp_path, "python", "launch/faulty/pure_bf16.py")
    assert (watched.status, watched.codes) == (1, ["clip-empty", "update-lost"]), watched.output


ACCELERATED = """
import os, sys, torch
from torch.utils.data import DataLoader
import distgroups as dg

def is_watched(_):
    print("worker is watched:", "distgroups.watching.watcher" in sys.modules)

if __name__ == "__main__":
    accelerator = dg.create_accelerator()
    model = torch.nn.Linear(3, 1)
    torch.manual_seed(0)
    workers = dict(num_workers=1, worker_init_fn=is_watched, multiprocessing_context="spawn")
    loader = DataLoader(torch.randn(64, 3), 2, **workers)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    try:
        for batch in loader:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    finally:
        print("steps taken:", int(next(iter(optimizer.state.values()))["step"]))
"""


@pytest.mark.launch
def test_steps_ends_a_sound_job_cleanly_and_only_the_ranks_are_watched(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        "say = lambda: sys.stdout.closed or print('watcher loaded:', 'distgroups.watching.watcher' in sys.modules)\n"
        "atexit.register(say)\n"
    )
    command = ["accelerate", "launch", "--config_file", "configs/ddp/accelerate.yaml", "--num_processes", 2]
    command += ["--mixed_precision", "no", "--main_process_port", free_port(), script(tmp_path, ACCELERATED)]
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    watched = watch(tmp_path, *command, options=["--steps", 4], PYTHONPATH=python_path)
    assert (watched.status, watched.codes) == (0, []), watched.output
    assert watched.output.count("steps taken: 4") == 2
    assert "ddp, 2 ranks: 4 steps" in watched.output
    assert watched.output.count("watcher loaded: True") == watched.output.count("worker is watched: False") == 2
    assert "Traceback" not in watched.output


ONE_NODE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())
for step in range(6):
    model.module(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.barrier()
"""


@pytest.mark.launch
def test_each_node_has_its_own_command_and_all_learn_the_findings(tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    train = script(tmp_path, ONE_NODE)
    for node in "01":
        (tmp_path / node).mkdir()
    with ThreadPoolExecutor() as pool:
        nodes = list(pool.map(lambda node: watch(tmp_path / node, "python", train, RANK=node, **meeting), "01"))
    for node in nodes:
        assert (node.status, sorted(node.codes)) == (1, ["gradients-differ", "replicas-differ"]), node.output
    assert sum(node.output.count("distgroups: gradients-differ") for node in nodes) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "codes"),
    [("os._exit(0)", 1, []), ("os.kill(os.getpid(), 9)", 128 + signal.SIGKILL, ["job-failed"])],
)
def test_the_report_is_whole_however_the_job_ends(ending, status, codes, tmp_path):
    watched = watch(tmp_path, "python", script(tmp_path, f"{TRAINING}\nfor _ in range(3): step(False)\n{ending}"))
    assert (watched.status, watched.codes) == (status, ["gradients-reused", *codes]), watched.output


@pytest.mark.slow
def test_a_crash_is_named_with_its_step_and_its_line_even_if_a_pipe_hides_it(tmp_path):
    train = script(tmp_path, f"{TRAINING}\nfor _ in range(13): step()\n{{}}['lost']")
    watched = watch(tmp_path, "sh", "-c", f"python {train} | cat")
    (finding,) = watched.report["findings"]
    assert (watched.status, watched.report["ok"], watched.report["finished"]) == (1, False, False)
    assert (finding["code"], finding["step"], finding["line"]) == ("job-failed", 13, f"{train}:12")
    assert "the job failed after step 13.\nKeyError: 'lost'" in watched.output
    assert "No findings" not in watched.output


def test_a_job_that_fails_before_it_trains_gets_no_advice_about_its_path(tmp_path):
    watched = watch(tmp_path, "sh", "-c", "exit 7")
    assert (watched.status, watched.codes, watched.report["exit_status"]) == (7, ["job-failed"], 7)
    assert "the job failed before any step was seen.\nIt exited with status 7." in watched.output
    assert "PYTHONPATH" not in watched.output


@pytest.mark.slow
def test_a_last_save_that_fails_is_not_hidden_by_steps(tmp_path):
    failing = f"{TRAINING}\ntry:\n    while True: step()\nfinally:\n    open('/', 'w')"
    watched = watch(tmp_path, "python", script(tmp_path, failing), options=["--steps", 12])
    assert (watched.status, watched.codes) == (1, ["job-failed"]), watched.output
    assert "12 steps of SGD\n" in watched.output


def test_a_job_without_a_step_does_not_pass_and_gets_no_torch(tmp_path):
    check = "import sys; print([name for name in ('torch', 'distgroups') if name in sys.modules], sys.argv[1:])"
    watched = watch(tmp_path, "python", "-c", check, "--steps", "[bold]")
    assert (watched.status, watched.codes, watched.report["ok"]) == (1, ["nothing-watched"], False)
    assert "[] ['--steps', '[bold]']" in watched.output


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--", "no-such-program"], "Cannot run 'no-such-program'"),
        (["--ignore", "clip-lokal", "--", "python"], "Did you mean clip-local"),
        (["--report", ".", "--", "python"], "is not one"),
        (["--steps", "0", "--", "python"], "--steps"),
    ],
)
def test_bad_usage_is_refused_before_the_job_starts(arguments, said, cli):
    status, output = cli("watch", *arguments)
    assert status == 2
    assert said in output
