"""Other jobs, links, damaged manifests, odd paths and diverged runs."""

import contextlib
import json
import os
import random
import resource
import shutil
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from tests.checkpoint.test_saving import MANY_FILES, ONE_FILE, listing, save_seed, seed_in
from tests.support import models, ranks
from tests.support.jobs import Job
from tests.test_stored_formats import SAMPLES, sample_model


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("limit", [ONE_FILE, MANY_FILES])
def test_a_save_into_a_folder_of_links_leaves_their_targets_alone(limit, tmp_path):
    first, second = tmp_path / "run1", tmp_path / "run2"
    save_seed(0, first, limit)
    second.mkdir()
    for path in first.iterdir():
        (second / path.name).symlink_to(path)
    before = contents(first)
    assert seed_in(second) == 0
    save_seed(1, second, limit)
    assert contents(first) == before
    assert (seed_in(first), seed_in(second)) == (0, 1)
    assert not any(path.is_symlink() for path in second.iterdir())


def jobs_of_one_rank(folder):
    """Ranks 0 and 1 each save as a job of their own, while rank 2 loads."""
    rank, seeds = dist.get_rank(), []
    dist.barrier()
    dist.destroy_process_group()
    deadline = time.monotonic() + 30
    for turn in range(12) if rank < 2 else ():
        try:
            save_seed(rank + 1, folder, [ONE_FILE, MANY_FILES, MANY_FILES][turn % 3])
        except dg.CheckpointError as error:
            assert "has taken over" in str(error)
    (folder.parent / f"done-{rank}").touch()
    while rank == 2 and len(list(folder.parent.glob("done-*"))) < 3 and time.monotonic() < deadline:
        seeds.append(seed_in(folder))
    return seeds


def test_while_jobs_take_a_folder_from_each_other_a_reader_always_gets_a_whole_checkpoint(tmp_path):
    save_seed(0, folder := tmp_path / "checkpoint")
    seeds = ranks.run(3, jobs_of_one_rank, folder, env={"RANKS_LEAVE_ALONE": "1"})[2]
    assert seeds
    assert seed_in(folder) in (1, 2)
    assert len(list(folder.glob("distgroups-*"))) == 1


def replaced_meanwhile(folder, moment):
    """Another job replaces the checkpoint once rank 0 has opened it."""
    from distgroups.checkpoint.loading import load

    job, original, calls = Job("fsdp2", make=lambda: models.tiny(seed=9)), load.Checkpoint.open, []

    def swap():
        dist.barrier()
        if dist.get_rank() == 0:
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            shutil.copytree(folder.parent / "new", folder, dirs_exist_ok=True)
        dist.barrier()

    @contextlib.contextmanager
    def open_around_the_swap(*args):
        calls.append(args)
        opens_late = moment == "between the ranks" and dist.get_rank() == 1
        if len(calls) == 1 and opens_late:
            swap()
        with original(*args) as opened:
            if len(calls) == 1 and not opens_late:
                swap()
            yield opened

    load.Checkpoint.open = open_around_the_swap
    seed = dg.load(job.plan, job.model, folder, job.optimizer).extra["seed"]
    return seed, models.distance(job.weights(), dict(models.tiny(seed).named_parameters()))


@ranks.on_both_stores
@pytest.mark.parametrize(("moment", "seed"), [("after both", 0), ("between the ranks", 1)])
def test_all_ranks_load_the_same_whole_save_while_it_is_replaced(moment, seed, tmp_path):
    save_seed(0, tmp_path / "checkpoint")
    save_seed(1, tmp_path / "new")
    assert ranks.same(ranks.run(2, replaced_meanwhile, tmp_path / "checkpoint", moment)) == (seed, 0)


def manifest_of(folder):
    return next(folder.glob("*/manifest.json"))


def test_any_changed_digit_of_a_manifest_is_an_error(tmp_path):
    save_seed(0, tmp_path)
    path, model = manifest_of(tmp_path), models.tiny()
    sound, catalog = path.read_bytes(), dg.Catalog.of(model)
    digits = [at for at, byte in enumerate(sound) if chr(byte).isdigit()]
    for at in [digits[0], digits[-1], *random.Random(0).sample(digits, 100)]:
        path.write_bytes(sound[:at] + str((int(chr(sound[at])) + 1) % 10).encode() + sound[at + 1 :])
        with pytest.raises(dg.CheckpointError, match="damaged"):
            dg.load(catalog, model, tmp_path)


