"""What `watch`, `compare` and `dg.save` ask of the store on up to 16,384 ranks, and what a TCP store serves.

Simulated. Each runs on 2 and on 4 real ranks, and its rounds are noted. Those are then replayed through `Round`, with
the messages of the real ranks, against a store that counts. A reply that grew from 2 ranks to 4 goes on growing so.
"""

import contextlib
import io
import json
import multiprocessing
import pickle
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

import distgroups as dg
from distgroups.base.patches import Patches
from distgroups.ranks.board import Board
from distgroups.ranks.exchange import Exchange
from distgroups.ranks.rounds import Round
from distgroups.verification.training.history import FIRST_STEPS
from tests.comparing import harness as comparing
from tests.support import jobs, ranks
from tests.watching import harness as watching

WORLDS = (1024, 16_384)


class Noted(NamedTuple):
    """One rank's part in one round."""

    message: Any
    attachments: dict[str, Any]
    reply_bytes: int


class CountingStore:
    """As much of a store as a `Round` uses."""

    def __init__(self):
        self.values = {}
        self.counts = Counter()

    def _count(self, *carried):
        self.counts.update(requests=1, bytes=sum(map(len, carried)))

    def set(self, key, value):
        self.multi_set([key], [value])

    def multi_set(self, keys, values):
        self._count(*values)
        self.values.update({key: bytearray(_bytes(value)) for key, value in zip(keys, values, strict=True)})

    def append(self, key, value):
        self._count(value)
        self.values.setdefault(key, bytearray()).extend(_bytes(value))

    def add(self, key, amount):
        self._count()
        self.values[key] = self.values.get(key, 0) + amount
        return self.values[key]

    def check(self, keys):
        self._count()
        return all(key in self.values for key in keys)

    def compare_set(self, key, expected, desired):
        if key not in self.values and not expected:
            self.values[key] = _bytes(desired)
        value = bytes(self.values.get(key, _bytes(expected)))
        self._count(value)
        return value

    def delete_key(self, key):
        self._count()
        self.values.pop(key, None)


def _bytes(value):
    return value.encode() if isinstance(value, str) else value


def replay(noted, world, reply_bytes):
    """The counts of all ranks, and the requests of the busiest: it arrives last, and clears the round."""
    store, members = CountingStore(), list(range(world))
    for rank in members:
        own = noted[rank if rank == 0 else 1 + rank % (len(noted) - 1)]
        this_round, before = Round(store, members, rank), store.counts["requests"]
        this_round.attach(own.attachments)
        this_round.send(own.message, lambda messages: None)
    this_round.outcome()
    this_round.depart()
    this_round.clear()
    busiest = store.counts["requests"] - before
    # The others read the outcome and depart. Each also makes two requests before it sends, or on a board one after.
    return store.counts + Counter(requests=4 * world, bytes=reply_bytes * world), busiest


def noting(work, folder):
    """Do `work`, and leave this rank's rounds in `folder`."""
    rounds = []

    def run(original, exchange, message, reducer):
        outcome = original(exchange, message, reducer)
        rounds.append(Noted(message, {}, len(json.dumps(outcome))))
        return outcome

    def post(original, board, name, members, message, attachments, reducer):
        rounds.append(Noted(message, dict(attachments), 0))
        return original(board, name, members, message, attachments, reducer)

    def leave(original, *args):
        Path(folder, str(dist.get_rank())).write_bytes(pickle.dumps(rounds))
        return original(*args)

    patches = Patches()  # never undone: a comparison goes on after its script has returned
    patches.wrap(Exchange, "run", run)
    patches.wrap(Board, "post", post)
    patches.wrap(dist, "barrier", leave)  # each ends with one
    work()


def watch_with_report():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with dg.watch(report=Path(folder, "report.json")):
            watching.Run("fsdp2").train()
        dist.barrier()


def train():
    comparing.Run("fsdp2").train()


def save(path):
    job = jobs.Job("fsdp2").train(1)
    dg.save(job.plan, job.model, path, job.optimizer)
    dist.barrier()


def rounds_on_real_ranks(operation, world):
    """Each round, as the list of the ranks' parts."""
    with tempfile.TemporaryDirectory() as folder:
        if operation == "compare":
            with comparing.comparison(comparing.Forked(partial(noting, train, folder), world)) as one:
                one.record()
        else:
            work = watch_with_report if operation == "watch" else partial(save, Path(folder, "saved"))
            ranks.run(world, noting, work, folder, timeout=300)
        by_rank = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world)]
    rounds = list(zip(*by_rank, strict=True))
    return rounds[: len(rounds) // FIRST_STEPS] if operation == "watch" else rounds  # those of its first look


def simulate(on_two, on_four, world):
    total, busiest = Counter(), 0
    for of_two, of_four in zip(on_two, on_four, strict=True):
        growth = max(0, of_four[0].reply_bytes - of_two[0].reply_bytes) / 2
        counts, most = replay(of_four, world, of_four[0].reply_bytes + round(growth * (world - 4)))
        total += counts
        busiest = max(busiest, most)
    return total, busiest


def _serve(ports):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    ports.put(store.port)
    time.sleep(600)


def requests_served_a_second(rounds=10_000, clients=64):
    """For each second of the server's own CPU time. It has one thread, and the requests are those of a round."""
    context = multiprocessing.get_context("fork")
    ports = context.Queue()
    server = context.Process(target=_serve, args=(ports,), daemon=True)
    server.start()
    try:
        port = ports.get(timeout=60)
        stores = [dist.TCPStore("127.0.0.1", port, wait_for_workers=False) for _ in range(clients)]
        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        for number in range(rounds):
            store = stores[number % clients]
            store.append(f"messages/{number // 128}", "x" * 800)
            store.add("arrived", 1)
            store.check(["outcome"])
            store.compare_set("outcome", "absent", "")
            store.add("departed", 1)
        return 5 * rounds / (sum(psutil.Process(server.pid).cpu_times()[:2]) - before)
    finally:
        server.kill()
        server.join()


if __name__ == "__main__":
    from scripts.benchmarks import scale_store  # the ranks find the functions under this name

    served = requests_served_a_second()
    print(f"a TCP store serves {served:,.0f} requests a second")
    for operation in ("watch", "compare", "save"):
        real = [scale_store.rounds_on_real_ranks(operation, world) for world in (2, 4)]
        for world in WORLDS:
            counts, busiest = simulate(*real, world)
            print(
                f"{operation}, {world} ranks: {len(real[0])} rounds, {counts['requests']:,} requests in "
                f"{counts['requests'] / served:.1f} s, {counts['bytes'] / 1e6:,.0f} MB; one rank makes at most "
                f"{busiest} in a round"
            )
