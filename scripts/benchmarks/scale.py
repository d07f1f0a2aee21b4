"""A 405B-shaped Llama under FSDP2 at up to 1024 ranks. Simulated: one process, a fake group, a meta model.

The rank's message is the real one. The other ranks' are copies of it, which is what a clean run sends.
Values cannot be read on the meta device; comparing them adds one hash to the message.
"""

import json
import time
import zlib

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import distgroups as dg
from distgroups.backends import LiveModel
from distgroups.base.patches import Patches
from distgroups.ranks.exchange import Exchange
from distgroups.ranks.rounds import Outcome
from scripts.benchmarks.measuring import llama_405b, seconds
from scripts.benchmarks.planning import plan_and_group


def simulate(world, layers, replicas=1):
    dist.init_process_group("fake", rank=world - 1, world_size=world, store=FakeStore())
    try:
        model = llama_405b(layers)
        plan = dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), lr=3e-4, weight_decay=0.1)
        shape = (replicas, world // replicas) if replicas > 1 else (world,)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        assert dg.Catalog.of(model).fingerprint() == plan.catalog.fingerprint()
        found = {"planning": seconds(lambda: plan_and_group(model)), "exchanges": 0, "tensors": len(plan.catalog)}
        live = LiveModel(model)
        found["pieces"] = seconds(lambda: [live.piece(param) for param in model.parameters()])

        def exchange(self, message, reducer):
            line = json.dumps([world - 1, message])
            start = time.perf_counter()
            outcome = json.dumps(Outcome(reducer({rank: json.loads(line)[1] for rank in range(world)}), []))
            found.update(exchanges=found["exchanges"] + 1, sent=len(line), judged=world * len(line))
            found.update(received=len(zlib.compress(outcome.encode())), judging=time.perf_counter() - start)
            return Outcome(*json.loads(outcome))

        optimizer = torch.optim.AdamW(plan.groups(model))
        with Patches() as patches:
            patches.set_attribute(Exchange, "run", exchange)
            patches.set_attribute(Exchange, "meet", lambda self: [])  # only a job's first call holds a roll call
            found["verify"] = seconds(lambda: dg.verify(plan, model, optimizer, values=False))
        return found
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    for world, layers, replicas in ((64, 126, 1), (1024, 12, 1), (1024, 126, 1), (1024, 126, 128)):
        print(
            "{world} ranks, {replicas} replicas, {tensors} tensors: planning {planning:.3f} s, locating pieces "
            "{pieces:.2f} s, "
            "verify {verify:.2f} s; {exchanges} exchange, {sent} B sent and {received} B received by a rank; "
            "one rank reads {judged} B in {judging:.3f} s".format(
                world=world, replicas=replicas, **simulate(world, layers, replicas)
            )
        )
