"""Train under FSDP2. At each step, hand the weights to an engine in another process, and fold them into an EMA."""

import multiprocessing
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import distgroups as dg


def build():
    return nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 1))


def engine(connection):
    """It stands for an inference server: a bf16 model in a process that is none of the ranks."""
    model = build().bfloat16()
    catalog = dg.Catalog.of(model)
    while connection.recv() == "weights":
        dg.update(catalog, model, iter(connection.recv, None))
        connection.send(dg.digest(catalog, model))


is_first = os.environ["RANK"] == "0"
if is_first:
    connection, engines_end = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=engine, args=(engines_end,), daemon=True).start()

dist.init_process_group("gloo")
torch.manual_seed(0)
model = build()
plan = dg.Plan(dg.Catalog.of(model), lr=1e-2, weight_decay=0.0)
fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(plan.groups(model))
inputs = torch.randn(16, 8)


def hand_over():
    """Returns whether the engine has the trainer's weights, to the bit."""
    expected = dg.digest(plan, model, dtype=torch.bfloat16)
    pairs = dg.gather(plan, model, dtype=torch.bfloat16, to=0)
    if not is_first:
        return None
    connection.send("weights")
    for pair in pairs:
        connection.send(pair)
    connection.send(None)
    return connection.recv() == expected


ema = {name: tensor.cpu() for name, tensor in dg.gather(plan, model, to=0)}  # empty on the other ranks
for step in range(3):
    model(inputs.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    has_arrived = hand_over()
    for name, tensor in dg.gather(plan, model, to=0):
        ema[name] = ema[name].lerp(tensor.cpu(), 0.1) if name in plan.catalog else tensor.cpu()  # a buffer is copied
    if is_first:
        print(f"step {step}: the engine has the weights: {has_arrived}")

# Swap the EMA in, evaluate it, and swap it out again. With a dtype, a digest is of the master weights, if any.
before = dg.digest(plan, model, dtype=torch.float32)
trained = {name: tensor.cpu() for name, tensor in dg.gather(plan, model, to=0)}
dg.update(plan, model, ema)
swapped_in = dg.digest(plan, model, dtype=torch.float32)
with torch.no_grad():
    model(inputs)
dg.update(plan, model, trained)
after = dg.digest(plan, model, dtype=torch.float32)
if is_first:
    print(f"the EMA was evaluated: {swapped_in == dg.digest(plan, ema, dtype=torch.float32) != before}")
    print(f"no bit of the model has changed: {after == before}")
    connection.send("stop")
dist.destroy_process_group()
