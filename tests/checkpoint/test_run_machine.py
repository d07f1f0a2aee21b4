"""Two jobs and one folder, under any order of events. The rule of the manual is modelled here, apart from the code."""

import os
import random
import secrets
import shutil
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import distgroups as dg
from tests.checkpoint.test_runs import flip_byte_of
from tests.support.operations import before_each_change, without_flushes  # noqa: F401
from tests.support.storages import files_in

JOBS = st.sampled_from([0, 1])
KEEPS = st.sampled_from([1, 2, None])
CHOICES = st.integers(0, 20)
RANK_FILE, MANIFEST = "rank-00000.safetensors", "manifest.json"


@dataclass(eq=False)
class Stored:
    """A step's folder that is no leftover."""

    name: str
    step: int
    serial: int  # of its save, and the value of its weights
    run: object  # None if its manifest does not say
    has_nan: bool = False
    damage: str | None = None
    marks: frozenset = frozenset()  # "abandoned", or "replaced" for the reserve of a step that was saved again
    is_linked: bool = False  # by a link such as `best`

    @property
    def is_abandoned(self):
        return bool(self.marks)


@dataclass
class Job:
    keep: int | None
    model: nn.Module
    checkpoints: dg.Checkpoints
    run: object = field(default_factory=object)
    step: int = 0
    last: Stored | None = None  # resumed or saved
    resumed: Stored | None = None  # until its next save
    is_rollback: bool = False
    was_finite: bool = False
    has_saved: bool = False
    spared: frozenset = frozenset()
    knows_as_damaged: set = field(default_factory=set)


def new_job(root, keep):
    model = nn.PReLU(2)
    return Job(keep, model, dg.Checkpoints(root, dg.Catalog.of(model), model, keep=keep))


def save(job, serial, has_nan):
    job.model.weight.data = torch.tensor([serial, torch.nan if has_nan else 0.0])
    job.checkpoints.save(job.step)
    job.checkpoints.wait()


def has_diverged(one, stored):
    finite = [old for old in stored if not old.has_nan and not old.is_abandoned]
    return one.has_nan and any(old.run is one.run and old.step <= one.step for old in finite)


def by_the_rule(job, last, stored, spared):
    """Those that may go, and those that must. They differ only in which of one step's checkpoints is the newer."""
    if job.keep is None or last not in stored or last.damage not in (None, "bit"):
        return set(), set()
    own = [one for one in stored if one.run is last.run and one.step <= last.step]
    looks_sound = [one for one in own if one.damage in (None, "bit") and one not in job.knows_as_damaged]
    good = [one for one in looks_sound if not one.is_abandoned and not has_diverged(one, own)]

    def going(is_newer):
        def is_among_newest(one, some):
            return one in some and sum(is_newer(other, one) for other in some if other is not one) < job.keep

        others = [one for one in own if one is not last and one.step not in spared and not one.is_linked]
        return {one for one in others if not is_among_newest(one, own) and not is_among_newest(one, good)}

    return going(lambda a, b: a.step >= b.step), going(lambda a, b: a.step > b.step or a is last)


