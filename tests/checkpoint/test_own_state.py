"""What a rank has for itself is kept and given back, or the save is refused. Nothing is left to the lowest rank."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from tests.checkpoint.test_state_dict import Stateful
from tests.support import models, ranks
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
    with pytest.warns(dg.DistgroupsWarning, match="each of the 2 ranks had its own"):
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


def mixture(is_sharded):
    """Under `is_sharded` each pair of ranks shards an expert of its own."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"router": nn.Linear(4, 4), "experts": nn.Embedding(1000, 8)})
    catalog = dg.Catalog.of(model)
    if is_sharded:
        fully_shard(model.experts, mesh=dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("own", "dp"))["dp"])
        assert model.experts.weight.to_local().shape == (500, 8)
    return catalog, model, torch.optim.AdamW(model.parameters())


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def step_experts(model, optimizer, gradient):
    """Only one element gets it."""
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    local(model.experts.weight.grad)[101, 3] = gradient
    optimizer.step()
    return [local(one).clone() for one in (model.experts.weight, optimizer.state[model.experts.weight]["exp_avg"])]


def undeclared_experts(writer, is_sharded, folder):
    catalog, model, optimizer = mixture(is_sharded)
    with (
        warnings.catch_warnings(record=True) as said,
        dg.Checkpoints(folder / "Checkpoints", catalog, model, optimizer) as run,
    ):
        for step, gradient in enumerate([1, 1, dist.get_rank() - 1.5, 1]):
            step_experts(model, optimizer, gradient)
            run.save(step)
        dg.save(catalog, model, folder / "save", optimizer)
    _, fresh, fresh_optimizer = mixture(is_sharded)
    dg.load(catalog, fresh, folder / writer, fresh_optimizer)
    expected = step_experts(model, optimizer, 1)
    torch.testing.assert_close(step_experts(fresh, fresh_optimizer, 1), expected, rtol=0, atol=0)
    return expected[1][101, 3].item(), [str(one.message) for one in said if one.category is dg.DistgroupsWarning]


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_parameters_that_no_wrapper_keeps_equal_are_kept_for_each_rank(writer, is_sharded, tmp_path):
    world = 4 if is_sharded else 2
    moments, said = zip(*ranks.run(world, undeclared_experts, writer, is_sharded, tmp_path), strict=True)
    assert len(set(moments)) == world
    assert ['Layout(local=distgroups.where("experts.*"))' in one for one in said[0]] == [True, True]
    catalog, model, _ = mixture(False)
    lost = f"each of the {world} ranks had its own experts.weight"
    with pytest.raises(dg.CheckpointError, match=f"{lost}.*strict=False"):
        dg.load(catalog, model, tmp_path / writer)
    with pytest.warns(dg.DistgroupsWarning, match=lost):
        dg.load(catalog, model, tmp_path / writer, strict=False)


def loads_under_ddp(folder):
    catalog, model, _ = mixture(False)
    with warnings.catch_warnings(record=True) as said:
        dg.load(catalog, DistributedDataParallel(model), folder, strict=False)
    return model.experts.weight[101, 3].item(), ["wrapped in another way" in str(one.message) for one in said]


def test_a_wrappers_replicas_are_not_given_different_values(tmp_path):
    ranks.run(2, undeclared_experts, "save", False, tmp_path)
    (first, said), (second, unsaid) = ranks.run(2, loads_under_ddp, tmp_path / "save")
    assert (first, said, unsaid) == (second, [True], [])


def resumes_under_ddp(folder):
    catalog, model, optimizer = mixture(False)
    before = model.experts.weight.detach().clone()
    wrapped = DistributedDataParallel(model) if dist.is_initialized() else model
    run = dg.Checkpoints(folder, catalog, wrapped, optimizer)
    with pytest.raises(dg.CheckpointError, match=r"(?s)own experts\.weight.*would drop.*strict=False") as refusal:
        run.resume()
    assert torch.equal(model.experts.weight, before)
    with warnings_as("ignore"):
        assert run.resume(strict=False) == 3
    return str(refusal.value)


def test_a_resume_refuses_to_drop_what_a_rank_had_for_itself(tmp_path):
    ranks.run(2, undeclared_experts, "save", False, tmp_path)
    first, second = ranks.run(2, resumes_under_ddp, tmp_path / "Checkpoints")
    assert first == second
    assert "wrapped in another way" in first
    assert "the number of ranks is now 1" in resumes_under_ddp(tmp_path / "Checkpoints")