@pytest.mark.parametrize("limit", [ONE_FILE, MANY_FILES])
@pytest.mark.parametrize("damage", [b"", b"[]", b'{"version": 1}', b'{"version": "2"}', b"\xff\xfe"])
def test_after_a_damaged_manifest_the_advice_works_and_so_does_the_next_save(damage, limit, tmp_path):
    save_seed(0, tmp_path, limit)
    manifest_of(tmp_path).write_bytes(damage)
    with pytest.raises(dg.CheckpointError, match=r"pass the \.safetensors files"):
        seed_in(tmp_path)
    model = models.tiny(seed=1)
    with pytest.warns(dg.DistgroupsWarning, match="not compared"):
        dg.load(dg.Catalog.of(model), model, sorted(tmp_path.glob("*.safetensors")))
    assert models.distance(model.state_dict(), models.tiny().state_dict()) == 0
    save_seed(2, tmp_path)
    assert seed_in(tmp_path) == 2
    assert len(listing(tmp_path)) == 3


def test_a_later_releases_checkpoint_is_not_replaced(tmp_path):
    save_seed(0, tmp_path)
    manifest_of(tmp_path).write_text('{"version": 99}')
    before = contents(tmp_path)
    with pytest.raises(dg.CheckpointError, match="Upgrade"):
        save_seed(1, tmp_path)
    assert contents(tmp_path) == before


def mutate(data, generator):
    """Misspell, drop or replace one thing, anywhere."""
    node = data
    while True:
        key = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and generator.random() < 0.8):
            break
        node = node[key]
    how = generator.randrange(4)
    if how == 0 and isinstance(node, dict):
        node[f"{key}x"] = node.pop(key)
    elif how == 1:
        del node[key]
    else:
        node[key] = generator.choice(
            [None, True, -1, 3, 0.5, 1e300, "", "x", "int8", "../x", [], [[]], [1], {}, {"a": 1}]
        )


@pytest.mark.filterwarnings("ignore")
def test_any_version_1_manifest_gives_a_result_or_our_error(tmp_path):
    """Version 1 has no checksum to turn these away."""
    folder = shutil.copytree(SAMPLES / "one_file", tmp_path / "checkpoint")
    sound, generator, outcomes = manifest_of(folder).read_text(), random.Random(0), set()
    plan = dg.Plan.from_file(dg.Catalog.of(sample_model()), SAMPLES / "recipe.yaml")
    for _ in range(int(os.environ.get("FUZZ_ROUNDS", "600"))):
        mutate(data := json.loads(sound), generator)
        manifest_of(folder).write_text(json.dumps(data))
        model = sample_model()
        optimizer = torch.optim.AdamW(plan.groups(model))
        try:
            dg.load(plan, model, folder, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
            outcomes.add("loaded")
        except dg.CheckpointError:
            assert model[0].weight[0, 0] == 0
            assert not optimizer.state
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_any_tensor_file_header_gives_a_result_or_our_error(tmp_path):
    save_seed(0, tmp_path)
    path, generator, model = tmp_path / "model.safetensors", random.Random(0), models.tiny()
    sound, catalog, refused = path.read_bytes(), dg.Catalog.of(model), 0
    length = int.from_bytes(sound[:8], "little")
    for _ in range(200):
        mutate(header := json.loads(sound[8 : 8 + length]), generator)
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + sound[8 + length :])
        try:
            dg.load(catalog, model, tmp_path)
        except dg.CheckpointError:
            refused += 1
    assert refused > 150
    assert models.distance(model.state_dict(), models.tiny().state_dict()) == 0


