"""Optimizer state by name survives another backend, world size and grouping."""

import warnings

import pytest
import torch

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.support.backends import WORLDS
from tests.support.jobs import Job


def first_half(backend, folder, **kwargs):
    job = Job(backend, **kwargs).train(3)
    dg.save(job.plan, job.model, folder, job.optimizer, scheduler=job.scheduler, extra={"step": 3}, max_file_bytes=3000)
    assert dg.digest(job.catalog, job.model, version=2) == dg.digest(job.catalog, folder, version=2)
    return job.train(3).weights()


def second_half(backend, folder, **kwargs):
    job = Job(backend, **{"make": lambda: models.tiny(seed=1), **kwargs})
    params = job.catalog.bind(job.model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = dg.load(job.plan, job.model, folder, job.optimizer, scheduler=job.scheduler)
    assert all(param is params[name] for name, param in job.catalog.bind(job.model).items())
    assert dg.verify(job.plan, job.model, job.optimizer).findings == ()
    job.steps = result.extra["step"]
    return job.train(3).weights(), result, [str(w.message) for w in caught if w.category is dg.DistgroupsWarning]


@pytest.mark.slow
@ranks.on_both_stores
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("ddp", "zero3"),
        ("fsdp1", "zero2"),
        ("fsdp2", "zero1"),
        ("zero1", "fsdp1"),
        ("zero2", "ddp"),
        ("zero3", "fsdp2"),
        ("hsdp", "zero_init"),
        ("fsdp2_tp", "zero0"),
        ("zero0", "fsdp2_tp"),
        ("zero2_robin", "hsdp"),
        ("zero3_subgroups", "fsdp1_HYBRID_SHARD"),
        ("fsdp1_HYBRID_SHARD", "zero3_subgroups"),
        ("tp", "zero2_offload"),
        ("zero3_offload", "tp"),
    ],
)
def test_three_steps_here_and_three_there_match_six_in_one_process(source, target, tmp_path):
    ranks.run(WORLDS[source], first_half, source, tmp_path, scheduled=True)
    expected = models.reference(steps=6, scheduled=True)
    for weights, result, said in ranks.run(
        4 if WORLDS[target] == 4 else 2, second_half, target, tmp_path, scheduled=True
    ):
        assert models.distance(weights, expected) < 5e-6
        assert (result, said) == (dg.LoadResult(extra={"step": 3}), [])


@pytest.mark.slow
@ranks.on_both_stores
@pytest.mark.parametrize("backend", ["zero0", "zero1", "zero1_fp32_grads", "zero2", "zero3", "fsdp2"])
def test_bf16_with_master_weights_resumes_bit_for_bit(backend, tmp_path):
    uninterrupted = ranks.run(3, first_half, backend, tmp_path, bf16=True)[0]
    assert uninterrupted["embed.weight"].dtype == torch.bfloat16
    assert models.distance(ranks.run(3, second_half, backend, tmp_path, bf16=True)[0][0], uninterrupted) == 0


@ranks.on_both_stores
def test_a_model_in_full_precision_takes_the_master_weights(tmp_path):
    ranks.run(2, first_half, "zero2", tmp_path, bf16=True)
    model, rounded = models.tiny(), models.tiny()
    plan = models.plan_of(model)
    dg.load(plan, model, tmp_path, models.adamw(plan.groups(model)))
    dg.load(plan, rounded, tmp_path)
    assert not torch.equal(model.embed.weight, rounded.embed.weight)
    assert torch.equal(model.embed.weight.bfloat16().float(), rounded.embed.weight)


def by_role(model):
    return models.plan_of(model, split_by=("role", "layer"))


def backwards(plan, model):
    return [
        {**group, "params": group["params"][::-1], "param_names": group["param_names"][::-1]}
        for group in plan.groups(model)[::-1]
    ]


@pytest.mark.slow
@ranks.on_both_stores
@pytest.mark.parametrize("target", ["fsdp2", "zero2"])
def test_reordered_and_regrouped_parameters_keep_their_state(target, tmp_path):
    ranks.run(3, first_half, "zero2", tmp_path)
    weights = ranks.run(2, second_half, target, tmp_path, plan=by_role, groups=backwards)[0][0]
    assert models.distance(weights, models.reference(steps=6)) < 5e-6


def unfrozen_apart(model):
    """As the refusal advises."""
    return models.plan_of(model, dg.where("blocks.0.*").set(amsgrad=False))


