"""Each optimizer resumes as exactly as through its own `state_dict()` and `load_state_dict()`, or is refused."""

import contextlib
import copy
import inspect
import random

import numpy as np
import pytest
import pytorch_optimizer
import torch
from torch import nn

import distgroups as dg
from tests.support import jobs, models, ranks
from tests.support.jobs import Job

pytestmark = pytest.mark.filterwarnings("ignore")

SAVED_AT, STEPS = 3, 7
CLASSES = {
    f"{package.__name__}.{name}": cls
    for package in (torch.optim, pytorch_optimizer)
    for name, cls in vars(package).items()
    if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer) and cls.__name__ != "Optimizer"
}
# The first two keep objects, which only pickle could store. The last has no groups.
REFUSED = {"Conda": "of Conda", "ScalableShampoo": "of ScalableShampoo", "SafeFP16Optimizer": "with param_groups"}
# These need a process group, or step during the backward pass.
NOT_RUN = {"DeMo", "DistributedMuon", "LOMO", "AdaLOMO"}
WRAPPERS = {"Lookahead", "OrthoGrad", "PCGrad", "SafeFP16Optimizer", "ScheduleFreeWrapper"}
TWO_PASSES = {"SAM", "FriendlySAM", "LookSAM"}


def build(cls, model, groups):
    name, adamw = cls.__name__, torch.optim.AdamW
    if name in WRAPPERS:
        return cls(adamw(groups))
    if name in TWO_PASSES:
        return cls(groups, adamw)
    if name in ("AdaGO", "AdaMuon", "Muon", "MuonClip", "NorMuon") and cls is not torch.optim.Muon:
        return cls([group | {"use_muon": number == 0} for number, group in enumerate(groups)])
    special = {
        "AdamMini": lambda: cls(model, lr=0.01, num_embeds=4, num_heads=2),
        "AdaShift": lambda: cls(groups, keep_num=2),
        "LBFGS": lambda: cls(groups, max_iter=2),
        "SaRA": lambda: cls(groups, lr=0.01, threshold=0.3),
        "TRAC": lambda: cls(adamw(groups), s_prev=0.1),
        "BSAM": lambda: cls(groups, num_data=10),
        "GSAM": lambda: cls(groups, adamw(groups), model, ConstantRho()),
        "Ranger21": lambda: cls(groups, num_iterations=20),
        "WSAM": lambda: cls(model, groups, adamw),
    }
    return special.get(name, lambda: cls(groups))()


class ConstantRho:
    def step(self):
        return 0.05


class Training:
    def __init__(self, cls, seed=0, sparse=False):
        torch.manual_seed(seed)
        self.name = cls.__name__
        if sparse or self.name == "SparseAdam":
            self.model = nn.Sequential(nn.Embedding(6, 4, sparse=True))
        else:
            has_bias = cls is not torch.optim.Muon and self.name not in ("SpectralSphere", "LoRARite")
            self.model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 4, bias=has_bias))
        self.catalog = dg.Catalog.of(self.model)
        params = list(self.model.parameters())
        groups = [params] if self.name in ("LBFGS", "LoRARite", "SafeFP16Optimizer") else [params[:1], params[1:]]
        self.optimizer = build(cls, self.model, [{"params": some} for some in groups if some])
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()

    def train(self, start, stop):
        for step in range(start, stop):
            for seed_with in (random.seed, np.random.seed, torch.manual_seed):
                seed_with(step)
            self.step(torch.randint(6, (5,)) if isinstance(self.model[0], nn.Embedding) else torch.randn(5, 4))
        return self

    def step(self, batch):
        optimizer = self.optimizer

        def loss():
            return (self.model(batch) - 1).square().mean()

        def closure():
            optimizer.zero_grad()
            with torch.enable_grad():
                value = loss()
                value.backward(create_graph=self.name in ("AdaHessian", "SophiaH"))
            return value

        if self.name == "GSAM":
            optimizer.set_closure(lambda output, _: (output - 1).square().mean(), batch, None)
            optimizer.step()
        elif self.name == "PCGrad":
            optimizer.pc_backward([loss(), loss().square()])
            optimizer.step()
        else:
            closure()
            needs_closure = self.name in {"LBFGS", "AliG", "BSAM", "SSAM", "WSAM", *TWO_PASSES}
            optimizer.step(*([torch.enable_grad()(closure)] if needs_closure else []))

    def weights(self):
        """As bits, so that a NaN equals itself."""
        return torch.cat([param.detach().flatten() for param in self.model.parameters()]).view(torch.int32).tolist()


