"""`WholeTensorOptimizer` with torch's Muon on two ranks, beside its peers; its memory; and its balance on 64 ranks."""

import ctypes
import functools
import math
import statistics
from collections import Counter
from typing import NamedTuple

import deepspeed
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import distgroups as dg
from distgroups.backends.libraries.torch_internals import local_tensor
from distgroups.optim.owners import Load, Owners, work_of
from distgroups.rehearsal.exact_muon import ExactMuon
from distgroups.sharding.transfer import BUCKET_BYTES
from scripts.benchmarks.measuring import extra_megabytes, on_ranks, race
from tests.support import jobs, models

MAKERS = {"muon": torch.optim.Muon, "adamw": torch.optim.AdamW}
WIDTH = 1024
M_MMAP_THRESHOLD = -3


def llama(width):
    return models.llama(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=4)


def muon_plan(model):
    return dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), dg.recipes.muon(), lr=1e-3, weight_decay=0.1)


def loss_of(model):
    tokens = models.batch(0)[:1]
    return model(input_ids=tokens, labels=tokens).loss


def collectives(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return sum(event.name.startswith("gloo:") for event in profile.events())


def under_fsdp2(muon, width):
    """Both step the same matrices, with the same gradients."""
    model = llama(width)
    plan = muon_plan(model)
    loss_of(jobs.fsdp2(model)).backward()
    steps = {
        "ours": dg.WholeTensorOptimizer(plan, model, muon, optimizer="muon").step,
        "torch": muon(plan.groups(model, optimizer="muon")).step,
    }
    return race(steps, 5), {name: collectives(step) for name, step in steps.items()}


def under_zero(stage, width):
    """DeepSpeed's Muon works during the backward pass, so this times a whole training step, on six tokens a rank."""

    def engine(block=None):
        model = llama(width)
        plan = muon_plan(model)
        config = dg.deepspeed_config(plan, stage=stage, micro_batch_size=1)
        if block is None:
            optimizer = dg.WholeTensorOptimizer(plan, model, MAKERS)
            return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        config["optimizer"] = {"type": "Muon", "params": {"lr": 1e-3, "torch_adam": True, **block}}
        config["zero_optimization"]["reduce_scatter"] = stage < 3
        return deepspeed.initialize(model=model, model_parameters=plan.groups(model), config=config)[0]

    def step(engine):
        engine.backward(loss_of(engine))
        engine.step()

    engines = {"ours": engine(), "standard": engine({"ns_method": "standard"}), "gram": engine({"ns_method": "gram"})}
    return race({name: functools.partial(step, one) for name, one in engines.items()}, 5)


def memory(layers, bucket_bytes):
    """Without Newton-Schulz iterations, whose own scratch memory does not depend on who calls them."""
    # Or glibc would keep freed matrices resident, in holes that the next ones do not fit.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    plan = dg.Plan(dg.Catalog.of(model), lr=1e-3, ns_steps=0)
    for module in [*model, model]:
        jobs.fully_shard(module)
    model(torch.ones(1, WIDTH)).sum().backward()
    if bucket_bytes is None:
        optimizer = torch.optim.Muon(plan.groups(model))
    else:
        optimizer = dg.WholeTensorOptimizer(plan, model, torch.optim.Muon, bucket_bytes=bucket_bytes)
    optimizer.step()
    momenta = [state["momentum_buffer"] for state in optimizer.state.values() if "momentum_buffer" in state]
    return sum(local_tensor(momentum).nbytes for momentum in momenta) / 1e6, extra_megabytes(optimizer.step)


class Simulation(NamedTuple):
    """One step. The lists are by rank."""

    waves: int
    collectives: int
    work_over_even: float  # each wave takes as long as its busiest owner
    bytes_sent: list[float]
    bytes_owned: list[int]
    most_bytes_in_wave: int


def simulate(shapes, ranks, bucket_bytes=BUCKET_BYTES):
    """The owners are those that a real job chooses. Each matrix is in fp32, and sharded evenly over all ranks."""
    loads = {name: Load(name, work_of(shape), 4 * math.prod(shape)) for name, shape in shapes.items()}
    waves = Owners(range(ranks), bucket_bytes).deal(list(loads.values()))
    collective_count = 1  # to agree on which tensors have gradients
    slowest = most_bytes_in_wave = 0
    owned, sent = [0] * ranks, [0] * ranks
    for wave in waves:
        work, nbytes = Counter(), Counter()
        for name, owner in wave.items():
            work[owner] += loads[name].work
            nbytes[owner] += loads[name].nbytes
        busiest = 0
        for rank in range(ranks):
            shards_for_others = (nbytes.total() - nbytes[rank]) / ranks
            others_shards_of_own = nbytes[rank] * (ranks - 1) / ranks
            sent[rank] += 2 * shards_for_others + others_shards_of_own  # weights and gradients there, weights back
            owned[rank] += nbytes[rank]
            busiest = max(busiest, shards_for_others, others_shards_of_own)
        collective_count += math.ceil(2 * busiest / bucket_bytes) + math.ceil(busiest / bucket_bytes)
        slowest += max(work.values())
        most_bytes_in_wave = max(most_bytes_in_wave, *nbytes.values())
    even_work = sum(load.work for load in loads.values()) / ranks
    return Simulation(len(waves), collective_count, slowest / even_work, sent, owned, most_bytes_in_wave)


def muon_shapes(plan):
    return {entry.name: entry.shape for entry in plan.catalog if plan.options(entry.name)["optimizer"] == "muon"}


def llama_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        return LlamaForCausalLM(LlamaConfig(vocab_size=128256, num_hidden_layers=80, **sizes))


def over_mean(by_rank):
    return max(by_rank) / statistics.mean(by_rank)


def print_fsdp2():
    """A processor without bfloat16 instructions spends nearly all of Muon's time on arithmetic. In float32 less so."""
    for muon, width in [(torch.optim.Muon, 128), (torch.optim.Muon, 256), (ExactMuon, 128), (ExactMuon, 512)]:
        times, counts = on_ranks(2, under_fsdp2, muon, width)
        print(
            f"FSDP2, {muon.__name__}, width {width}: "
            f"ours {times['ours'] * 1e3:.0f} ms in {counts['ours']} collectives, "
            f"torch's {times['torch'] * 1e3:.0f} ms in {counts['torch']}: "
            f"{times['torch'] / times['ours']:.1f}x as fast",
            flush=True,
        )


def print_zero():
    for stage in (2, 3):
        times = on_ranks(2, under_zero, stage, 128)
        figures = [f"{name} {taken * 1e3:.0f} ms ({taken / times['ours']:.2f})" for name, taken in times.items()]
        print(f"ZeRO-{stage}, a training step: {', '.join(figures)}", flush=True)


def print_memory():
    for title, bucket_bytes in {"ours": BUCKET_BYTES, "ours with 8 MiB": 8 << 20, "torch's": None}.items():
        for layers in (48, 96):
            state, extra = on_ranks(2, memory, layers, bucket_bytes)
            print(
                f"{layers * WIDTH**2 * 4 / 1e6:.0f} MB of matrices, {title}: "
                f"{state:.0f} MB of state on a rank, and {extra:.0f} MB more during a step",
                flush=True,
            )


def print_simulation(ranks=64):
    shapes = muon_shapes(muon_plan(llama_70b()))
    step = simulate(shapes, ranks)
    print(
        f"70B on {ranks} ranks: {len(shapes)} matrices in {step.waves} waves, {step.collectives} collectives. "
        f"Over an even split: time {step.work_over_even:.2f}, state {over_mean(step.bytes_owned):.2f}, "
        f"traffic {over_mean(step.bytes_sent):.2f}. The busiest rank sends {max(step.bytes_sent) / 1e9:.1f} GB, keeps "
        f"{max(step.bytes_owned) / 1e9:.1f} GB of momentum, and owns {step.most_bytes_in_wave / 1e9:.2f} GB in a wave."
    )


if __name__ == "__main__":
    print_fsdp2()
    print_zero()
    print_memory()
    print_simulation()
