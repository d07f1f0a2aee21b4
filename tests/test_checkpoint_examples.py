"""The scripts of the how-to pages on old checkpoints, and on experts and pipelines."""

import contextlib
import io
import json
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

from tests.integrations.test_accelerate import assert_engaged
from tests.support import models, ranks

pytestmark = pytest.mark.slow
EXAMPLES = Path("docs/examples").resolve()


def run_script(name, folder, *arguments):
    """The ranks have their process group already."""
    os.chdir(folder)
    sys.argv = [name, *arguments]
    dist.init_process_group = dist.destroy_process_group = lambda *args, **options: None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return runpy.run_path(str(EXAMPLES / name)), printed.getvalue()


def run_trainer(backend, folder, *arguments):
    variables, _ = run_script("old-checkpoint.py", folder, *arguments)
    assert_engaged(variables["trainer"].model_wrapped, backend)


def losses_in(checkpoint):
    return [entry["loss"] for entry in json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]]


def test_the_converted_run_ends_as_the_old_one_did(tmp_path, cli):
    ranks.run(2, run_trainer, "zero3", tmp_path)
    status, printed = cli("convert", tmp_path / "old" / "checkpoint-3", tmp_path / "converted")
    assert status == 0
    assert printed.replace(f"{tmp_path}/", "") in Path("docs/how-to/old-checkpoint.md").read_text()
    ranks.run(3, run_trainer, "fsdp2", tmp_path, "converted")
    old, new = tmp_path / "old" / "checkpoint-6", tmp_path / "new" / "checkpoint-6"
    assert len(losses_in(new)) == 6
    assert losses_in(new) == pytest.approx(losses_in(old), rel=1e-5)
    assert not (tmp_path / "new" / "checkpoint-3").exists()  # so it did not start again


def run_split(folder, stages, until):
    _, printed = run_script("experts-and-pipelines.py", folder, "--stages", str(stages), "--until", str(until))
    return printed


def mixture_in_one_process(steps):
    model = nn.ModuleList(nn.ModuleDict({"experts": nn.ModuleList()}) for _ in range(4))
    for number in range(16):
        torch.manual_seed(number)
        model[number // 4].experts.append(nn.Sequential(nn.Linear(8, 16), nn.GLU()))
    groups = [
        {"params": [param for param in model.parameters() if param.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(2, 0.1), (1, 0.0)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    for step in range(steps):
        x = inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))
        for layer in model:
            x = x + sum(expert(x) for expert in layer.experts) / 4
        nn.functional.mse_loss(x, inputs.sin()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def test_a_pipeline_of_experts_goes_on_under_another_split_as_one_process_does(tmp_path):
    printed = "".join(ranks.run(4, run_split, tmp_path, 2, 3) + ranks.run(2, run_split, tmp_path, 1, 6))
    assert re.findall(r"step (\d)", printed) == list("123456")
    assert models.distance(load_file(tmp_path / "ckpt" / "model.safetensors"), mixture_in_one_process(6)) < 5e-6
