"""What the user asked of `watch`. The command hands it to the job's processes in the environment."""

from __future__ import annotations

import json
from typing import NamedTuple

from distgroups.watching import handover

VARIABLE = handover.WATCH


class Settings(NamedTuple):
    every: int = 100
    steps: int | None = None
    stop: bool = False
    ignore: tuple[str, ...] = ()
    folder: str | None = None  # where each process leaves its `Status` for the command
    draws_curves: bool = False  # for a report

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: str) -> Settings:
        return cls(**json.loads(text))