def through_its_own_state_dict(make):
    saved, resumed = make(0).train(0, SAVED_AT), make(1)
    resumed.model.load_state_dict(saved.model.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
    return resumed


def through_save(make, folder):
    saved, resumed = make(0).train(0, SAVED_AT), make(1)
    dg.save(saved.catalog, saved.model, folder, saved.optimizer)
    dg.load(resumed.catalog, resumed.model, folder, resumed.optimizer)
    return resumed


def through_a_second_save_of_a_run(make, folder):
    saved, resumed = make(0), make(1)
    with dg.Checkpoints(folder, saved.catalog, saved.model, saved.optimizer) as run:
        saved.train(0, SAVED_AT - 1)
        run.save(SAVED_AT - 1)
        saved.train(SAVED_AT - 1, SAVED_AT)
        run.save(SAVED_AT)
    with dg.Checkpoints(folder, resumed.catalog, resumed.model, resumed.optimizer) as run:
        assert run.resume() == SAVED_AT
    return resumed


def assert_resumes_as_its_own_state_dict(make, folder):
    unbroken = make(0).train(0, STEPS).weights()
    assert unbroken != make(0).weights()
    # Where the two differ, the optimizer keeps something outside its state dict.
    right = [unbroken, through_its_own_state_dict(make).train(SAVED_AT, STEPS).weights()]
    assert through_save(make, folder / "saved").train(SAVED_AT, STEPS).weights() in right
    assert through_a_second_save_of_a_run(make, folder / "run").train(SAVED_AT, STEPS).weights() in right


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, cls in CLASSES.items() if cls.__name__ not in {*NOT_RUN, *REFUSED}])
def test_it_resumes_as_through_its_own_state_dict(name, tmp_path):
    assert_resumes_as_its_own_state_dict(lambda seed: Training(CLASSES[name], seed), tmp_path)


@pytest.mark.parametrize("through", [through_save, through_a_second_save_of_a_run])
@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_others_are_refused_at_the_save(name, through, tmp_path):
    with pytest.raises(dg.DistgroupsError, match=REFUSED[name]):
        through(lambda seed: Training(getattr(pytorch_optimizer, name), seed), tmp_path)
    assert list(tmp_path.rglob("*.safetensors")) == []


def Momentum(groups):
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def test_sparse_momentum(tmp_path):
    assert_resumes_as_its_own_state_dict(lambda seed: Training(Momentum, seed, sparse=True), tmp_path)


def test_sparse_adams_step_stays_a_number(tmp_path):
    resumed = through_save(lambda seed: Training(torch.optim.SparseAdam, seed), tmp_path)
    assert [repr(state["step"]) for state in resumed.optimizer.state.values()] == [repr(SAVED_AT)]


def Hooked(groups):
    """Its hooks put a count into the state dict, and each step depends on that."""
    optimizer = torch.optim.SGD(groups, lr=0.1)
    optimizer.count = 0

    def scale_gradients(*_):
        optimizer.count += 1
        for group in groups:
            torch._foreach_div_([param.grad for param in group["params"]], optimizer.count)

    optimizer.register_step_pre_hook(scale_gradients)
    optimizer.register_state_dict_post_hook(lambda _, state: state["param_groups"][1].update(count=optimizer.count))
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state: setattr(optimizer, "count", state["param_groups"][1].pop("count"))
    )
    return optimizer


def test_what_a_hook_adds_to_the_state_dict(tmp_path):
    assert_resumes_as_its_own_state_dict(lambda seed: Training(Hooked, seed), tmp_path)


def lookahead(groups):
    return pytorch_optimizer.Lookahead(models.adamw(groups), k=2)


class Averaging(torch.optim.AdamW):
    """Like Lookahead, which cannot step DTensors. It keeps its slow weights in a list."""

    def __init__(self, groups):
        super().__init__(groups, eps=1e-5)
        self.fast = [param for group in self.param_groups for param in group["params"]]
        self.slow = [param.detach().clone() for param in self.fast]

    @torch.no_grad()
    def step(self):
        super().step()
        for fast, slow in zip(self.fast, self.slow, strict=True):
            fast.copy_((fast + slow.lerp_(fast, 0.3)) / 2)

    def state_dict(self):
        return {"inner": super().state_dict(), "slow": self.slow}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])
        self.slow = state["slow"]


class Warming(torch.optim.AdamW):
    """It keeps one count in an attribute and one in its state, and its rate rises with both."""

    def __init__(self, groups):
        super().__init__(groups, eps=1e-5)
        self.count = 0

    def step(self):
        # ZeRO calls this once for each group, so the result depends on the backend.
        self.count += 1
        calls = self.state.pop("calls", 0) + 1
        rates = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["lr"] *= min(1, self.count / 40) * min(1, calls / 30)
        super().step()
        self.state["calls"] = calls
        for group, rate in zip(self.param_groups, rates, strict=True):
            group["lr"] = rate

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        calls = state["state"].pop("calls", 0)
        super().load_state_dict(state)
        self.state["calls"] = calls


