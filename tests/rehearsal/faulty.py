"""Tasks for the rehearsal. They import little, since each rank loads them."""

import os
import signal

import torch
import torch.distributed as dist
from torch.nn import functional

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
        return loss(model, batch) * (2 if fault == "skew" else 1)

    return model, make_batch, faulty_loss


def uneven():
    """The first rank's samples have 3 targets, and the second's 12."""
    model, make_tokens, _ = embedded.task()

    def make_batch(index):
        tokens = make_tokens(index)
        labels = tokens[:, 1:].clone()
        labels[:, (3, 12)[index % 2] :] = -100
        return {"tokens": tokens[:, :-1], "labels": labels}

    def loss(model, batch):
        return functional.cross_entropy(model(batch["tokens"]).flatten(0, 1), batch["labels"].flatten())

    return model, make_batch, loss


def ragged():
    model, make_batch, loss = embedded.task()
    return model, lambda index: make_batch(index)[:, index % 2 :], loss


def normed():
    model = torch.nn.Sequential(
        torch.nn.Linear(6, 20), torch.nn.BatchNorm1d(20), torch.nn.Tanh(), torch.nn.Linear(20, 6)
    )
    return model, lambda index: torch.randn(4, 6), lambda model, batch: functional.mse_loss(model(batch), batch)
