"""What `watch` costs after its first ten steps: a step without a look at several numbers of tensors, and SmolLM2-135M.

Most steps vary by more than the cost, so the time inside the hooks is measured. The smallest is also timed whole.
Pass "steps" to leave SmolLM2 out.
"""

import contextlib
import io
import statistics
import subprocess
import sys
import time
from typing import NamedTuple
from unittest import mock

import torch

import distgroups as dg
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.verification.training.auditor import Auditor
from distgroups.verification.training.history import FIRST_STEPS
from scripts.benchmarks.measuring import extra_megabytes, on_ranks, seconds, smol
from tests.watching.stepping import KINDS

USUAL_PERIOD = 100
STEPS_BY_TENSORS = {20: 100, 200: 30, 1000: 11, 5000: 11}
NEVER = 10**9
MEASURED_PERIOD = 16  # steps 11 to 16 hold one look, the steps that lead up to it, and some that are only counted


class Cost(NamedTuple):
    step_seconds: float
    look_seconds: float  # with the steps that lead up to it
    idle_seconds: float  # on a step that is only counted
    megabytes: float  # the most that one look adds

    @property
    def share_of_step(self):
        return (self.look_seconds / USUAL_PERIOD + self.idle_seconds) / self.step_seconds


class HookClock:
    """Adds up the time inside the outermost hook."""

    def __init__(self):
        self.seconds = 0.0
        self._depth = 0

    def installed(self):
        quiet = QuietHooks.quiet
        return mock.patch.object(QuietHooks, "quiet", lambda *args, **kwargs: self._timed(quiet(*args, **kwargs)))

    def _timed(self, hook):
        def timed(*args, **kwargs):
            self._depth += 1
            start = time.perf_counter()
            try:
                return hook(*args, **kwargs)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.perf_counter() - start

        return timed


def measure(wrap, make_model, tokens=128, weigh=extra_megabytes):
    clock, rises, look = HookClock(), [], Auditor.look

    def weighed_look(auditor, history):
        rises.append(weigh(lambda: look(auditor, history)))

    with clock.installed(), dg.watch(every=MEASURED_PERIOD) as watcher:
        model = wrap(make_model())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
        torch.manual_seed(torch.distributed.get_rank())

        def step():
            batch = torch.randint(1000, (1, tokens), device=next(model.parameters()).device)
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        with mock.patch.object(Auditor, "look", weighed_look):
            for _ in range(FIRST_STEPS):
                step()
        own_work, in_hooks = [], []
        for _ in range(FIRST_STEPS, MEASURED_PERIOD):
            clock.seconds = 0.0
            own_work.append(seconds(step) - clock.seconds)
            in_hooks.append(clock.seconds)
    assert len(rises) == FIRST_STEPS, watcher.report
    assert not watcher.report.findings, watcher.report
    return Cost(statistics.median(own_work), sum(in_hooks), min(in_hooks), max(rises))


def small_job(tensors, kind="plain"):
    """Returns a function that takes a step."""
    job = KINDS[kind](tensors)
    for _ in range(FIRST_STEPS + 1):
        job.step()
    return job.step


def seconds_in_hooks(kind, tensors, steps):
    """The median, of steps without a look."""
    clock, in_hooks = HookClock(), []
    with clock.installed(), dg.watch(every=NEVER) as watcher:
        step = small_job(tensors, kind)
        for _ in range(steps):
            clock.seconds = 0.0
            step()
            in_hooks.append(clock.seconds)
    assert not watcher.report.findings, watcher.report
    return statistics.median(in_hooks)


def whole_steps(tensors=2, rounds=9, steps=500):
    """The median step unwatched and watched, in the best of several runs that take turns."""
    medians = {False: [], True: []}
    for _ in range(rounds):
        for is_watched, its_medians in medians.items():
            with dg.watch(every=NEVER) if is_watched else contextlib.nullcontext():
                step = small_job(tensors)
                its_medians.append(statistics.median(seconds(step) for _ in range(steps)))
    return min(medians[False]), min(medians[True])


def print_steps_without_a_look():
    from scripts.benchmarks import watch  # the rank finds the function under this name

    for kind in KINDS:
        sizes = STEPS_BY_TENSORS if kind == "plain" else (20, 200, 1000)
        costs = {size: on_ranks(1, watch.seconds_in_hooks, kind, size, STEPS_BY_TENSORS[size]) for size in sizes}
        listed = ", ".join(f"{cost * 1e6:.0f} us at {tensors}" for tensors, cost in costs.items())
        print(f"in the hooks, {kind}: {listed} tensors", flush=True)
    torch.set_num_threads(1)
    with contextlib.redirect_stderr(io.StringIO()):
        unwatched, watched = whole_steps()
    print(f"a whole step of 2 tensors: {unwatched * 1e6:.0f} us, and {watched * 1e6:.0f} us watched")


def smol_fp32():
    return smol(torch.float32)


def import_megabytes():
    """In a fresh process that has built an optimizer, as every training process has."""
    program = (
        "import torch; from scripts.benchmarks.measuring import extra_megabytes;"
        "torch.optim.AdamW(torch.nn.Linear(1, 1).parameters());"
        "print(extra_megabytes(lambda: __import__('distgroups.watching.watcher')))"
    )
    return float(subprocess.check_output([sys.executable, "-c", program]))


if __name__ == "__main__":
    print_steps_without_a_look()
    if sys.argv[1:] == ["steps"]:
        sys.exit()

    from scripts.benchmarks import watch  # the ranks find the functions under this name
    from tests.support import jobs

    print(f"importing the watcher: {import_megabytes():.0f} MB")
    for name, wrap in {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp2": jobs.fsdp2}.items():
        cost = on_ranks(2, watch.measure, wrap, watch.smol_fp32)
        print(
            f"{name}: a step {cost.step_seconds:.2f} s, a look {cost.look_seconds * 1e3:.0f} ms, "
            f"another step {cost.idle_seconds * 1e6:.0f} us: {cost.share_of_step:.2%} with a look every "
            f"{USUAL_PERIOD} steps; {cost.megabytes:.0f} MB"
        )
