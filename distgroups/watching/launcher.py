"""Start a command whose Python processes run our `sitecustomize`, and pass our signals on to it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence

from distgroups.base.errors import ConfigError
from distgroups.base.patches import Patches
from distgroups.watching import handover
from distgroups.watching.signals import Relay, Witness

POLL_SECONDS = 0.2


@contextlib.contextmanager
def launched(
    command: Sequence[str], environment: Mapping[str, str], directory: str | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Relay]]:
    with contextlib.closing(Witness(command)) as witness, Patches() as patches:
        # The job starts first, so that it inherits the signals that we were told to ignore, as by nohup.
        try:
            job = subprocess.Popen(
                _keeping_our_path(command), env=handover.packed(environment), cwd=directory, close_fds=False
            )
        except OSError as error:
            example = f"env {command[0]} python train.py" if "=" in command[0] else "python train.py"
            raise ConfigError(
                f"Cannot run {command[0]!r}: {error.strerror}. Give the whole command, as in: -- {example}"
            ) from error
        yield job, Relay(job, witness, patches)


def _keeping_our_path(command: Sequence[str]) -> list[str]:
    """``env PYTHONPATH=src python train.py`` would run without our hooks."""
    words = list(command)
    if os.path.basename(words[0]) == "env":
        for index, word in enumerate(words):
            if word.startswith("PYTHONPATH="):
                words[index] = "PYTHONPATH=" + handover.with_startup_folder(word.removeprefix("PYTHONPATH="))
    return words
