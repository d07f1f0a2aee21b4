"""Rehearse one backend, and compare the result with one process."""

from __future__ import annotations

import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from distgroups.base.errors import BackendError, missing_extra
from distgroups.comparing.totals import join_parts
from distgroups.config.files import ACCELERATE_FILE, render
from distgroups.config.targets import Backend
from distgroups.rehearsal.folder import LaunchFolder, RankResult
from distgroups.rehearsal.launching import launch
from distgroups.rehearsal.references import References
from distgroups.rehearsal.scaling import ScaledConfig
from distgroups.rehearsal.training import Job, make_plan


@dataclass(frozen=True)
class Row:
    backend: str
    verdict: Literal["pass", "FAIL", "skipped"]
    why: str = ""
    engaged: str = ""
    weights: tuple[float, ...] = ()  # the share of the elements on each rank
    optimizer: tuple[float, ...] = ()
    difference: float | None = None  # of the gradient, as a share of it, in the worst step
    verified: bool | None = None
    notes: tuple[str, ...] = ()  # on a pass: how small a fault would have shown, and what could not


def device_for(ranks: int) -> torch.device:
    return torch.device("cuda" if torch.cuda.device_count() >= ranks else "cpu")


class Rehearsal:
    """Making one builds the model and the plan, and trains the single process that the backends must match."""

    def __init__(self, job: Job, config: ScaledConfig | None = None) -> None:
        """Without a `config`, each backend gets generated ones."""
        self.job = job
        self._config = config
        self.device = device_for(job.ranks)
        torch.set_num_threads(1)  # as on the ranks, so that sums are taken in the same order
        self.plan = make_plan(job.task().model, job.recipe)
        self.references = References(job, self.plan, self.device)

    def run(self, backend: Backend, timeout: float) -> Row:
        """Only a failed launch leaves its folder behind, for the log."""
        missing = missing_extra("deepspeed") if backend.is_deepspeed else None
        if missing:
            return Row(backend.name, "skipped", missing)
        folder = LaunchFolder(Path(tempfile.mkdtemp(prefix=f"distgroups-{backend.name}-")))
        disposable: Path | None = folder.path
        try:
            row = self._launch(backend.name, folder, timeout)
            if row.verdict != "FAIL":
                return row
            disposable = None
            return replace(row, why=f"{row.why}\nThe launch's output is in {folder.log}")
        except BackendError as refusal:
            return Row(backend.name, "skipped", str(refusal))
        finally:
            if disposable is not None:
                shutil.rmtree(disposable, ignore_errors=True)

    def _launch(self, backend: str, folder: LaunchFolder, timeout: float) -> Row:
        if self._config is None:
            precision: Any = self.job.precision
            files = render(self.plan, backend, folder.path, self.job.ranks, precision=precision)
        else:
            files = self._config.render(folder.path)
        for path, content in files.items():
            path.write_text(content)
        folder.write_job(self.job)
        launcher = [sys.executable, "-m", "accelerate.commands.launch"]
        options = ["--config_file", str(folder.path / ACCELERATE_FILE), "--main_process_port", "0"]
        worker = ["-m", "distgroups.rehearsal.worker", str(folder.path)]
        environment = {"OMP_NUM_THREADS": "1"}
        if self.device.type == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        status = launch([*launcher, *options, *worker], folder.log, timeout, environment)
        if status != 0:
            return Row(backend, "FAIL", folder.explain_failure(status, timeout))
        results = folder.read_results()
        if not results:
            return Row(backend, "FAIL", "The ranks exited before they had trained.")
        return self._evaluate(backend, folder, results)

    def _evaluate(self, backend: str, folder: LaunchFolder, results: list[RankResult]) -> Row:
        verdict = self.references.judge(join_parts(folder.parts))
        problem = "" if verdict.report.ok else f"Its steps differ from one process.\n{verdict}"
        first = results[0]
        launched = f"{backend} x{self.job.ranks}"
        engaged = f"{'+'.join(first.backends)} x{first.world_size}"
        if engaged != launched or len(results) != self.job.ranks:
            problem = f"It was launched as {launched}, but ran as {engaged}."
        elif not first.verified:
            problem = first.report
        return Row(
            backend=backend,
            verdict="FAIL" if problem else "pass",
            why=problem,
            engaged=engaged,
            weights=tuple(result.weight_share for result in results),
            optimizer=tuple(result.optimizer_share for result in results),
            difference=verdict.gradient_distance,
            verified=first.verified,
            notes=() if problem else tuple(str(verdict).splitlines()),
        )
