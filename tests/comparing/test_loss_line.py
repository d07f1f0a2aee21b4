"""The line that gave a loss its last form."""

import pytest
import torch
from torch import nn

from distgroups.backends.hooks.loss_line import keep_stacks_after, line_of_loss
from distgroups.backends.hooks.quiet_hooks import QuietHooks
from distgroups.base.patches import Patches


def test_stacks_are_kept_for_the_loss_and_for_no_pass_through_the_model():
    model = nn.Linear(2, 2)
    with Patches() as patches:
        keep_stacks_after(QuietHooks(patches, pytest.fail, pytest.fail), model, patches)
        chosen, rejected = model(torch.ones(2)), model(torch.zeros(2))
        loss = (chosen - rejected).sum()
        line = line_of_loss(loss)
    assert line.code == "loss = (chosen - rejected).sum()"
    assert ["traceback_" in output.grad_fn.metadata for output in (chosen, rejected)] == [False, False]
    assert not torch.is_anomaly_enabled()
