"""What one run of a comparison is to do, and the files that it leaves."""

from __future__ import annotations

import json
import os
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from distgroups.comparing.record import Precision
from distgroups.watching import handover

VARIABLE = handover.COMPARE  # the path of a run's settings
SECONDS_TO_BE_ENDED = 10.0


@dataclass(frozen=True)
class Feed:
    """How the job's first rank read its training batches."""

    dataset: str  # as `Reading` names it
    first_reading: int
    length: int | None  # of an epoch, in batches
    batches: int  # the most in a step
    accumulation: int  # that a framework was set to


@dataclass(frozen=True)
class Alone:
    """How the reference is run."""

    feed: Feed
    job_ranks: int
    length: int | None  # of its own epoch
    keeps_accumulation: bool


@dataclass(frozen=True)
class RunSettings:
    folder: str  # its own
    steps: int
    started_at: float = 0.0
    is_altered: bool = True  # seeded, and without dropout
    may_save: bool = False
    leaves_weights: bool = False  # for a run that follows it
    leaves_samples: bool = False
    follows: str | None = None  # the folder of the run whose weights and rates it takes at each step
    alone: Alone | None = None  # it is the reference, and takes that run's samples too
    disturbed: Precision | None = None  # its weights are moved by one such rounding, to measure noise

    @classmethod
    def read(cls, path: Path) -> RunSettings:
        fields = read_json(path)
        alone = fields.pop("alone")
        return cls(**fields, alone=alone and Alone(**{**alone, "feed": Feed(**alone["feed"])}))


@dataclass(frozen=True)
class Process:
    """How the job's first rank was started."""

    command: list[str]
    directory: str
    environment: dict[str, str]


class RunFolder:
    """Only the user can read it. It has samples and an environment, and lasts as long as the command."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.settings = self.path / "settings.json"
        self.parts = self.path / "parts"  # of its record
        self.waiting = self.path / "waiting"  # a file for each process that waits to be ended
        self.may_end = self.path / "may-end"  # it is there once the command has ended all that it can reach
        self.feed = self.path / "feed.json"
        self.process = self.path / "process.json"
        self.reasons = self.path / "reasons"  # a file for each process that could not go on
        self.samples = self.path / "samples"
        self.weights = self.path / "weights"
        self.scratch = self.path / "scratch"

    def make(self) -> None:
        for folder in (self.waiting, self.reasons, self.samples, self.weights, self.scratch):
            folder.mkdir(parents=True)


def process_name(pid: int) -> str:
    """Of a process on this machine, among those of all machines."""
    return f"{socket.gethostname()}-{pid}"


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, default=asdict))


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


class CannotCompareError(Exception):
    """The message says why, and what to do."""
