"""Faults and their sound twins, on a real model and real optimizers."""

import copy
import functools
import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from distgroups.comparing.judging import judge
from distgroups.comparing.noise import with_noise
from distgroups.comparing.record import RandomState
from tests.comparing.recorded import adamw, data, mean_of_means, record, right_loss


@functools.cache
def _shared(*args, **kwargs):
    return record(*args, **kwargs)


def sound(*args, **kwargs):
    return copy.deepcopy(_shared(*args, **kwargs))


def only_finding(job, reference, kind="alone"):
    (finding,) = judge(job, reference, kind).report.findings
    return finding


def scaled(factor):
    return lambda total, part: factor * right_loss(total, part)


def in_gradients(prefix, change, from_step=1):
    def after_passes(model, number):
        for name, param in model.named_parameters():
            if name.startswith(prefix) and number >= from_step:
                param.grad = change(param.grad)

    return {"after_passes": after_passes}


def off_by(share):
    def change(gradient):
        error = torch.randn(gradient.shape, generator=torch.Generator().manual_seed(0))
        return gradient + share * gradient.norm() * error / error.norm()

    return change


def clip(params):
    nn.utils.clip_grad_norm_(params, 0.1)


def clip_each_shard(params):
    for shards in zip(*(param.grad.view(-1).chunk(2) for param in params), strict=True):
        norm = torch.cat(shards).norm()
        for shard in shards:
            shard.mul_((0.1 / norm).clamp(max=1))


class Lamb(torch.optim.AdamW):
    """Adam's step, brought to a share of the norm of each of a tensor's `shards`."""

    def __init__(self, params, shards=1):
        super().__init__(params, lr=1e-2, weight_decay=0.0, eps=1e-6)
        self.shards = shards

    @torch.no_grad()
    def step(self):
        pieces = [piece for param in self.param_groups[0]["params"] for piece in param.view(-1).chunk(self.shards)]
        starts = [piece.clone() for piece in pieces]
        super().step()
        for piece, start in zip(pieces, starts, strict=True):
            if start.any():
                piece.copy_(start + (piece - start) * 1e-2 * start.norm() / (piece - start).norm())


class DecayLost(torch.optim.AdamW):
    def step(self):
        self.param_groups[0]["weight_decay"] = 0.0
        super().step()
        self.param_groups[0]["weight_decay"] = 0.1


def muon(params):
    return torch.optim.Muon([param for param in params if param.ndim == 2], lr=0.02)


SOUND = {
    "adam": {},
    "clipped": {"clip": clip},
    "clipped by value": {"clip": functools.partial(nn.utils.clip_grad_value_, clip_value=1e-3)},
    "a high rate": {"optimizer": functools.partial(adamw, lr=3e-2)},
    "a tiny rate": {"optimizer": functools.partial(adamw, lr=1e-7)},
    "rounding above eps": {"loss": scaled(1e4)},
    "a warm-up from zero": {"schedule": lambda step: step / 10},
    "sgd": {"optimizer": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)},
    "adafactor": {"optimizer": torch.optim.Adafactor},
    "lamb": {"optimizer": Lamb},
    "muon": {"optimizer": muon},
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_job_passes(name):
    seed = list(SOUND).index(name)
    verdict = judge(record(2, 2, seed=seed, **SOUND[name]), record(seed=seed, **SOUND[name]))
    assert verdict.report.findings == (), str(verdict)
    assert "in steps 1-3" in str(verdict)


def test_rounding_that_adam_magnifies_is_there_and_is_no_finding():
    job, reference = sound(2, 2, **SOUND["rounding above eps"]), sound(**SOUND["rounding above eps"])
    ours, theirs = (torch.tensor(one.steps[0].tensors["attention.in_proj_bias"].update) for one in (job, reference))
    assert (ours - theirs).norm() > 0.1 * theirs.norm()
    assert judge(job, reference).report.findings == ()


def drop_first_micro_batch(model, rank, micro_step):
    if (rank, micro_step) == (0, 1):
        model.zero_grad()


def unset_buffer(model, optimizer, number):
    model.positions.zero_()


def decay_at_start(model, optimizer, number):
    for param in model.parameters():
        param.data *= 1 - 1e-4


def other_head(model, optimizer, number):
    model.head.weight.data[3, 4] += 1e-3


