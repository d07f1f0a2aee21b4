"""Rehearse one backend, and compare the result with one process."""

from __future__ import annotations

import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from distgroups.base.errors import BackendError, ConfigError, missing_extra
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from distgroups.config.files import ACCELERATE_FILE, render
from distgroups.config.targets import Backend
from distgroups.rehearsal import causes, half_tolerances, tolerances
from distgroups.rehearsal.folder import LaunchFolder, RankResult
from distgroups.rehearsal.launching import launch
from distgroups.rehearsal.models import Task
from distgroups.rehearsal.scaling import ScaledConfig
from distgroups.rehearsal.training import Job, Trained, make_plan, train_alone


@dataclass(frozen=True)
class Row:
    backend: str
    verdict: Literal["pass", "FAIL", "skipped"]
    why: str = ""
    engaged: str = ""
    weights: tuple[float, ...] = ()  # the share of the elements on each rank
    optimizer: tuple[float, ...] = ()
    difference: float | None = None
    verified: bool | None = None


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
        task = job.task()
        self.plan = make_plan(task.model, job.recipe)
        self._initial = {name: param.detach().clone() for name, param in self.plan.catalog.bind(task.model).items()}
        self.reference, self._idle = self._train_alone(task, "fp32")
        self._yardstick = None
        if job.precision == "bf16":
            in_bf16 = self._train_alone(job.task(), "bf16").weights
            self._yardstick = half_tolerances.Yardstick(self._initial, self.reference, in_bf16)

    def _train_alone(self, task: Task, precision: str) -> Trained:
        where = f"in one process in {precision}"
        try:
            trained = train_alone(task, self.plan, self.job._replace(precision=precision), self.device)
        except Exception as error:
            raise ConfigError(f"{self.job.model} does not train {where}: {type(error).__name__}: {error}") from error
        if not all(tensor.isfinite().all() for tensor in trained.weights.values()):
            raise ConfigError(f"{self.job.model} reaches NaN or infinity {where}, so there is nothing to compare with.")
        return trained

    def compare(self, weights: tolerances.Weights) -> tolerances.Comparison:
        """With the causes of any problem."""
        if self._yardstick is None:
            comparison = tolerances.compare(self.plan, self.reference, weights)
            suspects = list(comparison.outside)
        else:  # rounding turns every tensor's update, so only a whole group's and an idle tensor's tell a cause
            comparison = half_tolerances.compare(self.plan, self._yardstick, weights)
            suspects = [name for name in comparison.outside if name in self._idle]
        lines = causes.explain(self.plan, suspects, self._initial, self.reference, weights, self._idle)
        return comparison._replace(problem="\n".join([comparison.problem, *lines]))

    def unseen_decay(self) -> list[str]:
        """The groups whose decay is too slight to show in the weights. Only `verify` checks theirs."""
        return tolerances.unseen_decay(self.plan, self.reference)

    def run(self, backend: Backend, timeout: float) -> Row:
        """Only a failed launch leaves its folder behind, for the log."""
        missing = missing_extra("deepspeed") if backend.is_deepspeed else None
        if missing:
            return Row(backend.name, "skipped", missing)
        folder = LaunchFolder(Path(tempfile.mkdtemp(prefix=f"distgroups-{backend.name}-")))
        disposable = folder.path
        try:
            row = self._launch(backend.name, folder, timeout)
            if row.verdict != "FAIL":
                return row
            disposable = folder.weights
            return replace(row, why=f"{row.why}\nThe launch's output is in {folder.log}")
        except BackendError as refusal:
            return Row(backend.name, "skipped", str(refusal))
        finally:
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
        with Checkpoint.open(folder.weights) as checkpoint:
            weights = {name: checkpoint.weights.read(name) for name in self.reference}
        if self._yardstick is not None:
            weights = folder.with_masters(weights)
        difference, problem, _ = self.compare(weights)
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
            difference=difference,
            verified=first.verified,
        )
