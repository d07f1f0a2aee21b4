import warnings

import deepspeed
import pytest

import distgroups as dg
from distgroups.backends.libraries.deepspeed_internals import warn_once_if_too_old
from tests.integrations import differing
from tests.integrations.test_accelerate import zero
from tests.integrations.test_trainer import make_trainer
from tests.support import ranks


def warnings_on(release, entry_point, folder):
    trainer, plan = make_trainer("zero2", folder) if entry_point == "trainer" else (None, None)
    deepspeed.__version__ = release
    warn_once_if_too_old.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            if entry_point == "check":
                assert dg.check_deepspeed_config({"train_batch_size": 2}).ok
            elif entry_point == "trainer":
                dg.prepare_trainer(trainer, plan)
            else:
                assert dg.create_accelerator().distributed_type == "DEEPSPEED"
    return [message.partition(",")[0] for message in differing.ours(caught)]


@pytest.mark.parametrize(
    ("release", "entry_point", "expected"),
    [
        ("0.19.7", "check", ["DeepSpeed 0.19.7 is older than 0.20"]),
        ("0.19.7", "accelerator", ["DeepSpeed 0.19.7 is older than 0.20"]),
        ("0.19.7", "trainer", ["DeepSpeed 0.19.7 is older than 0.20"]),
        ("0.20.0+abc123", "check", []),
    ],
)
def test_an_old_release_warns_once_and_goes_on(release, entry_point, expected, tmp_path):
    env = zero(2) if entry_point == "accelerator" else {}
    assert ranks.same(ranks.run(2, warnings_on, release, entry_point, tmp_path, env=env)) == expected
