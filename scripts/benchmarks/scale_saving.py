"""A save of `Checkpoints` on up to 1024 ranks. Simulated: one process plays rank 0, the busiest, of a fake group.

The model has the tensors of a 405B Llama, with fewer and shorter rows, under FSDP2 with AdamW. The other ranks'
messages and files are copies of this rank's.
"""

import json
import os
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import distgroups as dg
from distgroups.base.patches import Patches
from distgroups.checkpoint.format.run_manifest import MANIFEST, rank_file
from distgroups.checkpoint.split import agreement
from distgroups.checkpoint.storage.local import LocalStorage
from distgroups.ranks.exchange import Exchange
from distgroups.ranks.rounds import Outcome
from tests.support import models

KEEP = 3


def sharded_job(world, layers):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 8, "vocab_size": 8192}
    with torch.device("meta"):
        model = models.llama(**sizes, num_hidden_layers=layers, tie_word_embeddings=False)
    plan = dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), lr=3e-4, weight_decay=0.1)
    mesh = dist.init_device_mesh("cpu", (world,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    dg.materialize(model, "cpu")
    optimizer = torch.optim.AdamW(plan.groups(model))
    for param in model.parameters():
        param.detach().to_local().normal_()
        param.grad = param.detach().clone()
    optimizer.step()
    return plan, model, optimizer


def stored_size(text, room):
    """The store gets a long message compressed."""
    return len(text) if len(text) <= room else len(zlib.compress(text.encode(), level=1))


def count_into(counts, patches, world, root):
    senders = world

    def join_specs(original, *args):
        """Only the rank with a tensor's first element announces it, so no other has a message like rank 0's."""
        nonlocal senders
        senders = 1
        specs = original(*args)
        senders = world
        return specs

    def exchange(self, message, reducer):
        for own in root.glob(f"*/{rank_file(0)}"):
            for rank in range(1, world) if not own.with_name(rank_file(1)).exists() else ():
                os.link(own, own.with_name(rank_file(rank)))
        text = json.dumps(message)
        start = time.perf_counter()
        outcome = json.dumps(Outcome(reducer({rank: json.loads(text) for rank in range(senders)}), []))
        side = "background" if "background" in self._operation else "blocking"
        counts.update({f"{side} exchanges": 1, f"{side} sent": stored_size(text, (4 << 20) // world)})
        counts.update({f"{side} received": stored_size(outcome, 4096), f"{side} seconds": time.perf_counter() - start})
        return Outcome(*json.loads(outcome))

    def list_folder(original, storage):
        entries = original(storage)
        counts.update({"listings": 1, "names listed": len(entries)})
        return entries

    def open_file(original, storage, name):
        file = original(storage, name)
        counts.update({"files read": 1, "bytes read": file.size})
        return file

    patches.set_attribute(Exchange, "run", exchange)
    patches.set_attribute(Exchange, "meet", lambda self: [])  # only a job's first call holds a roll call
    patches.wrap(agreement, "_join_specs", join_specs)
    patches.wrap(LocalStorage, "_entries", list_folder)
    patches.wrap(LocalStorage, "open", open_file)


def simulate(world, layers, keep=KEEP):
    """The counts of the first save, and of one that removes an old checkpoint."""
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    try:
        job, counts, saves = sharded_job(world, layers), Counter(), []
        with tempfile.TemporaryDirectory() as folder, Patches() as patches:
            count_into(counts, patches, world, Path(folder))
            with dg.Checkpoints(folder, *job, keep=keep) as run:
                for step in range(keep + 1):
                    counts.clear()
                    run.save(step)
                    run.wait()
                    saves.append(counts.copy())
            saves[-1]["manifest bytes"] = Path(run.path(), MANIFEST).stat().st_size
        return saves[0], saves[-1]
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    for world, layers in ((64, 126), (1024, 12), (1024, 126)):
        print(f"{world} ranks, {9 * layers + 3} parameters. Seconds are the last rank's, to read all messages.")
        for title, counts in zip(("first save", "later save"), simulate(world, layers), strict=True):
            print(f"  {title}: " + ", ".join(f"{name} {round(count, 2)}" for name, count in counts.items()))
