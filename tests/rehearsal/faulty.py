"""A task for the rehearsal. It imports little, since each rank loads it."""

import os
import signal
import time

import torch.distributed as dist

from distgroups.rehearsal import embedded


def task():
    """Trains in one process, and goes wrong on a rank."""
    model, make_batch, loss = embedded.task()

    def faulty_loss(model, batch):
        fault = os.environ["FAULT"] if dist.is_initialized() and dist.get_rank() == 1 else None
        if fault == "raise":
            raise ValueError("[bold]out of luck")
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        return loss(model, batch) * (2 if fault == "skew" else 1)

    return model, make_batch, faulty_loss
