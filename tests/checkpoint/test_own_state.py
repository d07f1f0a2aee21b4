"""What a rank has for itself is kept and given back, or the save is refused. Nothing is left to the lowest rank."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from tests.checkpoint.test_state_dict import Stateful
from tests.support import ranks
from tests.support.warning_filters import warnings_as

WRITERS = ["save", "Checkpoints"]


def write(writer, folder, catalog, model, optimizer=None, **kwargs):
    if writer == "save":
        dg.save(catalog, model, folder, optimizer, **kwargs)
    else:
        with dg.Checkpoints(folder, catalog, model, optimizer, **kwargs) as run:
            run.save(1)


def with_own_values(seed):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Stateful({"seen": torch.arange(seed)}))
    model.register_buffer("tokens", torch.tensor(seed))
    model[1].running_mean += seed
    return model


def own_values(model):
    return model.tokens.item(), model[1].running_mean.tolist(), model[2].state["seen"].tolist()


def own_values_come_back(writer, folder):
    model, fresh = with_own_values(dist.get_rank() + 1), with_own_values(7)
    catalog = dg.Catalog.of(model)
    for one in (model, fresh):
        fully_shard(one, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    assert model[0].weight.to_local().numel() < 16
    with warnings_as("error"):
        write(writer, folder, catalog, model)
        dg.load(catalog, fresh, folder)
    return own_values(fresh)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_rank_gets_back_its_own_buffers_and_extra_state(writer, tmp_path):
    found = ranks.run(3, own_values_come_back, writer, tmp_path)
    assert found == [(seed, [seed] * 4, list(range(seed))) for seed in (1, 2, 3)]


def test_on_another_number_of_ranks_all_get_the_lowest_ranks_with_a_warning(tmp_path):
    ranks.run(2, own_values_come_back, "save", tmp_path)
    model = with_own_values(7)
    with pytest.warns(dg.DistgroupsWarning, match="saved by 2 ranks"):
        dg.load(dg.Catalog.of(model), model, tmp_path)
    assert own_values(model) == (1, [1] * 4, [0])
    dg.save(dg.Catalog.of(model), model, tmp_path)
    assert not list(tmp_path.glob("*/rank-*"))


def loads_damaged(folder):
    model = with_own_values(7)
    with pytest.raises(dg.CheckpointError, match="do not match the digests"):
        dg.load(dg.Catalog.of(model), model, folder)
    return model.tokens.item()


def test_a_damaged_own_file_is_refused_before_anything_changes(tmp_path):
    ranks.run(2, own_values_come_back, "save", tmp_path)
    (file,) = tmp_path.glob("*/rank-00001.safetensors")
    file.write_bytes(file.read_bytes().replace(torch.full((4,), 2.0).numpy().tobytes(), bytes(16)))
    assert ranks.run(2, loads_damaged, tmp_path) == [7, 7]


def saves_under_ddp(folder):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    wrapped = DistributedDataParallel(model)
    wrapped(torch.randn(3, 4) + dist.get_rank())
    dg.save(dg.Catalog.of(model), wrapped, folder)
    return model[1].running_mean.tolist()


def test_buffers_that_ddp_is_about_to_overwrite_get_no_file(tmp_path):
    first, second = ranks.run(2, saves_under_ddp, tmp_path)
    assert first != second
    assert not list(tmp_path.glob("*/rank-*"))


def differs_later(folder):
    """One element is enough, also in a save that reuses the ranks' agreement."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"router": nn.Linear(4, 4), "experts": nn.Embedding(1000, 8)})
    with dg.Checkpoints(folder, dg.Catalog.of(model), model, keep=1) as run:
        run.save(1)
        run.save(2)
        model.experts.weight.data[501, 3] += dist.get_rank()
        with pytest.raises(dg.CheckpointError) as caught:
            run.save(3)
    return str(caught.value), run.steps()


def test_parameters_that_no_wrapper_keeps_equal_are_refused_as_soon_as_they_differ(tmp_path):
    message, steps = ranks.same(ranks.run(2, differs_later, tmp_path))
    assert 'Layout(local=distgroups.where("experts.*"))' in message
    assert steps == [2]


