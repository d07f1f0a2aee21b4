"""Any config gives a report or one of our errors."""

import copy
import json
import random
from pathlib import Path

import pytest

import distgroups as dg
from distgroups.config.checks.sections import walk
from tests.support import models

PLAN = models.plan_of(models.tiny())
REAL = [
    json.loads(Path("configs/zero2/deepspeed.json").read_text()) | {"train_batch_size": 8},
    dg.deepspeed_config(PLAN, stage=3, micro_batch_size=1, offload_optimizer=True, offload_parameters=True),
    dg.deepspeed_config(PLAN, stage=1, micro_batch_size=2, optimizer="adamw", scheduler="linear", total_steps=9),
]
KEYS = sorted({setting.key for config in REAL for setting in walk(config)} | {"", "é\n", "data_types", "pipeline"})
NUMBERS = [0, 1, 3, -1, 0.5, 1e308, 10**400, float("nan"), float("inf")]
SCALARS = [*NUMBERS, None, True, False, "", "auto", "1.0", "cpu", "WarmupLR", "OneCycle", "AdamW"]


def arbitrary(rng, depth=3):
    kind = rng.choice(["scalar", "scalar", "rates", "list", "object"]) if depth else "scalar"
    if kind == "rates":
        return [rng.choice(NUMBERS) for _ in PLAN.planned_groups]
    if kind == "list":
        return [arbitrary(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == "object":
        return arbitrary_object(rng, depth - 1)
    return rng.choice(SCALARS)


def arbitrary_object(rng, depth=3):
    return {rng.choice(KEYS): arbitrary(rng, depth) for _ in range(rng.randrange(6))}


def mutated(rng):
    config = copy.deepcopy(rng.choice(REAL))
    for _ in range(rng.randint(1, 3)):
        setting = rng.choice(list(walk(config)))
        section = config
        for key in setting.path:
            section = section[key]
        if rng.random() < 0.3:
            section[rng.choice(KEYS)] = section.pop(setting.key)
        else:
            section[setting.key] = arbitrary(rng)
    return config


@pytest.mark.parametrize("make", [arbitrary_object, mutated])
def test_any_json_object_gives_a_report_and_is_left_unchanged(make):
    rng = random.Random(0)
    verdicts = set()
    for _ in range(500):
        config = make(rng)
        before = json.dumps(config)
        arguments = {"plan": rng.choice([None, PLAN]), "ranks": rng.choice([None, 2]), "trainer": rng.random() < 0.5}
        report = dg.check_deepspeed_config(config, **arguments)
        assert json.loads(report.to_json())["ok"] == report.ok
        assert str(report)
        assert json.dumps(config) == before
        verdicts.add(report.ok)
    assert verdicts == {True, False}


@pytest.mark.parametrize("rate", [10**400, float("nan"), float("inf")], ids=["huge", "nan", "inf"])
def test_a_rate_that_is_no_finite_float_does_not_follow_the_plan(rate):
    config = {**REAL[0], "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [rate] * 3}}}
    assert [finding.code for finding in dg.check_deepspeed_config(config, PLAN).findings] == ["config-flattens-lr"]


def nested(wrap):
    value = None
    for _ in range(5000):
        value = wrap(value)
    return {"pipeline": value}


@pytest.mark.parametrize(
    ("config", "plan", "said"),
    [
        ([], None, "not a list"),
        (None, None, "not a NoneType"),
        ({"zero_optimization": {3: 3}}, None, "keys are text"),
        (nested(lambda value: {"a": value}), None, "nested more than"),
        (nested(lambda value: [value]), None, "nested more than"),
        ({}, PLAN.catalog, "must be a Plan"),
    ],
)
def test_what_is_no_config_is_refused(config, plan, said):
    with pytest.raises(dg.ConfigError, match=said):
        dg.check_deepspeed_config(config, plan)