FAULTS = {
    "averaged again": (
        {"loss": scaled(1 / 2)},
        "gradient-scaled",
        "every gradient is 0.5 .*one over the number of ranks",
    ),
    "a thousandth too long": ({"loss": scaled(1.001)}, "gradient-scaled", "is 1.001 times"),
    "one role summed twice": (in_gradients("mlp", lambda g: 2 * g), "gradient-scaled", r"mlp.\{0,2\}.weight .* is 2 "),
    "undivided means": (
        {"loss": lambda total, part: total / part.tokens},
        "gradient-scaled",
        "about 4 times.*That is the accumulation.*numbers of targets differ",
    ),
    "a mean of means": (
        {"loss": mean_of_means},
        "samples-reweighted",
        r"micro-batch 0 of rank 0 \(2 targets\) counts 3.44",
    ),
    "a rank counts twice": (
        {"loss": lambda total, part: (1 + part.rank) * right_loss(total, part)},
        "samples-reweighted",
        "of rank 1 .* counts 2 times",
    ),
    "cleared too often": (
        {"before_pass": drop_first_micro_batch},
        "samples-reweighted",
        "Nothing of micro-batch 0 of ranks 0-1",
    ),
    "a thousandth off": (in_gradients("norm.weight", off_by(1e-3)), "gradient-wrong", r"norm.weight .* 0.1% off"),
    "cut off": (in_gradients("tokens", lambda g: None), "gradient-wrong", "gives it no gradient"),
    "not a number": (in_gradients("head", lambda g: g / 0), "gradient-wrong", "NaN or infinite"),
    "clipped in the job alone": ({"clip": clip}, "clip-differs", "one process keeps 1."),
    "another decay": (
        {"optimizer": functools.partial(adamw, weight_decay=0.0)},
        "update-differs",
        "weight_decay is 0, and 0.1",
    ),
    "a decay that is not applied": (
        {"optimizer": functools.partial(DecayLost, weight_decay=0.1)},
        "update-differs",
        "as with another decay",
    ),
    "another rate": ({"optimizer": functools.partial(adamw, lr=1.02e-3)}, "schedule-differs", "0.00102, and 0.001"),
    "an unset buffer": ({"before_step": unset_buffer}, "start-differs", "buffers .* positions"),
    "a step before the first": ({"before_step": decay_at_start}, "start-differs", "stepped while it started"),
    "one other element": ({"before_step": other_head}, "start-differs", "weights .* in head.weight"),
    "other samples": ({"data": lambda number, seed: data(number + 1)}, "data-differs", "samples of step 2"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(name):
    changes, code, said = FAULTS[name]
    finding = only_finding(record(2, 4, steps=1, **changes), sound())
    assert (finding.code, finding.severity, finding.step) == (code, "error", 1), finding
    assert re.search(said, finding.message, re.DOTALL), finding


def test_the_first_step_and_the_first_tensor_in_backward_order_are_named_with_a_line():
    job = record(2, **in_gradients(("norm", "attention.out"), off_by(0.2), from_step=3))
    job.tensors["norm.bias"].backward_order = 0
    job.batch_dependence = ["bn is a BatchNorm1d"]
    verdict = judge(job, sound())
    (finding,) = verdict.report.findings
    assert (finding.step, finding.line) == (3, "train.py:20")
    assert finding.names == ("norm.bias", "norm.weight", "attention.out_proj.bias", "attention.out_proj.weight")
    assert "may be the cause: bn is a BatchNorm1d" in finding.message
    assert "The likely line: train.py:20" in str(verdict)


@pytest.mark.parametrize(
    ("faulty", "twin", "code"),
    [
        ({"clip": clip_each_shard}, "clipped", "clip-differs"),
        ({"optimizer": lambda p: Lamb(p, 2)}, "lamb", "update-differs"),
    ],
)
def test_a_norm_over_one_shard(faulty, twin, code):
    assert only_finding(record(2, steps=1, **faulty), record(steps=1, **SOUND[twin])).code == code


def test_without_single_passes_a_mean_of_means_is_still_found():
    job = record(2, steps=1, loss=mean_of_means)
    for batch in job.steps[0].batches:
        batch.gradient = None
    finding = only_finding(job, sound())
    assert finding.code == "gradient-wrong"
    assert "may be a mean of means" in finding.message


def test_a_pass_says_what_it_would_have_seen_and_what_not():
    even = functools.partial(data, is_even=True)
    verdict = judge(record(2, steps=1, data=even, loss=mean_of_means), record(steps=1, data=even))
    assert verdict.report.ok
    assert "would show from 0.03% at step 1" in str(verdict)
    assert "Not seen: a mean of means" in str(verdict)
    assert "a mean of means" not in str(judge(sound(2), sound()))


@pytest.mark.parametrize("factor", [4, 2])
def test_a_rate_scaled_by_the_ranks_is_no_fault_and_gradients_are_still_compared(factor):
    optimizer = functools.partial(adamw, lr=factor * 1e-3)
    verdict = judge(record(4, steps=2, optimizer=optimizer), sound())
    assert verdict.report.findings == ()
    assert f"rate is {factor} times as high" in str(verdict)
    assert "Not seen: steps from 2 on" in str(verdict)
    assert (
        only_finding(record(4, steps=1, optimizer=optimizer, loss=mean_of_means), sound()).code == "samples-reweighted"
    )


def test_a_scheduler_stepped_for_each_rank_is_not_taken_for_a_scaled_rate():
    finding = only_finding(record(2, schedule=lambda step: 2 * step / 10), record(schedule=lambda step: step / 10))
    assert (finding.code, finding.step) == ("schedule-differs", 2)


def test_an_accumulation_scaled_by_the_ranks_is_a_remark():
    verdict = judge(sound(2), sound(1, 2), "against")
    assert verdict.report.ok
    assert "accumulates 1 and the other run 2" in str(verdict)


def test_an_ignored_finding_hides_no_other():
    job, reference = sound(), sound()  # with equal weights at each step, as when the reference is given the job's
    job.steps[0].buffers["positions"] *= 2
    for tensor in job.steps[0].tensors.values():
        tensor.gradient = 2 * tensor.gradient
    job.steps[2].tensors["head.weight"].gradient = job.steps[1].tensors["head.weight"].gradient
    ignored = []
    for code, step in [("start-differs", 1), ("gradient-scaled", 1), ("gradient-wrong", 3)]:
        (finding,) = judge(job, reference, ignored=ignored).report.findings
        assert (finding.code, finding.step) == (code, step)
        ignored.append(code)
    verdict = judge(job, reference, ignored=ignored)
    assert verdict.report.findings == ()
    assert "does, in step 2." in str(verdict)
    assert "Found and ignored: gradient-scaled." in str(verdict)


def test_what_cannot_be_compared_says_why():
    zero = record(steps=1, loss=scaled(0.0))
    broken = record(steps=1, loss=scaled(float("nan")))
    skipped = replace(sound(), steps=[replace(step, is_skipped=True) for step in sound().steps])
    noisy = record(2, steps=1, **in_gradients("", off_by(0.5)))
    noisy.steps[0].random = [RandomState(0, "torch", "a")]
    cases = {
        "All gradients are zero": (zero, zero),
        "NaN or infinity": (broken, broken),
        "loss scaler": (skipped, sound()),
        "took no step": (sound(), replace(zero, steps=[])),
        "draws random numbers": (noisy, sound()),
        "No DataLoader": (replace(sound(), not_compared=["No DataLoader."]), sound()),
    }
    for said, (job, reference) in cases.items():
        finding = only_finding(job, reference)
        assert finding.code == "not-compared"
        assert said in finding.message


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_half_precision_the_noise_is_measured(precision):
    reference = record(precision=precision)
    measured = with_noise(reference, record(precision=precision, repeats=reference))
    # fp32 rounds nothing as half precision does, which is the most that other kernels could differ by.
    for job in (record(2, 2, precision=precision), sound(2, 2)):
        verdict = judge(job, measured)
        assert verdict.report.findings == (), str(verdict)
    uneven = record(2, steps=1, precision=precision, loss=mean_of_means)
    assert only_finding(uneven, measured).code == "samples-reweighted"
    halved = record(2, steps=1, precision=precision, loss=scaled(0.5))
    assert only_finding(halved, reference).code == "gradient-scaled"


def test_a_small_difference_in_bf16_is_not_believed_until_the_noise_is_measured():
    reference = record(steps=1, precision="bf16")
    job = record(2, steps=1, precision="bf16", **in_gradients("head", off_by(0.2)))
    verdict = judge(job, reference)
    assert verdict.wants_noise
    assert [finding.code for finding in verdict.report.findings] == ["not-compared"]
    verdict = judge(job, with_noise(reference, record(steps=1, precision="bf16", repeats=reference)))
    assert not verdict.wants_noise
    assert [(finding.code, finding.names) for finding in verdict.report.findings] == [
        ("gradient-wrong", ("head.weight",))
    ]


def test_a_slight_mean_of_means_is_named_even_within_the_noise_of_bf16():
    def nearly_even(number, seed):
        tokens, labels = data(number, seed, is_even=True)
        labels[0, :2] = -100
        return tokens, labels

    run = functools.partial(record, steps=1, precision="bf16", data=nearly_even)
    reference = with_noise(run(), run(repeats=run()))
    for tensor in reference.steps[0].tensors.values():
        tensor.gradient_noise *= 10
    assert judge(run(2), reference).report.ok
    assert only_finding(run(2, loss=mean_of_means), reference).code == "samples-reweighted"


def test_a_loss_scale_that_is_left_in_is_a_factor_though_some_gradient_has_underflowed():
    job = record(2, steps=1, loss=scaled(1 / 256), **in_gradients("norm", off_by(0.02)))
    finding = only_finding(job, sound())
    assert finding.code == "gradient-scaled"
    assert "as a loss scale is" in finding.message


class OtherMuon(torch.optim.Muon):
    """Steps each of `shards` sets of rows by itself. The factor changes nothing but how bf16 rounds."""

    def __init__(self, params, shards):
        self.matrices = [param for param in params if param.ndim == 2]
        self.shards = shards
        super().__init__([rows for param in self.matrices for rows in param.detach().chunk(shards)], lr=0.02)

    def step(self):
        gradients = [rows for param in self.matrices for rows in param.grad.chunk(self.shards)]
        for rows, gradient in zip(self.param_groups[0]["params"], gradients, strict=True):
            rows.grad = 1.3 * gradient
        super().step()


def test_rounding_that_muon_magnifies_is_measured_and_muon_on_shards_is_still_found():
    reference = record(steps=1, optimizer=muon)
    job = record(2, steps=1, optimizer=functools.partial(OtherMuon, shards=1))
    assert judge(job, reference).wants_noise
    measured = with_noise(reference, record(steps=1, optimizer=muon, repeats=reference))
    verdict = judge(job, measured)
    assert verdict.report.findings == (), str(verdict)
    assert "from 0.03% at step 1" in str(verdict)
    sharded = record(2, steps=1, optimizer=functools.partial(OtherMuon, shards=2))
    assert only_finding(sharded, measured).code == "update-differs"


def resumed(run, after=2):
    return replace(run, steps=[replace(step, number=step.number - after) for step in run.steps[after:]])


def at_resume(action):
    return {"before_step": lambda model, optimizer, number: number == 3 and action(model, optimizer)}


def round_weights(model, optimizer):
    for param in model.parameters():
        param.data = param.data.bfloat16().float()


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        (at_resume(lambda model, optimizer: optimizer.state.clear()), "update-differs", "moments"),
        (at_resume(round_weights), "start-differs", "rounded copy"),
        ({"data": lambda number, seed: data(1 if number == 3 else number)}, "data-differs", "samples of step 1"),
        ({"schedule": lambda step: 1.0 if step < 2 else 0.5}, "schedule-differs", "scheduler's state"),
    ],
)
def test_a_faulty_resume_is_named_at_the_step_that_the_weights_show(changes, code, said):
    finding = only_finding(resumed(record(**changes)), sound(steps=4), "resumed")
    assert (finding.code, finding.step) == (code, 3)
    assert said in finding.message


def test_a_sound_resume_passes_and_one_outside_the_steps_does_not():
    whole = sound(steps=4)
    verdict = judge(resumed(whole), whole, "resumed")
    assert verdict.report.findings == ()
    assert "in steps 3-4" in str(verdict)
    assert "did not load" in only_finding(whole, whole, "resumed").message
    assert "Raise --steps" in only_finding(resumed(whole, 3), sound(), "resumed").message


@pytest.mark.parametrize(("changes", "severity"), [({}, "warning"), (in_gradients("", off_by(0.3), 3), "error")])
def test_another_random_state_is_an_error_where_the_gradients_show_it(changes, severity):
    job, whole = resumed(record(**changes)), sound()
    job.steps[0].random = [RandomState(0, "torch", "fresh")]
    whole.steps[2].random = [RandomState(0, "torch", "saved")]
    finding = only_finding(job, whole, "resumed")
    assert (finding.code, finding.severity, finding.ranks) == ("random-differs", severity, (0,))