def stepped_apart(folder):
    catalog, model, optimizer = mixture(False)
    for _ in range(dist.get_rank() + 1):
        step_experts(model, optimizer, 1)
    with pytest.raises(dg.CheckpointError, match=r"have stepped .* differently"):
        dg.save(catalog, model, folder, optimizer)
    return folder.exists()


def test_step_counts_that_differ_between_ranks_are_refused(tmp_path):
    assert ranks.run(2, stepped_apart, tmp_path / "new") == [False, False]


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
    with warnings_as("ignore"):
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


def late_values_in_stages(folder):
    layout = dg.Layout(stage=dist.get_rank() // 2)
    model, fresh = (nn.ModuleDict({str(layout.stage): Lazy()}) for _ in range(2))
    catalog = dg.Catalog.of(model)
    for param in model.parameters():
        param.data.fill_(1)
    model[str(layout.stage)](torch.tensor([3.0, 5.0 + layout.stage]))
    dg.save(catalog, model, folder, layout=layout)
    dg.load(catalog, fresh, folder, layout=layout)
    return fresh[str(layout.stage)].first_input.tolist(), fresh[str(layout.stage)].scale.item()


def test_each_stage_gets_the_values_that_its_own_modules_gained(tmp_path):
    assert ranks.run(4, late_values_in_stages, tmp_path) == [([3, 5], 5)] * 2 + [([3, 6], 6)] * 2


def test_extra_and_the_config_are_saved_as_they_are_at_each_step(tmp_path):
    model = models.llama()
    with dg.Checkpoints(tmp_path, dg.Catalog.of(model), model) as run:
        run.save(1)
        model.generation_config.max_new_tokens = 77
        run.save(2, extra={"loss": torch.ones((), requires_grad=True) * 3})
        assert run.resume() == 2
    assert run.extra["loss"].item() == 3
    assert json.loads(Path(run.path(), "generation_config.json").read_text())["max_new_tokens"] == 77


def warned_as_errors(folder):
    model = DistributedDataParallel(nn.Linear(2, 2))
    catalog, optimizer = dg.Catalog.of(model), torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings_as("error"), dg.Checkpoints(folder, catalog, model, optimizer, timeout=20) as run:
        run.save(1)
        optimizer.param_groups[0]["lr"] = 0.5
        with pytest.raises(dg.RankError, match="Options differ"):
            run.resume()
        model.module.bias.data.fill_(torch.nan)
        run.save(2)
        with pytest.raises(dg.RankError, match="hold NaN"):
            run.save(3)


def test_a_runs_warning_that_is_set_to_raise_does_so_on_every_rank(tmp_path):
    assert ranks.run(2, warned_as_errors, tmp_path) == [None, None]


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def saves_objects_that_differ(folder):
    model, rank = DistributedDataParallel(nn.Linear(2, 2)), dist.get_rank()
    objects = {
        "ema": Holder(weight=torch.ones(2), mean=torch.full((2,), rank + 3.0)),
        "position": Holder(at=torch.tensor(rank + 5.0)),
    }
    with dg.Checkpoints(folder, dg.Catalog.of(model), model, state=objects) as run:
        run.save(1)


def test_on_another_number_of_ranks_an_average_is_the_lowest_ranks_and_a_position_stays(tmp_path):
    ranks.run(2, saves_objects_that_differ, tmp_path)
    model, objects = nn.Linear(2, 2), {"ema": Holder(), "position": Holder(at=0)}
    with pytest.warns(dg.DistgroupsWarning) as said:
        dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state=objects).resume()
    assert {key: value.tolist() for key, value in objects["ema"].state.items()} == {"weight": [1, 1], "mean": [3, 3]}
    assert objects["position"].state == {"at": 0}
    assert "state['ema'] differ by rank" in str(said[0].message)


def half_frozen():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    return dg.Catalog.of(model), model, torch.optim.Adagrad(model.parameters())


def test_trainable_only_keeps_a_layer_that_was_trained_and_is_frozen_again(tmp_path):
    catalog, model, optimizer = half_frozen()
    with dg.Checkpoints(tmp_path, catalog, model, optimizer, trainable_only=True, keep=1) as run:
        run.save(1)
        model[0].requires_grad_(True)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        model[0].requires_grad_(False)
        run.save(2)
    for step in (3, 4):  # each restart begins with it frozen
        _, fresh, _ = half_frozen()
        assert not torch.equal(fresh[0].weight, model[0].weight)
        with warnings_as("ignore"), dg.Checkpoints(tmp_path, catalog, fresh, trainable_only=True, keep=1) as run:
            run.resume(strict=False)
            run.save(step)
        assert torch.equal(fresh[0].weight, model[0].weight)
    assert dg.load(catalog, fresh, tmp_path) == dg.LoadResult(extra={"step": 4})
    assert "2.weight" not in json.loads(Path(run.path(), "manifest.json").read_text())["model"]["digests"]


