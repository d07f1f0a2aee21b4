"""What a report adds to a watched job, what an update's norm costs and how near its estimate is, and a page's size."""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import torch

import distgroups as dg
from distgroups.reporting import as_html
from distgroups.verification.training.history import FIRST_STEPS
from scripts.benchmarks.measuring import extra_megabytes, seconds, smol
from scripts.benchmarks.watch import NEVER, HookClock, small_job
from tests.reporting.outcomes import distances, outcome


def seconds_in_hooks(report, every, tensors=200, steps=30):
    """The median step after the first ten."""
    clock, in_hooks = HookClock(), []
    with contextlib.redirect_stderr(io.StringIO()), clock.installed(), dg.watch(every=every, report=report):
        step = small_job(tensors)
        for _ in range(steps):
            clock.seconds = 0.0
            step()
            in_hooks.append(clock.seconds)
    return statistics.median(in_hooks)


def print_watching(path):
    for title, every, unit, factor in (("without a look", NEVER, "us", 1e6), ("with a look", 1, "ms", 1e3)):
        times = [
            seconds_in_hooks(report, every, steps=30 if every == NEVER else FIRST_STEPS) for report in (None, path)
        ]
        print(f"a step {title}, 200 tensors: {times[0] * factor:.0f} {unit}, and {times[1] * factor:.0f} with a report")


def print_update_norm():
    model = smol(torch.float32)
    plan = dg.Plan(dg.Catalog.of(model), dg.recipes.no_decay(), dg.where(role="embedding").scale(lr=0.5), lr=1e-4)
    optimizer = torch.optim.AdamW(plan.groups(model))
    torch.manual_seed(0)
    batch = torch.randint(49152, (1, 128))
    model(input_ids=batch, labels=batch).loss.backward()
    optimizer.step()
    before = {param: param.detach().clone() for param in model.parameters()}
    stats = dg.group_stats(plan, model, optimizer, step=optimizer.step)
    for param_group in optimizer.param_groups:
        moved = [(param.detach() - before[param]).double().norm() for param in param_group["params"]]
        error = stats[f"update_norm/{param_group['group_id']}"] / float(torch.stack(moved).norm()) - 1
        print(f"SmolLM2-135M, the update of {param_group['group_id']}: {error:+.2%} from the whole tensors'")

    idle = torch.optim.SGD(plan.groups(model))
    for param_group in idle.param_groups:
        param_group["lr"] = 0.0
    works = {
        "SGD's step": idle.step,
        "group_stats, then the step": lambda: (dg.group_stats(plan, model, idle), idle.step()),
        "group_stats with step=": lambda: dg.group_stats(plan, model, idle, step=idle.step),
    }
    for title, work in works.items():
        print(f"{title}: {statistics.median(seconds(work) for _ in range(3)):.2f} s, {extra_megabytes(work):.0f} MB")


def print_pages():
    many = [f"layer{layer}_{kind}" for layer in range(126) for kind in ("decay", "no_decay")]
    pages = {
        "3 groups, 256 points": outcome(titles=["a", "b", "c"], steps=range(1, 257)),
        "252 groups, 32 points": outcome(titles=many, steps=range(1, 33)),
        "compare, 126 layers, 3 groups": outcome(titles=["a", "b", "c"], distances=distances(range(126), 77)),
    }
    for title, shown in pages.items():
        size = len(as_html.render(shown)) / 1e3
        print(f"a page of {title}: {size:.0f} kB in {seconds(lambda shown=shown: as_html.render(shown)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_watching(Path(scratch, "report.json"))
    print_update_norm()
    print_pages()