class TwoJobs(RuleBasedStateMachine):
    def __init__(self, scheme, seen):
        super().__init__()
        self.scheme, self.seen = scheme, seen
        self.top = Path(tempfile.mkdtemp())
        self.folder, self.outside = self.top / "run", self.top / "outside"
        self.root = f"{scheme}{self.folder}"
        self.stored, self.spared_by, self.outside_files = [], {}, {}
        self.holder, self.serial = None, 0

    def teardown(self):
        shutil.rmtree(self.top)

    @initialize(keeps=st.tuples(KEEPS, KEEPS))
    def start(self, keeps):
        self.folder.mkdir()
        self.outside.mkdir()
        self.jobs = [new_job(self.root, keep) for keep in keeps]
        self.save(0, 1, False)
        self.restart(1, keeps[1])

    @rule(number=JOBS, advance=st.sampled_from([1, 2, 0]), has_nan=st.sampled_from([False, False, False, True]))
    def save(self, number, advance, has_nan):
        self.try_to_save(self.jobs[number], advance, has_nan, dies_at=None)

    @rule(number=JOBS)
    def train_on(self, number):
        for _ in range(2):
            self.save(number, 1, False)

    @rule(number=JOBS, dies_at=st.sampled_from(range(26)))
    def kill_in_a_save(self, number, dies_at):
        self.try_to_save(self.jobs[number], 1, False, dies_at)
        self.restart(number, self.jobs[number].keep)

    @rule(number=JOBS)
    def kill_at_the_commit(self, number):
        self.kill_in_a_save(number, "commit")

    @rule(number=JOBS, keep=KEEPS)
    def restart(self, number, keep):
        self.jobs[number] = job = new_job(self.root, keep)
        eligible = [one for one in self.stored if "abandoned" not in one.marks and not has_diverged(one, self.stored)]
        self.resume(job, None, eligible)

    @precondition(lambda self: self.stored)
    @rule(number=JOBS, choice=CHOICES)
    def roll_back(self, number, choice):
        step = self.pick(choice).step
        self.resume(self.jobs[number], step, [one for one in self.stored if one.step == step])

    @rule(number=JOBS, step=st.integers(1, 4))
    def spare(self, number, step):
        self.jobs[number].spared = frozenset([step])
        self.jobs[number].checkpoints.spare([step])

    @rule(step=st.integers(1, 6), is_whole=st.booleans())
    def copy_another_runs_step(self, step, is_whole):
        self.serial += 1
        other = new_job(self.top / str(self.serial), None)
        other.step = step
        save(other, self.serial, False)
        source = Path(other.checkpoints.path())
        shutil.copytree(source, self.folder / source.name, ignore=lambda *_: [] if is_whole else [MANIFEST])
        run, damage = (other.run, None) if is_whole else (None, "manifest")
        self.stored.append(Stored(source.name, step, self.serial, run, damage=damage))

    @precondition(lambda self: self.stored and not self.scheme)
    @rule(choice=CHOICES)
    def move_out_and_link(self, choice):
        one = self.pick(choice)
        path = self.folder / one.name
        if not path.is_symlink() and not one.is_abandoned:
            path.symlink_to(path.rename(self.outside / one.name))
            self.outside_files = self.read_outside()

    @precondition(lambda self: self.stored and not self.scheme)
    @rule(choice=CHOICES)
    def link_as_best(self, choice):
        best = self.pick(choice)
        (self.folder / "best").unlink(missing_ok=True)
        (self.folder / "best").symlink_to(best.name)
        for one in self.stored:
            one.is_linked = one is best

    @rule(number=JOBS, damage=st.sampled_from(["bit", "size", "manifest"]), advance=st.sampled_from([0, 1]))
    def spare_and_lose_the_next_save(self, number, damage, advance):
        self.restart(number, self.jobs[number].keep)
        self.save(number, 1, False)
        self.spare(number, self.jobs[number].step)
        self.save(number, advance, False)
        self.damage(0, damage)
        self.restart(number, self.jobs[number].keep)

    @precondition(lambda self: self.stored)
    @rule(choice=CHOICES, damage=st.sampled_from(["bit", "size", "manifest"]))
    def damage(self, choice, damage):
        one = self.pick(choice)
        if one.damage is not None:
            return
        one.damage = damage
        if damage == "bit":
            flip_byte_of(self.folder / one.name / RANK_FILE, "weights/weight")
        elif damage == "size":
            (self.folder / one.name / RANK_FILE).write_bytes(b"short")
        else:
            (self.folder / one.name / MANIFEST).write_bytes(b"{")
            one.run = None
        self.outside_files = self.read_outside()

    @invariant()
    def nothing_behind_a_link_changes(self):
        assert self.read_outside() == self.outside_files

    def pick(self, choice):
        return self.stored[-1 - choice % len(self.stored)]

    def read_outside(self):
        return {path: path.read_bytes() for path in self.outside.glob("*/*")}

    def resume(self, job, step, eligible):
        """It gives the newest good one, or raises. It gives 0 only if there is nothing."""
        good = [one for one in eligible if one.damage is None]
        if not self.stored:
            assert job.checkpoints.resume() == 0
            return
        if not good:
            with pytest.raises(dg.CheckpointError, match="cannot be resumed"):
                job.checkpoints.resume(step)
            job.knows_as_damaged.update(one for one in eligible if one.damage)
            return
        job.step = job.checkpoints.resume(step)
        (taken,) = [one for one in good if one.serial == job.model.weight[0]]
        assert taken.step == job.step == max(one.step for one in good)
        assert taken.is_abandoned == all(one.is_abandoned for one in good if one.step == job.step)
        self.seen.update(["reserve"] if step is None and taken.is_abandoned else [])
        # Of two with one step, it may or may not have tried the damaged one first.
        told = job.checkpoints._retention.damaged
        job.knows_as_damaged.update(one for one in eligible if one.damage and (one.step > job.step or one.name in told))
        job.last, job.run, job.was_finite = taken, taken.run, not taken.has_nan
        job.resumed, job.is_rollback = taken, step is not None
        in_line = [one for one in self.stored if one.run is taken.run and not one.is_abandoned]
        newest_step = max(one.step for one in [taken, *in_line])
        for one in [taken, *(one for one in in_line if one.step == newest_step)]:
            job.spared |= self.spared_by.get(one, frozenset())

    def try_to_save(self, job, advance, has_nan, dies_at):
        self.serial += 1
        job.step += advance
        before = {path.name for path in self.folder.glob("step-*")}
        if job.has_saved and job is not self.holder:
            with pytest.raises(dg.CheckpointError, match="has taken over"):
                save(job, self.serial, has_nan)
            assert self.remaining(self.stored) == set(self.stored)
            self.seen.add("takeover")
            return
        claims = set(self.folder.glob(".distgroups-run-*"))
        has_died = self.save_or_die(job, has_nan, dies_at)
        if not has_died or not claims <= set(self.folder.glob(".distgroups-run-*")):
            self.holder, job.has_saved = job, True

        may_go, _ = by_the_rule(job, job.last, self.stored, job.spared | self.spared_by.get(job.last, frozenset()))
        self.stored = [one for one in self.stored if one not in may_go - self.remaining(self.stored)]
        must_go = set()
        finished = [
            path.parent.name for path in self.folder.glob(f"step-*/{MANIFEST}") if path.parent.name not in before
        ]
        assert has_died or len(finished) == 1
        for name in finished:
            new = Stored(name, job.step, self.serial, job.run, has_nan)
            self.abandon_for(new, job, has_died)
            self.stored.append(new)
            self.spared_by[new] = job.spared
            may_go, must_go = by_the_rule(job, new, self.stored, job.spared)
            job.last, job.resumed, job.was_finite = new, None, job.was_finite or not has_nan
        gone = set(self.stored) - self.remaining(self.stored)
        assert gone <= (may_go if finished else set())
        self.stored = [one for one in self.stored if one not in gone]
        self.seen.update(["deletion"] if gone else [], ["kill after the commit"] if has_died and finished else [])
        if not has_died:
            assert must_go <= gone
            with_files = {path.parent.name for path in self.folder.glob("step-*/*")}
            assert with_files == {one.name for one in self.stored}, files_in(self.folder)

    def save_or_die(self, job, has_nan, dies_at):
        """A job that can change nothing more is as good as killed."""
        refused, finished = [], set(self.folder.glob(f"step-*/{MANIFEST}"))

        def is_due(number):
            if dies_at == "commit":
                return not finished.issuperset(self.folder.glob(f"step-*/{MANIFEST}"))
            return dies_at is not None and number >= dies_at

        def refuse(number):
            if is_due(number):
                refused.append(number)
                raise OSError("killed")

        try:
            with before_each_change(self.scheme, refuse):
                save(job, self.serial, has_nan)
        except dg.CheckpointError:
            if not refused:
                raise
        return bool(refused)

    def abandon_for(self, new, job, has_died):
        start = job.resumed
        for one in self.stored:
            expected = frozenset() if one is start else one.marks
            is_replaced = one.step == new.step and not (new.has_nan and job.was_finite)
            is_undone = start is not None and job.is_rollback and one.step > start.step
            if (is_replaced or is_undone) and "abandoned" not in expected:
                is_reserve = not is_undone and one.run is new.run and not one.has_nan
                expected |= {"replaced" if is_reserve else "abandoned"}
            if (self.folder / one.name / MANIFEST).exists():
                found = frozenset(mark for mark in ("abandoned", "replaced") if self.has_mark(one, mark))
                assert found <= expected | one.marks if has_died else found == expected
                assert found >= expected & one.marks or one is start
                one.marks = found
            elif one.run is not None:  # it has been deleted since
                one.marks = expected
        self.seen.update(["rollback"] if start is not None and job.is_rollback else [])

    def has_mark(self, one, mark):
        return (self.folder / one.name / mark).exists() or (self.folder / f"{mark}-{one.name}").exists()

    def remaining(self, stored):
        def is_there(one):
            needed = [RANK_FILE] if one.run is None else [RANK_FILE, MANIFEST]
            return all((self.folder / one.name / name).exists() for name in needed)

        return set(filter(is_there, stored))


def play_the_rarest_events(machine):
    machine.start((2, 2))
    if not machine.scheme:
        machine.link_as_best(0)
    for advance in (0, 1):
        machine.spare_and_lose_the_next_save(0, "size", advance)
        machine.train_on(0)
        machine.train_on(0)
    machine.kill_at_the_commit(0)
    machine.teardown()


@pytest.mark.slow
@pytest.mark.usefixtures("without_flushes")
@pytest.mark.parametrize("scheme", ["", "store://"])
def test_no_checkpoint_goes_but_by_the_rule_and_a_resume_gives_the_newest_good_one(scheme, monkeypatch):
    seen, ids = set(), random.Random(0)
    monkeypatch.setattr(secrets, "token_hex", lambda length: ids.randbytes(length).hex())  # they break ties
    chosen = settings(
        max_examples=int(os.environ.get("FUZZ_ROUNDS", "10")),
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking would take minutes
        suppress_health_check=list(HealthCheck),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.DistgroupsWarning)
        play_the_rarest_events(TwoJobs(scheme, seen))
        run_state_machine_as_test(seed(0)(lambda: TwoJobs(scheme, seen)), settings=chosen)
    assert seen == {"takeover", "deletion", "rollback", "reserve", "kill after the commit"}
