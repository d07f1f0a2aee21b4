"""`convert` never changes what it reads, however the two locations are spelt or linked."""

import os
import shutil

import fsspec
import pytest
import torch

import distgroups as dg
from tests.checkpoint.converting.support import convert, tensors_in
from tests.support import models, storages  # noqa: F401 (it registers store://)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Ours, with Trainer's files beside it, at `above/ckpt` from the working directory."""
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    dg.save(dg.Catalog.of(model), model, folder := tmp_path / "above" / "ckpt", optimizer)
    (folder / "trainer_state.json").write_text('{"global_step": 1}')
    (folder / "tokenizer.json").write_text("{}")
    return folder


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def linked(source):
    os.symlink(source, "link")
    return "link"


def of_links(source, link):
    """With a file more, so that its listing is not the source's."""
    shutil.copytree(source, "links", copy_function=link)
    open("links/notes.txt", "w").close()
    return "links"


PAIRS = {
    "absolute": lambda source: ("above/ckpt", source),
    "dots": lambda source: (source, "above/../above/ckpt/."),
    "file URL": lambda source: ("above/ckpt", f"file://{source}"),
    "fsspec's local URL": lambda source: (f"local://{source}", source / "new"),
    "chained URL": lambda source: (source, f"simplecache::file://{source}/new"),
    "a store on the same disk": lambda source: (f"store://{source}", source),
    "link to the source": lambda source: (source, linked(source)),
    "link to the target": lambda source: (linked(source), source),
    "inside": lambda source: (source, "above/ckpt/distgroups"),
    "inside, by a link": lambda source: (source, f"{linked(source)}/new/newer"),
    "above": lambda source: (source, "above"),
    "a file inside": lambda source: (source / "tokenizer.json", "above/ckpt"),
    "source of symbolic links": lambda source: (of_links(source, os.symlink), source),
    "target of symbolic links": lambda source: (source, of_links(source, os.symlink)),
    "hard links": lambda source: (source, of_links(source, os.link)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_target_that_overlaps_the_source_is_refused(pair, source, tmp_path, cli):
    locations = PAIRS[pair](source)
    before = everything_in(tmp_path)
    status, printed = cli("convert", *locations, "--overwrite", "--no-optimizer")
    assert everything_in(tmp_path) == before
    assert status == 2
    assert "could change the source" in printed


def test_in_an_object_store_a_prefix_is_inside_and_a_longer_name_is_not(source):
    root = f"memory://{source.parent.parent.name}"
    convert(source, f"{root}/ckpt")
    for target in (f"{root}/ckpt/", f"{root}/other/../ckpt/new", root):
        with pytest.raises(dg.CheckpointError, match="could change the source"):
            convert(f"{root}/ckpt", target)
    convert(f"{root}/ckpt", f"{root}/ckpt-2")
    assert fsspec.filesystem("memory").cat(f"{root}/ckpt-2/tokenizer.json") == b"{}"


def test_the_folder_of_the_model_is_not_written_to_but_a_new_one_below_it_is(source, tmp_path, cli):
    models.llama().config.save_pretrained("base")
    before = everything_in(tmp_path)
    assert "could change --model" in cli("convert", source, tmp_path / "base", "--model", "base", "--overwrite")[1]
    assert everything_in(tmp_path) == before
    assert cli("convert", source, "base/new", "--model", "base")[0] == 0
    torch.testing.assert_close(tensors_in(tmp_path / "base" / "new"), tensors_in(source))
