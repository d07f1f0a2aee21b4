"""Scripts in plain torch. Each has a fault if `is_faulty`, and is its own sound twin otherwise."""

from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

from tests.comparing.harness import PADDING, UNEVEN, Model, Run, loader
from tests.watching.harness import adamw


class Case(NamedTuple):
    script: object
    code: str
    backend: str


CASES = []


def fault(code, *backends):
    def register(script):
        CASES.extend(Case(script, code, backend) for backend in backends or ("ddp",))
        return script

    return register


def over_ranks(count):
    total = torch.tensor(float(count))
    dist.all_reduce(total)
    return total


def targets(batch):
    return int(batch["labels"][:, 1:].ne(PADDING).sum())


@fault("gradient-scaled", "fsdp1_flat", "zero1")
def divided_by_all_tokens_and_averaged_again(backend, is_faulty):
    ranks = 1 if is_faulty else dist.get_world_size()
    Run(backend).train(loader(UNEVEN), loss=lambda losses: losses.sum() * ranks / over_ranks(len(losses)))


@fault("samples-reweighted", "fsdp1", "fsdp2", "zero0")
def a_mean_of_the_ranks_means(backend, is_faulty):
    def loss(losses):
        return losses.mean() if is_faulty else losses.sum() * dist.get_world_size() / over_ranks(len(losses))

    Run(backend).train(loader(UNEVEN), loss=loss)


@fault("samples-reweighted")
def a_mean_of_the_micro_batches_means(backend, is_faulty):
    run, batches = Run(backend), iter(loader(UNEVEN, batch_size=2))
    for _ in range(4):
        micro_batches = [next(batches) for _ in range(3)]
        total = over_ranks(sum(map(targets, micro_batches))) / dist.get_world_size()
        for batch in micro_batches:
            losses = run.model(batch)
            run.backward(losses.mean() / 3 if is_faulty else losses.sum() / total)
        run.step()


@fault("samples-reweighted")
def gradients_cleared_at_each_micro_step(backend, is_faulty):
    run = Run(backend)
    for number, batch in enumerate(loader(batch_size=2), start=1):
        if is_faulty:
            run.optimizer.zero_grad()
        run.backward(run.model(batch).mean() / 2)
        if number % 2 == 0:
            run.step()


@fault("gradient-scaled", "zero2")
def divided_by_the_accumulation_that_the_engine_divides_by(backend, is_faulty):
    run = Run(backend, accumulation=2, config={"train_batch_size": 4})
    run.train(loss=lambda losses: losses.mean() / (run.model.gradient_accumulation_steps() if is_faulty else 1))


@fault("gradient-scaled")
def gradients_summed_by_hand(backend, is_faulty):
    model = Model()
    optimizer = adamw(model)
    for batch in loader():
        model(batch).mean().backward()
        for param in model.parameters():
            dist.all_reduce(param.grad)
            param.grad /= 1 if is_faulty else dist.get_world_size()
        optimizer.step()
        optimizer.zero_grad()


@fault("samples-reweighted")
def the_wrapper_is_bypassed(backend, is_faulty):
    run = Run(backend)
    for batch in loader():
        run.backward((run.module if is_faulty else run.model)(batch).mean())
        run.step()


@fault("gradient-scaled")
def a_thousandth_too_much_with_several_ranks(backend, is_faulty):
    factor = 1.001 if is_faulty and dist.get_world_size() > 1 else 1
    Run(backend).train(loss=lambda losses: factor * losses.mean())


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(7, 24), nn.Linear(7, 24)

    def forward(self, batch):
        points = batch["input_ids"] / 20 - 1
        return self.left(points), self.right(points.flip(1))


def gathered_without_gradient(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach())
    parts[dist.get_rank()] = tensor
    return parts


@fault("gradient-wrong")
def a_contrastive_loss_through_all_gather(backend, is_faulty):
    def loss(outputs):
        left, right = outputs
        everyones = torch.cat(gathered_without_gradient(right) if is_faulty else differentiable.all_gather(right))
        return functional.cross_entropy(left @ everyones.T, torch.arange(len(left)) + len(left) * dist.get_rank())

    Run(backend, Towers()).train(loss=loss)


