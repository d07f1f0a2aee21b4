"""Records of real training, made in one process that plays each rank in turn."""

import copy
import functools
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from distgroups.catalog import Catalog
from distgroups.comparing.noise import disturb, precision_to_disturb
from distgroups.comparing.record import Batch, Record, Step, Tensor
from distgroups.sharding.pieces import Piece
from distgroups.sharding.sketch import magnitudes, seed_of, sketch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SAMPLES = 8


class Model(nn.Module):
    """The key's third of the fused bias has a gradient that is only rounding, and ReLU has a kink."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50, 16)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.norm = nn.LayerNorm(16)
        self.mlp = nn.Sequential(nn.Linear(16, 40, bias=False), nn.ReLU(), nn.Linear(40, 16, bias=False))
        self.head = nn.Linear(16, 50, bias=False)
        self.register_buffer("positions", torch.linspace(0, 1, 12 * 16).view(12, 16).sin(), persistent=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return self.head(x + self.mlp(self.norm(x)))


def data(number, seed=0, is_even=False):
    generator = torch.Generator().manual_seed(100 * seed + number)
    tokens, labels = torch.randint(50, (2, SAMPLES, 12), generator=generator)
    lengths = torch.tensor([12] * SAMPLES if is_even else [2, 3, 3, 5, 8, 10, 12, 12])
    return tokens, labels.masked_fill(torch.arange(12) >= lengths[:, None], -100)


def sketched(name, tensor):
    return sketch(Piece.whole(tensor), seed_of(name))


def right_loss(total, part):
    """For one backward pass, from the sum of its losses. The passes of a step are added, and the ranks averaged."""
    return total * part.ranks / part.step_tokens


def mean_of_means(total, part):
    return total / part.tokens / part.accumulation


def adamw(params, lr=1e-3, weight_decay=0.1):
    return torch.optim.AdamW(params, lr=lr, weight_decay=weight_decay)


def nothing(*args):
    pass


@functools.cache
def first_model(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = Model()
    return model, Catalog.of(model)


def record(ranks=1, accumulation=1, *, steps=3, seed=0, precision="fp32", repeats=None, **changes):
    """`changes` replace parts of the loop. To measure its noise, a run `repeats` an earlier one."""
    parts = {"loss": right_loss, "optimizer": adamw, "data": data, "schedule": lambda step: 1.0}
    hooks = dict.fromkeys(["before_step", "before_pass", "after_passes", "clip"], nothing)
    loop = SimpleNamespace(**parts | hooks | changes, ranks=ranks, accumulation=accumulation, precision=precision)
    model, catalog = first_model(seed)
    model = copy.deepcopy(model)
    params = dict(model.named_parameters())
    if repeats is not None:
        for name, param in params.items():
            disturb(name, Piece.whole(param), precision_to_disturb(repeats))
    optimizer = loop.optimizer(list(params.values()))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, loop.schedule)
    result = Record(ranks, accumulation, precision, {entry.name: Tensor.of(entry) for entry in catalog})
    result.lines = {"backward": "train.py:20", "clip": "train.py:21", "step": "train.py:22"}
    for tensor in result.tensors.values():
        tensor.optimizer = type(optimizer).__name__
    for number in range(1, steps + 1):
        loop.before_step(model, optimizer, number)
        step = Step(number, buffers={"positions": sketched("positions", model.positions)})
        step.batches = list(_passes(model, loop, *loop.data(number, seed)))
        loop.after_passes(model, number)
        _step(model, optimizer, loop, step)
        scheduler.step()
        result.steps.append(step)
    return result


def _passes(model, loop, tokens, labels):
    params = dict(model.named_parameters())
    count = loop.ranks * loop.accumulation
    loss_scale = 256 if loop.precision == "fp16" else 1
    for index, (inputs, targets) in enumerate(zip(tokens.chunk(count), labels.chunk(count), strict=True)):
        micro_step, rank = divmod(index, loop.ranks)
        loop.before_pass(model, rank, micro_step)
        with torch.autocast("cpu", DTYPES.get(loop.precision), enabled=loop.precision in DTYPES):
            logits = model(inputs)
        total = functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")
        counts = {"tokens": int((targets >= 0).sum()), "step_tokens": int((labels >= 0).sum())}
        loss = loop.loss(total, SimpleNamespace(**counts, rank=rank, ranks=loop.ranks, accumulation=loop.accumulation))
        gradients = dict(zip(params, torch.autograd.grad(loss_scale * loss, list(params.values())), strict=True))
        for name, param in params.items():
            term = gradients[name] / loss_scale / loop.ranks
            param.grad = term if param.grad is None else param.grad + term
        whole = sum(sketched(*item) for item in gradients.items()) if count > 1 else None
        yield Batch(rank, micro_step, tuple(str(row.tolist()) for row in inputs), counts["tokens"], whole)


def _step(model, optimizer, loop, step):
    params = dict(model.named_parameters())
    with_gradient = {name: param for name, param in params.items() if param.grad is not None}
    for name, param in params.items():
        step.tensor(name).weight = sketched(name, param)
    for name, param in with_gradient.items():
        step.tensor(name).gradient = step.tensor(name).clipped = sketched(name, param.grad)
        step.tensor(name).magnitudes = magnitudes(Piece.whole(param.grad))
    if loop.clip is not nothing:
        loop.clip(list(params.values()))
        for name, param in with_gradient.items():
            step.tensor(name).clipped = sketched(name, param.grad)
    optimizer.step()
    options = {key: value for key, value in optimizer.param_groups[0].items() if key != "params"}
    for name, param in params.items():
        step.tensor(name).update = sketched(name, param) - step.tensor(name).weight
        step.tensor(name).options = dict(options)
    model.zero_grad()
