import json
import subprocess
import sys

import pytest

MODEL = "tests.cli.noisy:task"
# One process runs them all, as importing takes most of the time. A form feed ends each command's output.
RUN_COMMANDS = """
import json, sys
from distgroups.cli.app import app
for command in json.loads(sys.argv[1]):
    app(command, standalone_mode=False)
    print("\\f")
"""


@pytest.mark.launch
def test_what_a_model_function_prints_stays_out_of_the_json(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("{version: 1, defaults: {lr: 0.5}}")
    commands = [
        ["inspect", MODEL, "--json"],
        ["plan", MODEL, "--json"],
        ["plan", MODEL, "--explain", "0.weight", "--json"],
        ["check", "configs/zero2/deepspeed.json", "--model", MODEL, "--recipe", str(recipe), "--json"],
    ]
    done = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands)], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    *outputs, at_exit = done.stdout.split("\f")
    catalog, plan, explanation, report = map(json.loads, outputs)
    assert (len(catalog["fingerprint"]), plan["defaults"]["lr"], explanation["name"]) == (64, 1e-3, "0.weight")
    assert report["ok"]
    assert at_exit == "\n"
    assert done.stderr.count("noise") == 1 + 5 * len(commands)
