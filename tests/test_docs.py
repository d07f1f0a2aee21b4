"""The docs are current, their code runs, and their commands print what they show."""

import doctest
import inspect
import os
import re
import shutil
import sys
import warnings
from pathlib import Path

import pytest

import distgroups as dg
from distgroups.rehearsal.launching import launch
from scripts import write_docs
from scripts.docs import reference
from scripts.write_docs import PAGES, SHOWN_FILE
from tests.support import trainers
from tests.support.commands import free_port

ROOT = Path.cwd()
PUBLIC_NAMES = {*dg.__all__, *(f"recipes.{name}" for name in dg.recipes.__all__)} - {"recipes"}
LOSS = r"loss \d+\.\d+"


def blocks(page, language):
    """Without the scripts that it shows, which need a launcher."""
    text = SHOWN_FILE.sub("", (ROOT / page).read_text())
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainers.forget_earlier_trainers()
    with warnings.catch_warnings():
        yield
    trainers.forget_earlier_trainers()


def test_what_is_taken_from_the_source_is_current():
    stale = [str(path) for path, text in write_docs.contents().items() if path.read_text() != text]
    assert not stale, "Run: python -m scripts.write_docs"


def test_the_reference_has_every_public_name():
    assert {name for names in reference.SECTIONS.values() for name in names.split()} == PUBLIC_NAMES


@pytest.mark.parametrize("name", sorted(PUBLIC_NAMES))
def test_each_public_name_has_an_example_that_runs(name, elsewhere):
    """Three errors need ranks or a missing library. Their examples are only compiled."""
    _, _, example = inspect.getdoc(reference.resolve(name)).partition("\nExample:\n")
    assert example
    if name in ("BackendError", "RankError", "MissingExtraError"):
        compile(inspect.cleandoc(f"\n{example}"), name, "exec")
        return
    names = {}
    exec(reference.PREAMBLE, names)
    test = doctest.DocTestParser().get_doctest(example, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test)
    assert failed == 0 < attempted


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=str)
def test_a_pages_python_blocks_run_as_one_program(page, elsewhere):
    printed = []
    program = compile("\n".join(blocks(page, "python")), str(page), "exec")
    exec(program, {"print": lambda *parts: printed.append(" ".join(map(str, parts)) + "\n")})
    assert "".join(printed) == "".join(blocks(page, "output"))


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    """mkdocs checks the anchors, but not the links that leave the site."""
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def output_of(command, log):
    """On a free port of the loopback interface, and offline."""
    command = command.replace("torchrun ", f"torchrun --master-addr 127.0.0.1 --master-port {free_port()} ")
    command = command.replace("accelerate launch ", f"accelerate launch --main_process_port {free_port()} ")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "CI": "1"}  # TRL would report its use
    status = launch(["bash", "-c", command], log, 200, settings)
    output = log.read_text()
    assert status == (1 if re.search(r"^Errors: [1-9]|^The likely line", output, re.MULTILINE) else 0), output[-4000:]
    return output


@pytest.mark.launch
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=str)
def test_a_pages_commands_print_what_it_shows(page, tmp_path, elsewhere):
    """Losses vary with the libraries' versions. Those that a page shows as equal must be equal."""
    shutil.copytree(ROOT / "docs/examples", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "launch", tmp_path / "launch")
    real_losses = {}
    for shown in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]:
        command, *lines = shown.splitlines()
        output = output_of(command, tmp_path / "log")
        assert len(output.splitlines()) < 200, "what the page shows would be lost in it"
        for line in lines:
            assert line == "..." or re.sub(LOSS, "loss", line) in re.sub(LOSS, "loss", output), f"{line}\n{output}"
        for shown_loss, real_loss in zip(re.findall(LOSS, shown), re.findall(LOSS, output), strict=True):
            assert real_losses.setdefault(shown_loss, real_loss) == real_loss