def test_home_is_expanded_and_a_url_is_no_folder(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_seed(0, "~/checkpoint")
    assert seed_in("~/checkpoint") == seed_in(tmp_path / "home" / "checkpoint") == 0
    for use in (lambda path: save_seed(0, path), seed_in):
        with pytest.raises(dg.CheckpointError, match="lost a slash"):
            use(Path("s3://bucket/ck"))
        with pytest.raises(dg.CheckpointError, match="Protocol not known"):
            use("nonesuch://bucket/ck")
    save_seed(1, "memory://bucket/ck")
    assert seed_in("memory://bucket/ck") == 1
    assert cli("digest", "memory://bucket/ck", "--version", 2)[0] == 0
    assert seed_in(f"file://{tmp_path}/home/checkpoint") == 0
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def with_few_descriptors(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    model = nn.ParameterList(torch.ones(1) for _ in range(200))
    dg.save(dg.Catalog.of(model), model, folder, max_file_bytes=1)
    before = len(os.listdir("/dev/fd"))
    dg.load(dg.Catalog.of(model), model, folder)
    return len(list(folder.glob("model-*"))), len(os.listdir("/dev/fd")) - before


def test_a_checkpoint_may_have_more_files_than_a_process_may_open_at_first(tmp_path):
    assert ranks.same(ranks.run(2, with_few_descriptors, tmp_path)) == (200, 0)


def our_warnings(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught if warning.category is dg.DistgroupsWarning]


def diverged(folder, where):
    job = Job("fsdp2").train(1)

    def save(name, seed, **kwargs):
        return our_warnings(
            lambda: dg.save(job.plan, job.model, folder / name, job.optimizer, extra={"seed": seed}, **kwargs)
        )

    def saved_seed():
        return dg.load(job.plan, Job("fsdp2").model, folder / "good").extra["seed"]

    assert save("good", 0) == []
    weight = job.module.embed.weight
    if dist.get_rank() == 1:
        (weight if where == "weight" else job.optimizer.state[weight]["exp_avg"])._local_tensor.data[0, 0] = torch.nan
    with pytest.raises(dg.CheckpointError, match=r"embed\.weight\S* hold NaN.*allow_nan=True"):
        save("good", 1)
    assert saved_seed() == 0
    said = save("new", 2) + save("new", 3)  # and one that is no better may be replaced
    assert save("good", 4, allow_nan=True) == []
    assert saved_seed() == 4
    return ["hold NaN" in message for message in said]


@ranks.on_both_stores
@pytest.mark.parametrize("where", ["weight", "moment"])
def test_nan_on_one_rank_does_not_replace_a_good_checkpoint(where, tmp_path):
    assert ranks.run(2, diverged, tmp_path, where) == [[True, True], []]


def test_infinite_weights_are_a_warning_and_an_infinite_mask_is_none(tmp_path):
    model = nn.PReLU()
    model.register_buffer("mask", torch.tensor(-torch.inf))
    assert our_warnings(lambda: dg.save(dg.Catalog.of(model), model, tmp_path)) == []
    model.weight.data.fill_(torch.inf)
    with pytest.warns(dg.DistgroupsWarning, match="^weight hold infinite"):
        dg.save(dg.Catalog.of(model), model, tmp_path)


def extras(folder):
    model, rank = models.tiny(), dist.get_rank()
    given = [{"step": 1, "best": float("nan")}, {"step": 1} if rank == 0 else None, {"step": 1, "pos": rank}]
    return [
        our_warnings(lambda extra=extra: dg.save(dg.Catalog.of(model), model, folder, extra=extra)) for extra in given
    ]


@ranks.on_both_stores
def test_extra_that_differs_between_ranks_is_a_warning(tmp_path):
    (alike, first_alone, (said,)), others = ranks.run(2, extras, tmp_path)
    assert (alike, first_alone, others) == ([], [], [[], [], []])
    assert "between ranks in 'pos'." in said


def test_nan_and_infinity_in_extra_come_back(tmp_path):
    model = models.tiny()
    dg.save(dg.Catalog.of(model), model, tmp_path, extra={"losses": [float("nan"), float("inf")]})
    assert str(dg.load(dg.Catalog.of(model), model, tmp_path).extra) == "{'losses': [nan, inf]}"


@pytest.mark.parametrize("damage", [lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: data[:-1]])
def test_the_digest_command_checks_the_optimizer_files(damage, tmp_path, cli):
    model = models.tiny()
    plan = models.plan_of(model)
    optimizer = models.adamw(plan.groups(model))
    model(models.batch(0)).backward()
    optimizer.step()
    dg.save(plan, model, tmp_path, optimizer)
    assert cli("digest", tmp_path, "--version", 1)[0] == cli("digest", tmp_path, "--version", 2)[0] == 0
    path = next(tmp_path.glob("*/optimizer-*"))
    path.write_bytes(damage(path.read_bytes()))
    status, said = cli("digest", tmp_path, "--version", 2)
    assert status == 1
    assert "exp_avg" in said or "truncated" in said