def resume_beside_unbroken(backend, make, folder):
    unbroken = Job(backend, optimizer=make)
    with dg.Checkpoints(folder / "run", unbroken.plan, unbroken.model, unbroken.optimizer) as run:
        for _ in range(3):
            run.save(unbroken.train(1).steps)
    dg.save(unbroken.plan, unbroken.model, folder / "saved", unbroken.optimizer)
    torch.manual_seed(0)
    expected = unbroken.train(2).weights()
    for kind in ("run", "saved"):
        resumed = Job(backend, make=lambda: models.tiny(seed=1), optimizer=make)
        dg.load(resumed.plan, resumed.model, folder / kind, resumed.optimizer)
        resumed.steps = 3
        torch.manual_seed(0)
        assert models.distance(resumed.train(2).weights(), expected) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "make"),
    [
        ("ddp", pytorch_optimizer.Magma),
        ("fsdp2", Averaging),
        ("fsdp1", Warming),
        ("zero2", Warming),
        ("zero3", Warming),
    ],
)
def test_on_ranks(backend, make, tmp_path):
    ranks.run(2, resume_beside_unbroken, backend, make, tmp_path)


def train_a_leg(backend, folder):
    job = Job(backend, optimizer=Averaging)
    with dg.Checkpoints(folder, job.plan, job.model, job.optimizer) as run:
        job.steps = run.resume()
        run.save(job.train(3).steps)
    return job.weights()


def refused(backend, folder, is_saving):
    job = Job(backend, optimizer=Averaging)
    with pytest.raises(dg.CheckpointError) as caught:
        (dg.save if is_saving else dg.load)(job.plan, job.model, folder, job.optimizer)
    return str(caught.value)


@pytest.mark.slow
def test_a_wrappers_state_moves_from_ddp_to_fsdp2_but_not_to_flat_shards(tmp_path):
    model = models.tiny()
    optimizer = Averaging(models.groups_by_hand(model))
    for step in range(6):
        model(models.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    ranks.run(2, train_a_leg, "ddp", tmp_path)
    for weights in ranks.run(3, train_a_leg, "fsdp2", tmp_path):
        assert models.distance(weights, jobs.whole_weights(model)) < 5e-6
    for folder, is_saving in ((tmp_path, False), (tmp_path / "new", True)):
        assert "each rank steps other parts" in ranks.run(2, refused, "fsdp1", folder, is_saving)[0]


def alone(make, groups_of=lambda groups: groups, **defaults):
    model = models.tiny()
    plan = models.plan_of(model, **defaults)
    optimizer = make(groups_of(plan.groups(model)))
    model(models.batch(0)).backward()
    return plan, model, optimizer


def backwards(groups):
    return groups[::-1]


@pytest.mark.parametrize(("make", "is_refused"), [(lookahead, True), (pytorch_optimizer.StableSPAM, False)])
def test_only_named_numbers_go_to_other_groups(make, is_refused, tmp_path):
    plan, model, optimizer = alone(make)
    optimizer.step()
    dg.save(plan, model, tmp_path, optimizer)
    plan, model, optimizer = alone(make, backwards)
    before = dg.digest(plan, model)
    with pytest.raises(dg.CheckpointError, match="order have changed") if is_refused else contextlib.nullcontext():
        dg.load(plan, model, tmp_path, optimizer)
    if is_refused:
        assert dg.digest(plan, model) == before
    else:
        assert optimizer.total_step == 1


def test_a_changed_plan_wins_over_the_options_inside_a_wrappers_state_dict(tmp_path):
    plan, model, optimizer = alone(lookahead)
    optimizer.step()
    dg.save(plan, model, tmp_path, optimizer)
    plan, model, optimizer = alone(lookahead, lr=0.5)
    dg.load(plan, model, tmp_path, optimizer)
    assert [group["lr"] for group in optimizer.optimizer.param_groups] == [group["lr"] for group in plan.groups(model)]


def test_a_checkpoint_without_what_the_optimizer_adds_says_so(tmp_path, monkeypatch):
    plan, model, optimizer = alone(pytorch_optimizer.StableSPAM)
    optimizer.step()
    with monkeypatch.context() as patch:  # as version 2 saved it
        patch.delattr(pytorch_optimizer.StableSPAM, "state_dict")
        dg.save(plan, model, tmp_path, optimizer)
    plan, model, optimizer = alone(pytorch_optimizer.StableSPAM)
    with pytest.warns(dg.DistgroupsWarning, match=r"lacks what the state_dict\(\) of StableSPAM adds"):
        dg.load(plan, model, tmp_path, optimizer)
    assert optimizer.state[model.embed.weight]["exp_avg"].any()
