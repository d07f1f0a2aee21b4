import itertools
import subprocess
import sys

import pytest

from distgroups.base.patches import Patches


class Counter:
    unit = "steps"

    def count(self, start):
        return [start]


def test_everything_is_as_it_was_after_the_block_even_if_it_raises():
    counter, settings, kinds = Counter(), {"kept": 1}, [int]
    counter.own = 1
    with pytest.raises(ZeroDivisionError), Patches() as patches:
        patches.set_attribute(counter, "own", 2)
        patches.set_attribute(counter, "unit", "tokens")
        patches.set_item(settings, "kept", 2)
        patches.set_item(settings, "new", 3)
        patches.append(kinds, float)
        assert (vars(counter), settings, kinds) == ({"own": 2, "unit": "tokens"}, {"kept": 2, "new": 3}, [int, float])
        raise ZeroDivisionError
    assert (vars(counter), counter.unit, settings, kinds) == ({"own": 1}, "steps", {"kept": 1}, [int])


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_wrappers_come_off_in_any_order(order):
    counter, active = Counter(), {letter: Patches() for letter in "abc"}
    for letter, patches in active.items():
        patches.wrap(counter, "count", lambda original, start, letter=letter: [*original(start), letter])
    for letter in order:
        assert counter.count(0) == [0, *active]
        active.pop(letter).undo()
    assert counter.count(0) == [0]
    assert vars(counter) == {}


def test_someone_elses_later_wrapper_survives_our_undoing():
    counter, patches = Counter(), Patches()
    patches.wrap(counter, "count", lambda original, start: [*original(start), "ours"])
    ours = counter.count
    counter.count = lambda start: [*ours(start), "theirs"]
    patches.undo()
    assert counter.count(0) == [0, "theirs"]


IMPORTING = """
import os
import torch
from torch.optim.optimizer import _foreach_supported_types as supported

def state():
    classes = (torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer, torch.optim.AdamW)
    return [dict(vars(cls)) for cls in classes], dict(os.environ), list(supported)

before = state()
from distgroups import *
assert state() == before

Parameter(torch.ones(1))
assert supported == [*before[-1], Parameter]
from distgroups.base.patches import PROCESS_WIDE
PROCESS_WIDE.undo()
assert state() == before
print("unpatched")
"""


@pytest.mark.slow
def test_importing_patches_nothing_and_a_tagged_parameter_still_gets_foreach_kernels():
    assert subprocess.check_output([sys.executable, "-c", IMPORTING], text=True, timeout=100) == "unpatched\n"
