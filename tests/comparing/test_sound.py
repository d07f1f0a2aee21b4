"""A few of `watch`'s sound scripts. `scripts/benchmark sound` runs them all."""

import pytest

from tests.comparing.sound import outcome
from tests.watching import sound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (sound.accumulation, "passes"),
        (sound.a_gan, "do not come from a torch DataLoader"),
        (sound.ranks_slice_one_global_batch, "ranks take their own parts of one batch"),
    ],
)
def test_it_passes_or_is_told_a_true_reason(script, expected):
    assert outcome(script) == expected