def with_sharded_buffer(values):
    model = nn.Linear(4, 4)
    mesh = dist.init_device_mesh("cpu", (2, 2))
    model.register_buffer("load", DTensor.from_local(values, mesh, [Replicate(), Shard(0)], run_check=False))
    assert model.load.shape == (4,)
    return model


def sharded_buffer_comes_back(writer, differs, folder):
    torch.manual_seed(0)
    model = with_sharded_buffer(torch.full((2,), float(dist.get_rank() if differs else dist.get_rank() % 2)))
    fresh = with_sharded_buffer(torch.full((2,), 9.0))
    write(writer, folder, dg.Catalog.of(model), model)
    dg.load(dg.Catalog.of(fresh), fresh, folder)
    whole = nn.Linear(4, 4)
    whole.register_buffer("load", torch.zeros(4))
    with warnings.catch_warnings(record=True) as said:
        dg.load(dg.Catalog.of(whole), whole, folder, strict=False)
    return fresh.load.to_local()[0].item(), any("wrapped in another way" in str(one.message) for one in said)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_shard_of_a_buffer_is_a_ranks_own_only_where_its_replicas_differ(writer, tmp_path):
    found = ranks.run(4, sharded_buffer_comes_back, writer, True, tmp_path / "differing")
    assert found == [(0, True), (1, False), (2, False), (3, False)]
    found = ranks.run(4, sharded_buffer_comes_back, writer, False, tmp_path / "equal")
    assert found == [(0, False), (1, False), (0, False), (1, False)]


def test_hundreds_of_resumes_leave_a_loader_usable(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, loader = nn.Linear(2, 2), StatefulDataLoader(range(3), batch_size=None)
    next(iter(loader))
    with dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"data": loader}) as run:
        run.save(1)
        run.wait()
        for _ in range(400):
            run.resume()
        assert list(loader) == [1, 2]


def with_own_queue():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    model.register_buffer("queue", torch.full((3,), float(dist.get_rank() if dist.is_initialized() else 9)))
    return dg.Catalog.of(model), model


def saves_own_queues(folder):
    catalog, model = with_own_queue()
    write("Checkpoints", folder / "own", catalog, model)
    wrapped = DistributedDataParallel(model)
    model.queue.fill_(dist.get_rank())
    write("Checkpoints", folder / "broadcast", catalog, wrapped)


def test_a_runs_own_buffers_are_not_dropped_silently_on_another_number_of_ranks(tmp_path):
    ranks.run(2, saves_own_queues, tmp_path)
    catalog, model = with_own_queue()
    with pytest.warns(dg.DistgroupsWarning, match="each of the 2 ranks had its own buffers"):
        dg.load(catalog, model, tmp_path / "own")
    assert model.queue.tolist() == [0, 0, 0]
    with warnings_as("error"):
        dg.load(catalog, model, tmp_path / "broadcast")
    with pytest.warns(dg.DistgroupsWarning) as said:
        dg.Checkpoints(tmp_path / "own", catalog, model).resume()
    assert any("own buffers" in str(one.message) for one in said)


def saves_partial_state_while_ranks_differ(folder):
    model = nn.ParameterList([DTensor.from_local(torch.zeros(3), dist.init_device_mesh("cpu", (2,)), [Replicate()])])
    model.register_buffer("late", None)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    share = DTensor.from_local(torch.full((3,), dist.get_rank() + 1.0), model[0].device_mesh, [Partial()])
    optimizer.state[model[0]]["momentum_buffer"] = share
    with dg.Checkpoints(folder, dg.Catalog.of(model), model, optimizer, timeout=20) as run:
        run.save(1)
        with pytest.raises(dg.CheckpointError, match="extra cannot be saved"):
            run.save(2, extra={"lock": object() if dist.get_rank() == 0 else 0})
        if dist.get_rank() == 1:
            model.late = torch.ones(1)
        run.save(3)
        run.resume()
    return optimizer.state[model[0]]["momentum_buffer"].full_tensor().tolist()


def test_partial_state_is_summed_only_once_all_ranks_have_come(tmp_path):
    assert ranks.run(2, saves_partial_state_while_ranks_differ, tmp_path) == [[3, 3, 3]] * 2
