"""`gather` on two ranks, beside `get_model_state_dict` and ZeRO-3's `GatheredParameters`; `update` from it; memory."""

import collections
import ctypes

import deepspeed
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

import distgroups as dg
from scripts.benchmarks.measuring import extra_megabytes, on_ranks, race, seconds
from scripts.benchmarks.whole_tensors import M_MMAP_THRESHOLD
from tests.support import jobs, models

SIZES = [(128, 64), (512, 16)]  # width and layers of a Llama


def llama(width, layers):
    return models.llama(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers)


def consume(pairs):
    collections.deque(pairs, maxlen=0)


def sharded(backend, model):
    if backend == "fsdp2":
        return jobs.fsdp2(model)
    config = jobs.zero_config(3) | {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def peers(backend, model):
    """Each makes every tensor whole on every rank."""
    if backend == "fsdp2":
        options = StateDictOptions(full_state_dict=True)
        return {"get_model_state_dict": lambda: get_model_state_dict(model, options=options)}

    def gather_in(lists):
        for params in lists:
            with deepspeed.zero.GatheredParameters(params):
                pass

    params = list(model.parameters())
    return {
        "GatheredParameters, all at once": lambda: gather_in([params]),
        "GatheredParameters, one by one": lambda: gather_in([param] for param in params),
    }


def speed(backend, width, layers):
    model, copy = llama(width, layers), llama(width, layers)
    catalog = dg.Catalog.of(model)
    model = sharded(backend, model)
    first = seconds(lambda: consume(dg.gather(catalog, model)))
    ours = {
        "gather": lambda: consume(dg.gather(catalog, model)),
        "gather to one rank": lambda: consume(dg.gather(catalog, model, to=0)),
        "gather and update a copy": lambda: dg.update(catalog, copy, dg.gather(catalog, model)),
    }
    times = race(ours | peers(backend, model), 5) | {"the first gather": first}
    return len(catalog), sum(entry.numel for entry in catalog) * 4 / 1e6, times


def memory(backend, layers):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # or glibc would keep freed tensors resident
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(layers)))
    catalog = dg.Catalog.of(model)
    model = sharded(backend, model)
    works = {
        "gather": lambda: consume(dg.gather(catalog, model)),
        "gather and update": lambda: dg.update(catalog, model, dg.gather(catalog, model)),
    }
    return {name: extra_megabytes(work) for name, work in (works | peers(backend, model)).items()}


def print_speed():
    for width, layers in SIZES:
        for backend in ("fsdp2", "zero3"):
            count, megabytes, times = on_ranks(2, speed, backend, width, layers)
            print(f"{backend}, {count} tensors, {megabytes:.0f} MB")
            for name, taken in times.items():
                print(f"  {name}: {taken * 1e3:.0f} ms ({taken / times['gather']:.2f})", flush=True)


def print_memory():
    for backend in ("fsdp2", "zero3"):
        for layers in (48, 96):
            figures = [f"{name} {extra:.0f} MB" for name, extra in on_ranks(2, memory, backend, layers).items()]
            print(f"{backend}, {layers * 4.194:.0f} MB of weights, more on rank 0: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    print_speed()
    print_memory()
