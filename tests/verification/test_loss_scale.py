"""DeepSpeed's stage 0 in fp16, which unscales gradients that it has not scaled."""

import pytest
import torch

import distgroups as dg
from tests.support import models, ranks
from tests.watching.harness import Run, watched


def shrinkage_and_codes(backend, loss_scale):
    """How many times shorter a step of SGD is than the gradient, and what `verify` and `watch` find."""
    sgd = lambda model: torch.optim.SGD(model.parameters(), lr=1.0)  # noqa: E731
    config = {"fp16": {"enabled": True, "loss_scale": loss_scale}, "gradient_clipping": 0.0}
    plain = models.tiny()
    before = plain.embed.weight.detach().half().float()
    plain(models.batch(0)).backward()
    runs = []

    def script():
        runs.append(Run(backend, optimizer=sgd, config=config))
        runs[0].train([models.batch(0)])

    report, _ = watched(script)
    (run,) = runs
    moved = run.module.embed.weight.detach().float() - before
    verified = dg.verify(dg.Catalog.of(run.module), run.model, run.optimizer, raise_on_error=False)
    codes = [[one.code for one in found.findings if one.severity == "error"] for found in (verified, report)]
    return float(plain.embed.weight.grad.norm() / moved.norm()), codes


def all_cases():
    return [shrinkage_and_codes(*case) for case in (("zero0", 4), ("zero0", 1), ("zero1", 4))]


@pytest.mark.slow
def test_it_is_named_just_where_the_step_is_too_small():
    faulty, *sound = ranks.run(2, all_cases)[0]
    assert faulty == (pytest.approx(4, rel=0.1), [["loss-scale-unapplied"]] * 2)
    assert sound == [(pytest.approx(1, rel=0.1), [[], []])] * 2
