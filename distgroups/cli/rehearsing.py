"""`rehearse`."""

from __future__ import annotations

import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from distgroups.base import text
from distgroups.base.arguments import require_choice
from distgroups.base.errors import ConfigError
from distgroups.cli.configs import check_file
from distgroups.cli.models import headline, plan_for
from distgroups.config.targets import Backend, backend_named, hsdp_replicas
from distgroups.rehearsal.models import EMBEDDED
from distgroups.rehearsal.run import Rehearsal, Row, device_for
from distgroups.rehearsal.scaling import ScaledConfig
from distgroups.rehearsal.training import STEPS, Job


def rehearse(
    model: str | None,
    backend_list: str,
    ranks: int,
    recipe: Path | None,
    full: bool,
    timeout: float,
    config_file: Path | None,
    precision: str | None,
) -> int:
    if precision is not None:
        require_choice("--precision", precision, ("fp32", "bf16"))
    job = Job(model or EMBEDDED, None if recipe is None else str(recipe), ranks, full, precision or "fp32")
    config = None
    if config_file is None:
        backends = _parse_backends(backend_list, ranks)
    else:
        report = check_file(config_file, plan_for(job.model, recipe), has_recipe=recipe is not None)
        if report.findings:
            print(f"{report}\n")
        if not report.ok:
            print(f"{config_file} was not rehearsed, since it fails `distgroups check`.")
            return 1
        config = ScaledConfig(config_file, job, precision, on_cpu=device_for(ranks).type == "cpu")
        job = config.job
        backends = [config.backend]
        for change in config.changes:
            print(f"Not as in {config_file}: {change}")
    return _run(model or "Built-in tied transformer", job, config, backends, timeout)


def _run(model_title: str, job: Job, config: ScaledConfig | None, backends: list[Backend], timeout: float) -> int:
    progress = Console(stderr=True, markup=False, highlight=False)
    with progress.status(Text("Training one process")):
        rehearsal = Rehearsal(job, config)
    rows = []
    for number, backend in enumerate(backends, start=1):
        title = f"[{number}/{len(backends)}] {backend.name} on {job.ranks} {rehearsal.device.type} ranks"
        started = time.monotonic()
        with progress.status(Text(title)):
            row = rehearsal.run(backend, timeout)
        progress.print(f"{title}: {row.verdict}, {time.monotonic() - started:.0f} s")
        rows.append(row)
    _print_results(model_title, rehearsal, rows)
    verdicts = {row.verdict for row in rows}
    if "FAIL" in verdicts:
        return 1
    return 0 if "pass" in verdicts else 2


def _parse_backends(backend_list: str, ranks: int) -> list[Backend]:
    names = dict.fromkeys(name.strip().lower() for name in backend_list.split(","))
    backends = [backend_named(name, argument="--backend") for name in names]
    if any(backend.is_hybrid for backend in backends) and hsdp_replicas(ranks, nodes=1) is None:
        raise ConfigError("hsdp needs two replicas of at least two ranks each: pass --ranks 4.")
    return backends


def _print_results(title: str, rehearsal: Rehearsal, rows: list[Row]) -> None:
    print(f"\n{title}: {headline(rehearsal.plan.catalog)}\n{rehearsal.plan}\n")
    header = ["backend", "engaged", "weights", "optimizer", "difference", "verify", "verdict"]
    print(text.table(header, map(_cells, rows), width=80))
    print(f"\nweights, optimizer: the share of the elements on each rank ({rehearsal.device.type}).")
    steps = f"{STEPS} steps in {rehearsal.job.precision}"
    print(f"difference: from one fp32 process, as a share of the gradient, in the worst of {steps}.")
    passed = [row for row in rows if row.verdict == "pass"]
    if passed:
        loosest = max(passed, key=lambda row: row.difference or 0.0)
        print(f"\n{loosest.backend}:", "\n".join(loosest.notes))
    for row in rows:
        if row.why:
            print(f"\n{row.backend}: {row.why}")


def _cells(row: Row) -> list[str]:
    difference = "-" if row.difference is None else f"{row.difference:.1e}"
    verified = {None: "-", True: "ok", False: "failed"}[row.verified]
    return [
        row.backend,
        row.engaged or "-",
        _shares(row.weights),
        _shares(row.optimizer),
        difference,
        verified,
        row.verdict,
    ]


def _shares(shares: tuple[float, ...]) -> str:
    if len(shares) > 2:
        return f"{min(shares):.0%} to {max(shares):.0%}"
    return " ".join(f"{share:.0%}" for share in shares) or "-"
