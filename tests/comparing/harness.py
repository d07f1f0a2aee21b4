"""Compare scripts on forked ranks, through all of the command but its launcher. A script is a function."""

import contextlib
import functools
import linecache
import os
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

from distgroups.base.patches import PROCESS_WIDE
from distgroups.comparing.process import RecordedProcess
from distgroups.comparing.runs import Comparison, not_compared
from distgroups.comparing.scratch import Scratch
from distgroups.comparing.settings import CannotCompareError, RunFolder
from tests.support import models, ranks
from tests.watching import harness as watching

PADDING = -100
_lengths = torch.randint(3, 14, (96,), generator=torch.Generator().manual_seed(0)).tolist()
_tokens = torch.randint(models.VOCABULARY, (96, 14), generator=torch.Generator().manual_seed(1))
UNEVEN = [row[:length] for row, length in zip(_tokens, _lengths, strict=True)]
EVEN = _tokens[:, :7]


def pad(rows):
    labels = pad_sequence(list(rows), batch_first=True, padding_value=PADDING)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def loader(rows=EVEN, batch_size=4, collate_fn=pad, sampler=None, **options):
    return DataLoader(rows, batch_size, sampler=sampler or DistributedSampler(rows), collate_fn=collate_fn, **options)


class Model(models.Tiny):
    """It gives the loss of each target, so that the script decides how they count."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__()
        self.dropout = nn.Dropout(0.2)

    def forward(self, batch):
        x = self.dropout(self.embed(batch["input_ids"][:, :-1]))
        for block in self.blocks:
            x = block(x)
        logits, labels = self.head(self.norm(x)) * self.temperature, batch["labels"][:, 1:]
        return functional.cross_entropy(logits.float().transpose(1, 2), labels, reduction="none")[labels != PADDING]


class Run(watching.Run):
    """With a model that leaves the loss to the script."""

    def __init__(self, backend, model=None, *args, **kwargs):
        super().__init__(backend, Model() if model is None else model, *args, **kwargs)

    def train(self, batches=None, loss=torch.mean, before_step=lambda: None, after_step=lambda: None):
        for batch in loader() if batches is None else batches:
            self.backward(loss(self.model(batch)))
            before_step()
            self.step()
            after_step()


class _Ended(BaseException):
    pass


def _end():
    raise _Ended


def _record(settings, script):
    if not settings.may_save:
        Scratch(RunFolder(settings.folder).scratch, settings.started_at).guard_files(PROCESS_WIDE)
    try:
        with contextlib.suppress(_Ended):
            _record_script(settings, script)
    finally:
        if any(RunFolder(settings.folder).reasons.iterdir()):
            os._exit(1)  # the command would end all ranks, of which some may wait for this one


def _record_script(settings, script):
    process = RecordedProcess(settings, _end)
    try:
        script()
    except Exception as error:
        if settings.alone is None:
            raise
        process.note_failure(error)
    else:
        process.finish_quietly()


class Forked:
    def __init__(self, script, world, other=None, other_world=None, env=None):
        self.job = functools.partial(self._launch, script, world, env)
        self.other = functools.partial(self._launch, other, other_world or world, env)
        self.alone = functools.partial(self._launch, script, 1, env)
        self.announced = []
        self.announce = self.announced.append

    @staticmethod
    def _launch(script, world, env, settings):
        ranks.run(world, _record, settings, script, env=env, may_die=range(world))
        return 0


@contextlib.contextmanager
def comparison(launches, steps=3, ignored=()):
    with tempfile.TemporaryDirectory() as folder:
        yield Comparison(launches, Path(folder), steps, frozenset(ignored))


def _verdict(method, launches, **options):
    with comparison(launches, **options) as one:
        try:
            return method(one)
        except CannotCompareError as error:
            return not_compared(error)


def compared(script, *args, world=2, env=None, **options):
    return _verdict(Comparison.with_one_process, Forked(functools.partial(script, *args), world, env=env), **options)


def against(script, other, world=2, other_world=None, **options):
    return _verdict(Comparison.with_other_command, Forked(script, world, other, other_world), **options)


def resumed(script, resuming, world=2, steps=4):
    return _verdict(Comparison.with_resumed, Forked(script, world, resuming), steps=steps)


def steps_to_show(codes):
    """A fault shows in the first step, unless it is of the schedule."""
    return 1 if codes and "schedule-differs" not in codes else 2


def blamed(verdict):
    """The source of the findings' lines."""
    places = (finding.line.rpartition(":") for finding in verdict.report.findings)
    return "".join(linecache.getline(file, int(number)) for file, _, number in places)


def codes_of(verdict):
    return [finding.code for finding in verdict.report.findings]
