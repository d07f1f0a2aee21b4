"""A Python value comes back equal and of the same type, wherever a checkpoint holds it, or the save is refused."""

import collections
import enum
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import distgroups as dg
from distgroups.checkpoint.format import values
from tests.support.runs import Holder, our_warnings


class Phase(enum.IntEnum):
    WARM = 1


class Side(str, enum.Enum):
    LEFT = "left"


class Point(NamedTuple):
    x: int
    y: tuple


class Settings(dict):
    pass


class Name(str):
    pass


def local_enum():
    return enum.IntEnum("Unreachable", "A").A


def exactly(value):
    """Text that differs wherever a type or a bit does."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return repr((type(value), value.dtype, value.shape, value.tolist(), getattr(value, "requires_grad", None)))
    if isinstance(value, dict):
        return repr((type(value), getattr(value, "default_factory", None), [*map(exactly, value.items())]))
    if isinstance(value, list | tuple | collections.deque):
        return repr((type(value), getattr(value, "maxlen", None), [*map(exactly, value)]))
    return repr((type(value), value))


DATA = [
    *(np.float32(0.025), np.float64(0.1), np.int64(2**62), np.bool_(True), np.str_("a"), np.str_(""), np.arange(3)),
    *((1, [2, (3,)]), {1: "a", "1": "b", (2, 3): None, 0.5: 1}, {"type": "tensor", "key": "x"}, {3}, float("nan")),
    *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.deque([1], maxlen=4)),
    *(b"\x00", 1 - 2j, Path("a/b"), torch.bfloat16, torch.device("cpu"), torch.Size([2]), 2**80),
    *(torch.tensor([0.3], dtype=torch.bfloat16), torch.tensor(2)),
]
OF_USERS_CLASSES = [Phase.WARM, Side.LEFT, Point(1, (Phase.WARM,)), {Phase.WARM: 1}]
UNSTORABLE = [Settings(a=1), Name("a"), local_enum(), object()]


class Keeper(nn.Linear):
    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


class Remembering(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, factor):
        self.factor = factor
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.factor**self.last_epoch for rate in self.base_lrs]


class Job:
    """It has a place for a value in everything that is saved."""

    def __init__(self, root, factor=0.5):
        self.model, self.holder, self.root, self.extra = Keeper(2, 2), Holder(), root, {}
        self.model.kept = None
        self.catalog = dg.Catalog.of(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.scheduler = Remembering(self.optimizer, factor)

    def place(self, name):
        return {
            "extra state": vars(self.model),
            "state=": vars(self.holder),
            "group": self.optimizer.param_groups[0],
            "parameter's state": self.optimizer.state[self.model.weight],
            "optimizer's state": self.optimizer.state,
            "scheduler": vars(self.scheduler),
            "extra": self.extra,
        }[name]

    def checkpoints(self):
        state = {"holder": self.holder}
        return dg.Checkpoints(
            self.root, self.catalog, self.model, self.optimizer, scheduler=self.scheduler, state=state
        )

    def save(self, is_run):
        if not is_run:
            dg.save(self.catalog, self.model, self.root, self.optimizer, scheduler=self.scheduler, extra=self.extra)
            return
        with self.checkpoints() as run:
            run.save(1, extra=self.extra)

    def load(self, is_run=False):
        if not is_run:
            self.extra = dg.load(self.catalog, self.model, self.root, self.optimizer, scheduler=self.scheduler).extra
            return self
        with self.checkpoints() as run:
            run.resume()
            self.extra = run.extra
        return self


PLACES = ["extra state", "state=", "group", "parameter's state", "optimizer's state", "scheduler", "extra"]
WAYS = [(place, is_run) for place in PLACES for is_run in (False, True) if is_run or place != "state="]


def key_in(place):
    return "value" if place == "state=" else "kept"


@pytest.mark.parametrize(("place", "is_run"), WAYS)
def test_values_come_back_as_they_were(place, is_run, tmp_path):
    value = DATA if place == "extra" else DATA + OF_USERS_CLASSES
    job = Job(tmp_path)
    job.place(place)[key_in(place)] = value
    job.save(is_run)
    with our_warnings() as said:
        found = Job(tmp_path).load(is_run).place(place)[key_in(place)]
    assert list(map(exactly, found)) == list(map(exactly, value))
    assert said == []


@pytest.mark.parametrize(("place", "is_run"), [way for way in WAYS if way[0] in ("extra state", "state=", "extra")])
def test_a_learnt_value_still_learns(place, is_run, tmp_path):
    value = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1), False), torch.ones(2, requires_grad=True)]
    job = Job(tmp_path)
    job.place(place)[key_in(place)] = value
    job.save(is_run)
    with our_warnings() as said:
        found = Job(tmp_path).load(is_run).place(place)[key_in(place)]
    assert (list(map(exactly, found)), said) == (list(map(exactly, value)), [])
    (3 * found[0] + found[2]).sum().backward()
    assert (found[0].grad.tolist(), found[2].grad.tolist()) == ([3, 3], [1, 1])


@pytest.mark.parametrize("place", ["group", "parameter's state"])
def test_so_does_each_by_itself(place, tmp_path):
    by_key = {f"key {number}": value for number, value in enumerate(DATA + OF_USERS_CLASSES)}
    job = Job(tmp_path)
    job.place(place).update(by_key)
    job.save(is_run=False)
    found = Job(tmp_path).load().place(place)
    assert [exactly(found[key]) for key in by_key] == list(map(exactly, by_key.values()))


@pytest.mark.parametrize(("place", "is_run"), [way for way in WAYS if way[0] != "scheduler"])
def test_what_would_not_is_refused(place, is_run, tmp_path):
    for value in UNSTORABLE + (OF_USERS_CLASSES if place == "extra" else []):
        job = Job(tmp_path)
        job.place(place)[key_in(place)] = value
        with pytest.raises(dg.CheckpointError):
            job.save(is_run)
    assert list(tmp_path.rglob("*.safetensors")) == []


@pytest.mark.parametrize("place", [place for place in PLACES if place != "extra"])
def test_a_class_that_the_program_lacks_is_refused_before_anything_changes(place, tmp_path, monkeypatch):
    job = Job(tmp_path)
    job.place(place)[key_in(place)] = Phase.WARM
    job.save(is_run=True)
    monkeypatch.delattr(sys.modules[__name__], "Phase")
    job = Job(tmp_path)
    before = job.model.weight.tolist()
    with pytest.raises(dg.CheckpointError, match=r"test_values.Phase, an enum with the member WARM"):
        job.load(is_run=True)
    assert job.model.weight.tolist() == before


@pytest.mark.parametrize("is_run", [False, True])
def test_a_rate_of_numpys_is_restored(is_run, tmp_path):
    job = Job(tmp_path)
    job.optimizer.param_groups[0]["lr"] = np.float32(0.025)
    job.save(is_run)
    assert exactly(Job(tmp_path).load(is_run).optimizer.param_groups[0]["lr"]) == exactly(np.float32(0.025))


@pytest.mark.filterwarnings("ignore::distgroups.DistgroupsWarning")
@pytest.mark.parametrize(("saved", "live"), [(torch.tensor(0.25), 1.0), (0.25, torch.tensor(1.0))])
def test_whether_the_rate_is_a_tensor_is_the_new_runs_choice(saved, live, tmp_path):
    model = nn.Linear(2, 2)
    dg.save(dg.Catalog.of(model), model, tmp_path, torch.optim.Adam(model.parameters(), lr=saved))
    optimizer = torch.optim.Adam(model.parameters(), lr=live)
    dg.load(dg.Catalog.of(model), model, tmp_path, optimizer)
    assert (type(optimizer.param_groups[0]["lr"]), optimizer.param_groups[0]["lr"]) == (type(live), 0.25)


def test_a_function_in_a_group_is_the_new_scripts(tmp_path):
    job, resumed = Job(tmp_path), Job(tmp_path)
    job.place("group")["reduce"], resumed.place("group")["reduce"] = max, min
    job.save(is_run=False)
    assert resumed.load().place("group")["reduce"] is min


def test_a_users_scheduler_with_other_arguments_is_stepped_forward(tmp_path):
    job = Job(tmp_path)
    for _ in range(2):
        job.optimizer.step()
        job.scheduler.step()
    job.save(is_run=False)
    with pytest.warns(dg.DistgroupsWarning, match="this run's 0.004 won"):
        assert Job(tmp_path, factor=0.2).load().scheduler.factor == 0.2


def test_a_value_that_holds_itself_is_refused():
    looped = []
    looped.append(looped)
    with pytest.raises(values.UnstorableError, match="holds itself"):
        values.encode(looped)


@pytest.mark.parametrize("name", ["os:system", "subprocess:Popen", "builtins:dict", "this:s"])
def test_a_file_can_name_no_other_class_and_imports_nothing(name):
    for data in ({"type": "enum", "text": "x"}, {"type": "namedtuple", "fields": [], "items": []}):
        with pytest.raises(dg.CheckpointError, match="no such class"):
            values.decode(data | {"class": name})
    assert "this" not in sys.modules


KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.sampled_from([Phase.WARM, "type", "items"])
TREES = st.recursive(
    KEYS | st.floats() | st.sampled_from(DATA + OF_USERS_CLASSES),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(TREES)
def test_any_nesting_survives_json(value):
    assert exactly(values.decode(json.loads(json.dumps(values.encode(value))))) == exactly(value)
