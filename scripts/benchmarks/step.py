"""Training steps on two ranks: the plan's groups beside hand-written ones, and u-muP beside one group a tensor."""

import functools
import statistics

import torch
import unit_scaling as uu

import distgroups as dg
from scripts.benchmarks.measuring import on_ranks, race, seconds
from tests.support import jobs, models


def llama():
    return models.llama(hidden_size=128, intermediate_size=512, num_hidden_layers=4)


def whole_steps(backend):
    """A second job with hand-written groups shows what noise alone does."""

    def step(job):
        loss = job.model(input_ids=models.batch(0), labels=models.batch(0)).loss
        job.model.backward(loss) if job.is_zero else loss.backward()
        (job.model if job.is_zero else job.optimizer).step()
        job.optimizer.zero_grad()

    config = dg.deepspeed_config(models.plan_of(llama()), stage=2, micro_batch_size=1)
    makers = {"ours": None, **dict.fromkeys(("hand", "hand again"), lambda plan, model: models.groups_by_hand(model))}
    built = {name: jobs.Job(backend, llama, groups=groups, config=dict(config)) for name, groups in makers.items()}
    return race({name: functools.partial(step, job) for name, job in built.items()}, 40)


def umup_steps():
    def make():
        return uu.TransformerDecoder(hidden_size=64, vocab_size=256, layers=22, heads=2)

    def plan(model):
        return dg.Plan(dg.Catalog.of(model), dg.recipes.umup(), lr=0.1, weight_decay=1e-4)

    def theirs(plan, model):
        return uu.optim.scaled_parameters(model.parameters(), uu.optim.lr_scale_func_adam, lr=0.1, weight_decay=1e-4)

    config = dg.deepspeed_config(plan(make()), stage=2, micro_batch_size=1)
    built = [jobs.Job("zero2", make, plan, groups, config=dict(config)) for groups in (None, theirs)]
    times = [[], []]
    for _ in range(15):
        for job, taken in zip(built, times, strict=True):
            job.model.backward(job.model(torch.randint(256, (2, 8))).square().mean())
            taken.append(seconds(job.model.step))
    return [(len(job.client.param_groups), statistics.median(taken)) for job, taken in zip(built, times, strict=True)]


if __name__ == "__main__":
    for backend in ("ddp", "fsdp2", "zero2"):
        times = on_ranks(2, whole_steps, backend)
        ratios = times["ours"] / times["hand"], times["hand again"] / times["hand"]
        print(
            f"{backend}: {times['ours'] * 1e3:.0f} ms, {ratios[0]:.2f}x hand-written groups (they against themselves: "
            f"{ratios[1]:.2f}x)"
        )
    (few, ours), (many, theirs) = on_ranks(2, umup_steps)
    print(
        f"u-muP optimizer step, ZeRO-2: {few} groups {ours * 1e3:.0f} ms, {many} groups {theirs * 1e3:.0f} ms: "
        f"{theirs / ours:.1f}x as fast"
    )
