"""A lone optimizer of an unknown class gets shards only if a trial shows that it is right on them."""

import functools

import pytest
import pytorch_optimizer
import torch

import distgroups as dg
from distgroups.integrations.optimizers import build_optimizer
from distgroups.optim.trial import proves_elementwise
from tests.integrations.test_accelerate import SETUPS, assert_engaged
from tests.optim.test_integrations import loop, prepared
from tests.support import jobs, models, ranks, trainers


class Plain(torch.optim.SGD):
    pass


class NormalizedSGD(torch.optim.SGD):
    """Its name and its base class suggest that it is elementwise."""

    def normalizes(self, param_group, param):
        return True

    def step(self, closure=None):
        for param_group in self.param_groups:
            for param in param_group["params"]:
                if param.grad is not None and self.normalizes(param_group, param):
                    param.grad /= param.grad.norm() + 1e-3
        return super().step(closure)


class ForMatrices(NormalizedSGD):
    def normalizes(self, param_group, param):
        return param.ndim == 2


class ForUndecayed(NormalizedSGD):
    def normalizes(self, param_group, param):
        return param_group["weight_decay"] == 0


class ForLarge(NormalizedSGD):
    def normalizes(self, param_group, param):
        return param.numel() > 10_000


class ForSpikes(NormalizedSGD):
    def normalizes(self, param_group, param):
        return param.grad.abs().max() > 50


class WantsClosure(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


def built(make, model=None, **keywords):
    model = model or models.tiny()
    return build_optimizer(make, models.plan_of(model), model, will_be_sharded=True, **keywords)


@pytest.mark.parametrize(
    "make",
    [
        *(NormalizedSGD, ForMatrices, ForUndecayed, ForLarge, ForSpikes, WantsClosure),
        *(pytorch_optimizer.NovoGrad, pytorch_optimizer.AdamP, pytorch_optimizer.StableAdamW),
        functools.partial(pytorch_optimizer.Lion, cautious=True),
        lambda groups: NormalizedSGD(groups),
    ],
)
def test_one_that_is_not_shown_to_be_elementwise_gets_whole_tensors(make):
    assert isinstance(built(make), dg.WholeTensorOptimizer)


@pytest.mark.parametrize(
    "make", [Plain, torch.optim.Adagrad, pytorch_optimizer.Lion, pytorch_optimizer.ScheduleFreeAdamW]
)
def test_one_that_is_elementwise_is_left_as_it_is(make):
    model = models.tiny()
    random_state = torch.get_rng_state()
    assert type(built(make, model)) is make
    assert torch.equal(torch.get_rng_state(), random_state)


def test_one_that_fails_on_a_small_tensor_is_not_given_a_long_one():
    sizes = []

    def make(groups):
        sizes.append(groups[0]["params"][0].numel())
        return NormalizedSGD(groups)

    built(make)
    assert max(sizes) < 1000


def test_quantizing_state_in_blocks_counts_as_elementwise():
    from bitsandbytes.optim import AdamW8bit

    assert type(built(AdamW8bit)) is AdamW8bit


def test_one_that_suits_neither_shards_nor_single_tensors_is_refused_unless_the_user_vouches_for_it():
    with pytest.raises(dg.ConfigError, match=r"all tensors together.*elementwise=True"):
        built(pytorch_optimizer.Prodigy)
    assert type(built(pytorch_optimizer.Prodigy, elementwise=True)) is pytorch_optimizer.Prodigy


@pytest.mark.parametrize("lr", [1e-2, 1.0])
def test_the_trial_does_not_pass_one_that_finds_its_own_rate(lr):
    assert not proves_elementwise(pytorch_optimizer.Prodigy, pytorch_optimizer.Prodigy(models.tiny().parameters(), lr))


def test_a_maker_that_looks_up_the_models_parameters_must_make_a_known_class():
    model = models.tiny()
    names = {param: name for name, param in model.named_parameters()}

    def make(cls, groups):
        return cls([{**group, "mine": [names[param] for param in group["params"]]} for group in groups])

    assert type(built(functools.partial(make, torch.optim.SGD), model)) is torch.optim.SGD
    with pytest.raises(dg.ConfigError, match="Plain cannot be made for other tensors"):
        built(functools.partial(make, Plain), model)


def distances_under_prepare(backend):
    distances = []
    for make, elementwise in [(NormalizedSGD, None), (Plain, None), (NormalizedSGD, True)]:
        trainers.AcceleratorState._reset_state(reset_partial_state=True)
        accelerator, _, model, optimizer, scheduler = prepared(backend, make, models.plan_of, elementwise=elementwise)
        loop(accelerator, model, {"": optimizer}, {"": scheduler}, range(5))
        distances.append(models.distance(jobs.whole_weights(model), models.reference(scheduled=True, optimizer=make)))
    return distances


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp1", "zero3"])
def test_under_prepare_it_trains_as_one_process_does(backend):
    for whole, elementwise, on_shards in ranks.run(2, distances_under_prepare, backend, env=SETUPS[backend]):
        assert max(whole, elementwise) < 1e-5
        assert on_shards > 1e-4


def weights_under_trainer(folder):
    trained = []
    for backend in ("fsdp1", "zero3"):
        model = models.llama()
        trainer = trainers.make(backend, model, folder, save_strategy="no")
        dg.prepare_trainer(trainer, models.plan_of(model), NormalizedSGD)
        trainer.train()
        assert_engaged(trainer.model_wrapped, backend)
        trained.append(jobs.whole_weights(trainer.model_wrapped))
    return trained


@pytest.mark.slow
def test_under_trainer_it_trains_as_one_process_does(tmp_path):
    model = models.llama()
    optimizer = NormalizedSGD(models.groups_by_hand(model))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / trainers.STEPS)
    for step in range(trainers.STEPS):
        model(**trainers.batch(step)).loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    for trained in ranks.run(2, weights_under_trainer, tmp_path):
        assert max(models.distance(weights, dict(model.named_parameters())) for weights in trained) < 1e-5