@pytest.mark.slow
@ranks.on_both_stores
def test_newly_unfrozen_parameters_start_fresh_and_are_listed(tmp_path):
    model = models.tiny()
    optimizer = models.adamw(models.groups_by_hand(model))
    for step in range(6):
        model.blocks[0].requires_grad_(step >= 3)
        model(models.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    ranks.run(3, first_half, "fsdp1", tmp_path, make=models.frozen)
    for target, plan in (("fsdp2", models.plan_of), ("zero3", unfrozen_apart)):
        weights, result, said = ranks.run(2, second_half, target, tmp_path, plan=plan)[0]
        assert set(result.fresh) == {name for name in weights if name.startswith("blocks.0.")}
        assert models.distance(weights, dict(model.named_parameters())) < 5e-6
        assert said == []
    message = ranks.same(ranks.run(2, refused, "zero2", tmp_path))
    assert "blocks.0.gain" in message
    assert "would start at step 3" in message

    dg.save(models.plan_of(model), model, tmp_path, optimizer)
    message = ranks.same(ranks.run(2, refused, "zero2", tmp_path))
    assert "blocks.0.gain" in message
    assert "one count for the whole group" in message


def refused(backend, folder, **kwargs):
    job = Job(backend, **kwargs)
    before = dg.digest(job.catalog, job.model, version=2)
    with pytest.raises(dg.CheckpointError) as caught:
        dg.load(job.plan, job.model, folder, job.optimizer)
    assert dg.digest(job.catalog, job.model, version=2) == before
    return str(caught.value)


def trained(make_optimizer=models.adamw, steps=2, **defaults):
    model = models.tiny()
    plan = models.plan_of(model, **defaults)
    optimizer = make_optimizer(plan.groups(model))
    take_steps(model, optimizer, range(steps))
    return plan, model, optimizer


def take_steps(model, optimizer, steps):
    for step in steps:
        model(models.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


def momentum(groups):
    return torch.optim.SGD(groups, momentum=0.9)


@pytest.mark.parametrize(
    "make", [momentum, torch.optim.NAdam, torch.optim.Adagrad, torch.optim.RMSprop, torch.optim.Adafactor]
)
def test_other_optimizers_resume_exactly(make, tmp_path):
    plan, model, optimizer = trained(make)
    dg.save(plan, model, tmp_path, optimizer)
    _, resumed, second = trained(make, steps=1)
    dg.load(plan, resumed, tmp_path, second)
    take_steps(model, optimizer, [2, 3])
    take_steps(resumed, second, [2, 3])
    assert dg.digest(plan, model, version=2) == dg.digest(plan, resumed, version=2)


@ranks.on_both_stores
def test_state_that_cannot_move_is_refused_by_name(tmp_path):
    plan, model, optimizer = trained(torch.optim.Adafactor)
    dg.save(plan, model, tmp_path, optimizer)
    message = ranks.same(ranks.run(2, refused, "fsdp2", tmp_path, optimizer=torch.optim.Adafactor))
    assert "embed.weight" in message
    assert "whole tensor" in message
    with pytest.raises(dg.CheckpointError, match="saved from Adafactor, but now in AdamW"):
        dg.load(plan, model, tmp_path, models.adamw(plan.groups(model)))
    dg.save(plan, model, tmp_path)
    with pytest.raises(dg.CheckpointError, match="no optimizer state"):
        dg.load(plan, model, tmp_path, optimizer)


@pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning")
@pytest.mark.parametrize(
    ("given", "options", "lr", "decay", "said"),
    [
        ("plan", "auto", 1e-3, 0.2, "this run's 0.2 won over the checkpoint's 0.1"),
        ("plan", "checkpoint", 1e-3, 0.1, "the checkpoint's 0.1 won over this run's 0.2"),
        ("plan", "optimizer", 1e-2, 0.2, "this run's 0.2 won over the checkpoint's 0.1"),
        ("catalog", "auto", 1e-3, 0.1, "the checkpoint's 0.1 won over this run's 0.2"),
    ],
)
def test_a_changed_plan_says_which_options_won(given, options, lr, decay, said, tmp_path):
    plan, model, optimizer = trained()
    for group in optimizer.param_groups:
        group["lr"] /= 10
    dg.save(plan, model, tmp_path, optimizer)
    plan, model, optimizer = trained(steps=0, weight_decay=0.2)
    result = dg.load(plan if given == "plan" else plan.catalog, model, tmp_path, optimizer, options=options)
    assert (optimizer.param_groups[2]["lr"], optimizer.param_groups[2]["weight_decay"]) == (lr, decay)
    assert f"default: weight_decay: {said}" in result.options


def test_a_new_base_lr_joins_the_schedule_where_it_stood(tmp_path):
    plan, model, optimizer = trained()
    scheduler = models.schedule(optimizer)
    for _ in range(4):
        optimizer.step()
        scheduler.step()
    dg.save(plan.catalog, model, tmp_path, optimizer, scheduler=scheduler)
    plan, model, optimizer = trained(steps=0, lr=1.0)
    with pytest.warns(dg.DistgroupsWarning, match="this run's 1 won"):
        dg.load(plan.catalog, model, tmp_path, optimizer, scheduler=models.schedule(optimizer))
    assert optimizer.param_groups[2]["lr"] == pytest.approx(0.8**4)


def test_an_lr_changed_by_hand_under_a_scheduler_is_restored(tmp_path):
    plan, model, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.param_groups[2]["lr"] = 1e-5
    dg.save(plan, model, tmp_path, optimizer, scheduler=scheduler)
    plan, model, optimizer = trained(steps=0)
    dg.load(plan, model, tmp_path, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert optimizer.param_groups[2]["lr"] == 1e-5


def test_a_load_takes_away_the_state_that_came_after_the_save(tmp_path):
    plan, model, optimizer = trained()
    dg.save(plan, model, tmp_path, optimizer)
    optimizer.state[model.embed.weight]["later"] = 1
    dg.load(plan, model, tmp_path, optimizer)
    assert set(optimizer.state[model.embed.weight]) == {"step", "exp_avg", "exp_avg_sq"}


class Uncounted:
    def step(self):
        pass


def test_a_scheduler_that_does_not_count_its_steps_is_refused(tmp_path):
    plan, model, optimizer = trained()
    with pytest.raises(dg.CheckpointError, match="Uncounted does not count"):
        dg.save(plan, model, tmp_path, optimizer, scheduler=Uncounted())


def test_bitsandbytes_adamw_is_not_torchs_but_resumes_its_own_state(tmp_path):
    from bitsandbytes.optim import AdamW

    for saver, loader in ((torch.optim.AdamW, AdamW), (AdamW, torch.optim.AdamW)):
        plan, model, optimizer = trained(saver)
        dg.save(plan, model, tmp_path, optimizer)
        with pytest.raises(dg.CheckpointError, match="bitsandbytes's AdamW"):
            dg.load(plan, model, tmp_path, loader(plan.groups(model)))
    _, resumed, second = trained(AdamW, steps=0)
    dg.load(plan, resumed, tmp_path, second)
    take_steps(model, optimizer, [2, 3])
    take_steps(resumed, second, [2, 3])
    assert models.distance(resumed.state_dict(), model.state_dict()) == 0


class FusedAdam(torch.optim.Optimizer):
    """AdamW with its step count in the group, where apex's has it. apex itself needs a GPU."""

    def __init__(self, groups):
        super().__init__(groups, {"betas": (0.9, 0.999), "eps": 1e-5})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = step = group.get("step", 0) + 1
            for param in group["params"]:
                state = self.state[param]
                mean = state.setdefault("exp_avg", torch.zeros_like(param)).lerp_(param.grad, 0.1)
                square = state.setdefault("exp_avg_sq", torch.zeros_like(param)).lerp_(param.grad.square(), 0.001)
                update = (mean / (1 - 0.9**step)) / ((square / (1 - 0.999**step)).sqrt() + 1e-5)
                param -= group["lr"] * (update + group["weight_decay"] * param)


@pytest.mark.parametrize(
    ("saver", "loader"), [(FusedAdam, models.adamw), (models.adamw, FusedAdam), (FusedAdam, FusedAdam)]
)
def test_a_step_count_moves_between_the_group_and_the_state(saver, loader, tmp_path):
    plan, model, optimizer = trained(saver)
    dg.save(plan, model, tmp_path, optimizer)
    _, resumed, second = trained(loader, steps=0)
    assert dg.load(plan, resumed, tmp_path, second) == dg.LoadResult()
    take_steps(resumed, second, [2, 3])
    assert models.distance(dict(resumed.named_parameters()), models.reference(steps=4)) < 5e-6


def test_an_option_whose_state_was_never_made_is_refused(tmp_path):
    plan, model, optimizer = trained(torch.optim.RMSprop)
    dg.save(plan, model, tmp_path, optimizer)
    plan, model, optimizer = trained(torch.optim.RMSprop, steps=0, momentum=0.9)
    with pytest.raises(dg.CheckpointError, match="saved without momentum"):
        dg.load(plan, model, tmp_path, optimizer)


def partial_momentum(folder):
    """A norm under sequence parallelism has a Partial gradient, and SGD's momentum starts as a copy of it."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh, found = jobs.init_device_mesh("cpu", (2,)), []
    for saves in (True, False):
        model = torch.nn.ParameterList([DTensor.from_local(torch.ones(3), mesh, [Replicate()])])
        plan = dg.Plan(dg.Catalog.of(model), lr=0.1)
        optimizer = momentum(plan.groups(model))
        share = torch.full((3,), 1.0 + torch.distributed.get_rank() if saves else 7.0)
        optimizer.state[model[0]]["momentum_buffer"] = DTensor.from_local(share, mesh, [Partial()])
        (dg.save if saves else dg.load)(plan, model, folder, optimizer)
        found.append(optimizer.state[model[0]]["momentum_buffer"].full_tensor().tolist())
    return found


def test_state_that_is_a_partial_sum_is_saved_and_loaded_as_the_sum(tmp_path):
    assert ranks.same(ranks.run(2, partial_momentum, tmp_path)) == [[3, 3, 3]] * 2