def state_on_its_owner(writer, folder):
    """As hand-written distributed Muons keep it."""
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    wrapped, catalog, rank = DistributedDataParallel(model), dg.Catalog.of(model), dist.get_rank()
    optimizer, fresh = (torch.optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    optimizer.state[model[rank].weight]["momentum_buffer"] = torch.full((4, 4), rank + 1.0)
    with pytest.raises(dg.CheckpointError, match=r"1\.weight have optimizer state .* would be lost"):
        write(writer, folder, catalog, wrapped, optimizer)
    layout = dg.Layout(local=dg.where("*"))
    write(writer, folder, catalog, wrapped, optimizer, layout=layout)
    dg.load(catalog, wrapped, folder, fresh, layout=layout)
    return [fresh.state[layer.weight].get("momentum_buffer", torch.zeros(())).mean().item() for layer in model]


@pytest.mark.parametrize("writer", WRITERS)
def test_optimizer_state_that_the_lowest_rank_lacks_is_refused_with_a_layout_that_keeps_it(writer, tmp_path):
    assert ranks.run(2, state_on_its_owner, writer, tmp_path) == [[1, 0], [0, 2]]


def average_on_each_rank(folder):
    model = DistributedDataParallel(nn.Linear(4, 4))
    average, fresh = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
    with warnings_as("error"):
        with dg.Checkpoints(folder, dg.Catalog.of(model), model, state={"ema": average}) as run:
            for step in range(3):
                average.weight.data.fill_(step * (dist.get_rank() + 1))
                run.save(step)
        with dg.Checkpoints(folder, dg.Catalog.of(model), model, state={"ema": fresh}) as run:
            run.resume()
    return fresh.weight.unique().tolist()


def test_a_further_model_that_no_wrapper_keeps_equal_is_kept_for_each_rank(tmp_path):
    assert ranks.run(2, average_on_each_rank, tmp_path) == [[2], [4]]


class Lazy(nn.Linear):
    """It has a buffer and a value of its own only once it has run."""

    def __init__(self, takes_it=True):
        super().__init__(2, 2)
        self.register_buffer("first_input", None)
        self.scale, self.takes_it = None, takes_it

    def forward(self, x):
        self.first_input, self.scale = x, x.max()
        return super().forward(x)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.scale is not None:
            destination[f"{prefix}scale"] = self.scale

    def _load_from_state_dict(self, state, prefix, *args):
        if self.takes_it:
            self.scale = state.pop(f"{prefix}scale", None)
        super()._load_from_state_dict(state, prefix, *args)


def saved_before_and_after_running(folder):
    model = nn.Sequential(Lazy())
    catalog = dg.Catalog.of(model)
    with dg.Checkpoints(folder, catalog, model) as run:
        run.save(1)
        model(torch.tensor([3.0, 5.0]))
        run.save(2)
    return catalog


@pytest.mark.filterwarnings("error::distgroups.DistgroupsWarning")
def test_what_a_state_dict_gains_after_the_first_save_is_saved_and_goes_to_a_fresh_model(tmp_path):
    catalog, fresh = saved_before_and_after_running(tmp_path), nn.Sequential(Lazy())
    assert dg.Checkpoints(tmp_path, catalog, fresh).resume() == 2
    assert (fresh[0].first_input.tolist(), fresh[0].scale.item()) == ([3, 5], 5)


def test_a_module_that_does_not_take_such_a_value_is_refused_before_anything_changes(tmp_path):
    catalog, fresh = saved_before_and_after_running(tmp_path), nn.Sequential(Lazy(takes_it=False))
    before = fresh[0].weight.clone()
    with pytest.raises(dg.CheckpointError, match=r"unexpected: 0\.scale"):
        dg.Checkpoints(tmp_path, catalog, fresh).resume()
    assert torch.equal(fresh[0].weight, before)
    assert fresh[0].first_input is None


def changing_job(backend, folder):
    """Each change is followed by a save of both kinds."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), Lazy(), Stateful([]))
    model.register_buffer("table", torch.zeros(1))
    catalog = dg.Catalog.of(model)
    wrapped = DistributedDataParallel(model) if backend == "ddp" else model
    if backend == "fsdp2":
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
        assert model[0].weight.to_local().shape == (1, 2)
    optimizer = torch.optim.AdamW(model[1].parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def step():
        for param in model.parameters():
            param.grad = torch.ones_like(param) if param.requires_grad else None
        optimizer.step()
        scheduler.step()

    changes = [
        lambda: None,
        step,
        step,
        lambda: setattr(model[1], "scale", torch.tensor(2.0)),
        lambda: setattr(model[1], "first_input", torch.ones(2)),
        lambda: model[2].state.append(torch.ones(3)),
        lambda: model[2].state.append("text"),
        lambda: setattr(model, "table", torch.ones(5)),
        lambda: model[0].requires_grad_(True),
        lambda: optimizer.param_groups[0].update(amsgrad=False, note="changed"),
        lambda: setattr(model[1], "scale", None),
    ]
    with dg.Checkpoints(folder / "run", catalog, wrapped, optimizer, scheduler=scheduler) as run:
        for number, change in enumerate(changes):
            change()
            run.save(number)
            dg.save(catalog, wrapped, folder / str(number), optimizer, scheduler=scheduler, extra={"step": number})
    return [run.path(number) for number in range(len(changes))]


def without_files(manifest):
    return {key: value for key, value in manifest.items() if key not in ("id", "files", "optimizer_files", "sha256")}


@pytest.mark.parametrize("backend", ["ddp", "fsdp2"])
def test_save_and_checkpoints_describe_one_job_alike_as_it_changes(backend, tmp_path):
    steps = ranks.same(ranks.run(2, changing_job, backend, tmp_path))
    of_run = [without_files(json.loads(Path(step, "manifest.json").read_text())["model"]) for step in steps]
    for number, described in enumerate(of_run):
        (manifest,) = (tmp_path / str(number)).glob("*/manifest.json")
        assert described == without_files(json.loads(manifest.read_text()))
    assert len({json.dumps(described | {"extra": None}) for described in of_run}) == len(steps)
