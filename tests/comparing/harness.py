"""Compare scripts on forked ranks, through all of the command but its launcher. A script is a function."""

import contextlib
import functools
import tempfile
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

from distgroups.base.patches import PROCESS_WIDE
from distgroups.comparing.process import RecordedProcess
from distgroups.comparing.runs import Comparison, not_compared
from distgroups.comparing.scratch import Scratch
from distgroups.comparing.settings import CannotCompareError, RunFolder
from tests.support import jobs, models, ranks
from tests.watching.harness import wrap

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


def adamw(model, lr=1e-2, **options):
    return torch.optim.AdamW(model.parameters(), lr=lr, **options)


class Run:
    """A model and its optimizer on a backend, with any number of ranks."""

    def __init__(self, backend, model=None, optimizer=adamw, accumulation=1, config=None):
        self.module = model = Model() if model is None else model
        self.is_zero = backend.startswith("zero")
        whole = sum(param.numel() for param in model.parameters())
        if self.is_zero:
            config = jobs.zero_config(int(backend[4]), accumulation=accumulation) | (config or {})
            self.optimizer = optimizer(model)
            self.model, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)
        else:
            self.model = wrap(backend, model)
            self.optimizer = optimizer(self.model)
        held = [param for param_group in self.optimizer.param_groups for param in param_group["params"]]
        is_sharded = sum(getattr(one, "_local_tensor", one).numel() for one in held) < whole
        assert is_sharded or backend.startswith(("ddp", "zero0")) or dist.get_world_size() == 1

    def backward(self, loss):
        self.model.backward(loss) if self.is_zero else loss.backward()

    def step(self):
        if self.is_zero:
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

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
    with contextlib.suppress(_Ended):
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
        ranks.run(world, _record, settings, script, env=env)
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


def codes_of(verdict):
    return [finding.code for finding in verdict.report.findings]