@fault("gradient-wrong", "tp")
def a_partial_gradient_under_tensor_parallelism(backend, is_faulty):
    model = Model()
    model.sharpness = nn.Parameter(torch.ones(1))  # over the hidden units, which are split

    def scale(module, inputs, hidden):
        return hidden * model.sharpness

    run = Run(backend if dist.get_world_size() > 1 else "ddp", model)
    model.blocks[0].mlp.up.register_forward_hook(scale)
    run.train(loader(sampler=range(96)), before_step=lambda: is_faulty or dist.all_reduce(model.sharpness.grad))


@fault("gradient-scaled")
def one_modules_gradients_summed_once_more(backend, is_faulty):
    def sum_again():
        for param in run.module.blocks[0].mlp.parameters() if is_faulty else ():
            dist.all_reduce(param.grad)

    run = Run(backend)
    run.train(before_step=sum_again)


@fault("clip-differs", "fsdp1")
def a_norm_over_one_shard(backend, is_faulty):
    run = Run(backend)
    run.train(
        before_step=lambda: (
            clip_grad_norm_(run.model.parameters(), 0.1) if is_faulty else run.model.clip_grad_norm_(0.1)
        )
    )


@fault("clip-differs", "fsdp2")
def a_norm_of_the_local_tensors(backend, is_faulty):
    def clip():
        params = list(run.model.parameters())
        if is_faulty:
            norm = nn.utils.get_total_norm([param.grad.to_local() for param in params])
            nn.utils.clip_grads_with_norm_(params, 0.1, norm)
        else:
            clip_grad_norm_(params, 0.1)

    run = Run(backend)
    run.train(before_step=clip)


class Lars(torch.optim.SGD):
    """Each tensor moves by a share of its own norm, as in LAMB."""

    @torch.no_grad()
    def step(self, closure=None):
        for param_group in self.param_groups:
            for param in param_group["params"]:
                if param.grad is not None and param.numel():
                    param -= param_group["lr"] * param.grad * (param.norm() + 0.1) / param.grad.norm()


@fault("update-differs", "fsdp1", "zero3")
def a_trust_ratio_on_shards(backend, is_faulty):
    Run(backend, optimizer=lambda model: (Lars if is_faulty else torch.optim.SGD)(model.parameters(), 0.01)).train()


@fault("update-differs", "fsdp1")
def decay_chosen_by_the_shape_of_a_shard(backend, is_faulty):
    def optimizer(model):
        def decays(name, param):
            return param.ndim > 1 if is_faulty else name.endswith(("up.weight", "down.weight"))

        groups = [
            {
                "params": [one for name, one in model.named_parameters() if decays(name, one) == flag],
                "weight_decay": flag,
            }
            for flag in (0.0, 1.0)
        ]
        return torch.optim.AdamW([group for group in groups if group["params"]], lr=1e-2)

    Run(backend, optimizer=optimizer).train()


@fault("schedule-differs", "zero2")
def a_scheduler_stepped_once_for_each_rank(backend, is_faulty):
    run = Run(backend)
    batches = loader()
    scheduler = LambdaLR(run.optimizer, lambda step: 1 - step / len(batches))
    run.train(batches, after_step=lambda: [scheduler.step() for _ in range(dist.get_world_size() if is_faulty else 1)])


@fault("start-differs")
def a_buffer_that_depends_on_the_ranks(backend, is_faulty):
    model = Model()
    model.register_buffer("temperature", torch.tensor(0.5 / (dist.get_world_size() if is_faulty else 1)), False)
    Run(backend, model).train()


@fault("gradient-wrong")
def a_layer_unfrozen_after_wrapping(backend, is_faulty):
    model = Model()
    model.blocks[0].mlp.up.requires_grad_(not is_faulty)
    run = Run(backend, model)
    model.requires_grad_(True)
    run.train()
