"""What transformers itself shards wrongly. Each case is shown without distgroups, and then found by it."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import distgroups as dg
from tests.comparing.harness import codes_of, compared
from tests.support import ranks, trainers
from tests.support.language_models import (
    MARKS,
    Row,
    pretrained,
    saved_start,
    script,
    trainer_of,
    whole_model,
)
from tests.watching.harness import watched

pytestmark = MARKS


def gradient_errors(row, folder, steps=1, accumulation=1):
    """The names whose gradient in the last step is not that of one process."""
    model, whole = pretrained(row.architecture, folder / "start", **row.sizes), whole_model(row.architecture)
    share, shares = dist.get_rank() // row.tp_size, row.world // row.tp_size
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.5, foreach=False) for one in (model, whole)]
    for step in range(steps):
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        batch = trainers.batch(step)
        whole(**batch).loss.backward()
        for micro in range(accumulation):
            own = {key: one.chunk(shares)[share].chunk(accumulation)[micro] for key, one in batch.items()}
            (model(**own).loss / accumulation).backward()
    wrong = set()
    for name, param in model.named_parameters():
        gradient = param.grad.full_tensor() if isinstance(param.grad, DTensor) else param.grad
        expected = whole.get_parameter(name).grad
        if (gradient - expected).norm() > 1e-3 * expected.norm():
            wrong.add(name.split(".")[-2])
    return wrong


def test_compare_finds_that_accumulation_sums_the_gradients_of_head_norms_again(tmp_path):
    row = Row(2, "moe", {"tp_size": 2, "ep_size": 2})
    saved_start(row, tmp_path)
    assert ranks.same(ranks.run(row.world, gradient_errors, row, tmp_path, accumulation=2)) == {"q_norm", "k_norm"}
    verdict = compared(script, row, tmp_path, 2, world=row.world, steps=1)
    assert codes_of(verdict) == ["gradient-wrong"]
    assert "k_norm" in str(verdict)


def with_an_uneven_tie(row, folder):
    wrong = gradient_errors(row, folder, steps=2)

    def train():
        trainer_of(row, folder / "start", folder / "output", max_steps=1, save_strategy="no").train()

    return wrong, [finding.code for finding in watched(train)[0].findings]


def test_watch_finds_a_tied_vocabulary_that_fsdp_size_does_not_divide(tmp_path):
    row = Row(3, "llama", {"fsdp_size": 3})
    saved_start(row, tmp_path)
    results = ranks.run(row.world, with_an_uneven_tie, row, tmp_path, store="tcp")
    assert "embed_tokens" in results[0][0]
    assert {code for _, codes in results for code in codes} == {"tie-split"}


PACKED = {"model.layers.*.mlp.gate_up_proj": "packed_colwise", "model.layers.*.mlp.down_proj": "rowwise"}


def with_packed_rows(row, folder):
    model = pretrained(row.architecture, folder / "start", **row.sizes)
    losses = []

    def step():
        loss = model(**trainers.batch(0)).loss
        losses.append(loss.item())
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False).step()

    report, _ = watched(step)
    dg.load(dg.Catalog.of(model), model, folder / "start")
    losses.append(model(**trainers.batch(0)).loss.item())
    return losses, {finding.code for finding in report.findings}


def test_watch_finds_packed_rows_that_were_loaded_in_the_wrong_order_which_load_mends(tmp_path):
    row = Row(4, "phi3", {"fsdp_size": 2, "tp_size": 2, "tp_plan": PACKED})
    saved_start(row, tmp_path)
    expected = whole_model(row.architecture)(**trainers.batch(0)).loss.item()
    results = ranks.run(row.world, with_packed_rows, row, tmp_path, store="tcp", timeout=200)
    (as_loaded, mended), _ = results[0]
    assert abs(as_loaded - expected) > 1e-5
    assert abs(mended - expected) < 1e-6
    assert any("rows-misordered" in codes for _, codes in results)
