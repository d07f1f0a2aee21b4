"""Step an unknown optimizer on stand-ins, to learn whether it is right on shards, or on one tensor at a time.

The values are seeded, so every rank comes to the same answer without a collective.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distgroups.backends.libraries.torch_internals import CollectiveCalled, NoCollectives
from distgroups.backends.optimizers.whole import making_delegate

Factory = Callable[[Any], Any]

# The size of each step's gradient. Some optimizers act only on large or on small ones, or from the fifth step or so.
_GRADIENT_SCALES = (1, 1, 0.01, 1, 100, 1, 0.001, 1, 1, 10, 1, 1)
# AdamP and its kin look at the whole tensor only where the gradient is nearly orthogonal to it, as zero is.
_SCALES_WITH_ZERO = (*_GRADIENT_SCALES, 0, 1)
_LEAST_LR = 1e-2  # a group's own may be too small to show a difference
_LEAST_MOVE = 1e-4  # below it, a difference would pass for rounding
_SMALL_SIDE = 4
_WEIGHT_SCALE = 0.05
_INCIDENTAL_KEYS = ("params", "param_names", "name", "group_id", "lr", "initial_lr")


class _Size(NamedTuple):
    rows: int
    columns: int
    cut: int  # where its flat pieces meet, which is between two blocks of any quantized state


# Most fail on the small one, before a preconditioner for a long piece takes gigabytes.
# The large one is for those that factor or project only large tensors.
_SIZES = (_Size(16, 12, cut=64), _Size(160, 128, cut=4096))


class _StandIn(NamedTuple):
    weight: torch.Tensor
    gradients: torch.Tensor  # one for each step, stacked

    @classmethod
    def draw(cls, shape: Sequence[int], device: torch.device, seed: int, scales: Sequence[float]) -> _StandIn:
        """Values grow along the tensor, so that no piece has the whole's statistics. Gradients share a direction."""
        generator = torch.Generator().manual_seed(seed)
        ramp = torch.linspace(0.2, 2, math.prod(shape), dtype=torch.float32, device="cpu").view(shape)
        draws = torch.randn((2 + len(scales), *shape), generator=generator, dtype=torch.float32, device="cpu")
        weight, direction, *noises = ramp * draws
        gradients = [scale * (direction + noise) for scale, noise in zip(scales, noises, strict=True)]
        device = torch.device("cpu") if device.type == "meta" else device
        return cls(_WEIGHT_SCALE * weight.to(device), torch.stack(gradients).to(device))

    def flat_pieces(self, cut: int) -> list[_StandIn]:
        weights = self.weight.flatten().tensor_split([cut])
        gradients = self.gradients.flatten(1).tensor_split([cut], dim=1)
        return list(map(_StandIn, weights, gradients))


def proves_elementwise(make: Factory, sample: torch.optim.Optimizer) -> bool:
    """Whether a tensor ends as its flat pieces do, each with an optimizer of its own, in each of the sample's groups.

    False too if the trial cannot tell.
    """
    cases = list(_distinct_cases(sample))
    return all(_ends_as_its_pieces(make, options, like, size) for size in _SIZES for options, like in cases)


def _ends_as_its_pieces(make: Factory, options: Mapping[str, Any], like: torch.Tensor, size: _Size) -> bool:
    shape = (size.rows, size.columns) + (2,) * (like.ndim - 2) if like.ndim > 1 else (size.rows * size.columns,)
    stand_in = _StandIn.draw(shape, like.device, 0, _SCALES_WITH_ZERO)
    try:
        (whole,) = _stepped(make, options, [stand_in])
        pieces = [_stepped(make, options, [piece])[0] for piece in stand_in.flat_pieces(size.cut)]
    except Exception:  # it may refuse flat tensors, want a closure or make a collective call
        return False
    has_moved = bool((whole - stand_in.weight).abs().max() > _LEAST_MOVE)
    return has_moved and torch.allclose(torch.cat(pieces), whole.flatten(), rtol=1e-6, atol=1e-7)


def why_tensors_are_not_independent(make: Factory, sample: torch.optim.Optimizer) -> str | None:
    """Why it is wrong to give each tensor an optimizer of its own. None too if the trial cannot tell."""
    for options, like in _distinct_cases(sample):
        shape = (_SMALL_SIDE,) * like.ndim
        first, second, other = (_StandIn.draw(shape, like.device, seed, _GRADIENT_SCALES) for seed in range(3))
        try:
            once, again, beside_other = (_stepped(make, options, [first, one])[0] for one in (second, second, other))
        except CollectiveCalled:
            return "it exchanges tensors between ranks by itself (look for a single-device class of it)"
        except Exception:  # it may refuse such small tensors, or want a closure
            is_repeatable = is_independent = False
        else:
            is_repeatable, is_independent = torch.equal(once, again), torch.equal(once, beside_other)
        if options.get("max_grad_norm") and not is_independent:
            return "its max_grad_norm bounds the norm of all gradients (turn that off, and clip before the step)"
        if is_repeatable and not is_independent:
            return "its update of one tensor depends on the others"
    return None


def _distinct_cases(sample: torch.optim.Optimizer) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """A group's options and a tensor of it, for each number of dimensions. Groups that differ in rates are one case."""
    seen = set()
    for param_group in sample.param_groups:
        options = {key: value for key, value in param_group.items() if key not in ("params", "param_names")}
        essentials = {key: value for key, value in options.items() if key not in _INCIDENTAL_KEYS}
        essentials["weight_decay"] = bool(options.get("weight_decay"))
        for like in param_group["params"]:
            case = (repr(essentials), like.ndim)
            if case not in seen:
                seen.add(case)
                yield options, like


def _stepped(make: Factory, options: Mapping[str, Any], stand_ins: Sequence[_StandIn]) -> list[torch.Tensor]:
    """The weights after one optimizer has taken all the steps."""
    params = [nn.Parameter(stand_in.weight.clone()) for stand_in in stand_ins]
    names = [f"stand_in_{index}" for index in range(len(params))]
    lr = max(float(options.get("lr") or 0), _LEAST_LR)
    device = params[0].device
    devices = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(devices, device_type=device.type),
        torch.compiler.set_stance("force_eager"),  # torchao's would compile for each shape
        making_delegate(),
        NoCollectives(),
    ):
        optimizer = make([{**options, "lr": lr, "params": list(params), "param_names": names}])
        if callable(getattr(optimizer, "train", None)):  # a schedule-free one steps only in this mode
            optimizer.train()
        for step in range(len(stand_ins[0].gradients)):
            for param, stand_in in zip(params, stand_ins, strict=True):
                param.grad = stand_in.gradients[step].clone()
            optimizer.step()
    return [param.detach() for param in params]
