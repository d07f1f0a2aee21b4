"""The callbacks' checks of training, apart from any framework."""

import pytest
import torch
import torch.distributed as dist

import distgroups as dg
from distgroups.integrations.monitor import Monitor, MonitoredRun
from tests.support import models, ranks
from tests.watching.harness import own_batch


def only_the_last_rank_forgets_to_clear():
    model = models.tiny()
    plan = dg.Plan(dg.Catalog.of(model), lr=0.01)
    optimizer = torch.optim.SGD(plan.groups(model))
    run = MonitoredRun(Monitor(plan, every=100, layout=None, ignore=(), raise_on_error=True), model, [optimizer])
    for step in range(1, 10):
        model(own_batch(step)).backward()
        optimizer.step()
        if dist.get_rank() == 0:
            optimizer.zero_grad()
        try:
            run.end_batch(step)
        except dg.VerificationError as error:
            run.close()
            return step, [(finding.code, finding.ranks) for finding in error.report.findings]
    return None


@pytest.mark.slow
def test_what_one_rank_finds_is_raised_on_all_after_the_same_batch():
    _, findings = ranks.same(ranks.run(2, only_the_last_rank_forgets_to_clear))
    assert findings == [("gradients-reused", (1,))]
