"""Start a command whose Python processes run our `sitecustomize`, and pass our signals on to it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from distgroups.base.errors import ConfigError
from distgroups.base.patches import Patches
from distgroups.watching.signals import Relay, Witness

POLL_SECONDS = 0.2
_STARTUP_FOLDER = Path(__file__).with_name("startup")


@contextlib.contextmanager
def launched(
    command: Sequence[str], environment: Mapping[str, str], directory: str | None = None
) -> Iterator[tuple[subprocess.Popen[bytes], Relay]]:
    python_path = os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), environment.get("PYTHONPATH")]))
    with contextlib.closing(Witness(command)) as witness, Patches() as patches:
        # The job starts first, so that it inherits the signals that we were told to ignore, as by nohup.
        try:
            job = subprocess.Popen(
                command, env={**environment, "PYTHONPATH": python_path}, cwd=directory, close_fds=False
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot run {command[0]!r}: {error.strerror}. Give the whole command, as in: -- python train.py"
            ) from error
        yield job, Relay(job, witness, patches)
