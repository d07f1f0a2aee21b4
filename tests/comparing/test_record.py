"""Adding up the ranks' records, and a record's file."""

import dataclasses
import json
import pickle
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from distgroups.base.errors import ConfigError
from distgroups.comparing import record_file
from distgroups.comparing.judging import judge
from distgroups.comparing.noise import disturb
from distgroups.comparing.record import MAX_PASSES, Batch, RandomState, Record, Step, Tensor, own_sketches
from distgroups.comparing.totals import add_up
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, Region
from tests.comparing.recorded import record, sketched
from tests.support import ranks as support
from tests.support.devices import CARD, fake_card

WHOLE = torch.arange(900.0).view(30, 30)


def _add_up_on_a_rank():
    ranks = Ranks("test", None, 60)
    rank = ranks.rank
    columns = Region((30, 30), (0, 10 * rank), (30, 10))
    pieces = {"sharded": Piece(columns, columns.cut(WHOLE), frozenset({rank})), "replicated": Piece.whole(WHOLE)}
    if rank > 0:
        pieces["late stage"] = Piece.whole(WHOLE, frozenset({1, 2}))
    step = Step(1, buffers=own_sketches([("buffer", Piece.whole(WHOLE))], ranks), is_skipped=rank == 2)
    for name, values in own_sketches(pieces.items(), ranks).items():
        step.tensor(name).weight = values
        step.tensor(name).options = {"lr": 0.5}
    step.tensor("sharded").gradient = sketched("sharded", WHOLE) if rank == 1 else None
    step.batches = [Batch(rank, 0, (f"sample {rank}",), rank, sketched("pass", WHOLE * rank))]
    step.random = [RandomState(rank, "torch", str(rank))]
    own = Record(3, tensors={name: Tensor((30, 30), "float32") for name in pieces}, steps=[step])
    own.not_compared = ["only on the last"] if rank == 2 else []
    sent = []
    reduce = ranks.reduce
    ranks.reduce = lambda value, reducer: sent.append(value) or reduce(value, reducer)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce, fake_card() as card:
        whole = add_up(own, ranks, CARD)
    assert card.largest_collective > 0
    return whole, "replicated" in json.dumps(sent), all_reduce.call_count


def test_the_ranks_records_add_up_and_equal_descriptions_are_sent_once():
    wholes, has_sent_names, all_reduces = zip(*support.run(3, _add_up_on_a_rank), strict=True)
    assert has_sent_names == (True, True, False)
    assert all_reduces == (1, 1, 1)
    for whole in wholes:
        (step,) = whole.steps
        assert list(whole.tensors) == list(step.tensors) == ["sharded", "replicated", "late stage"]
        for name, tensor in step.tensors.items():
            np.testing.assert_allclose(tensor.weight, sketched(name, WHOLE))
            assert (tensor.gradient is not None, tensor.update, tensor.options) == (
                name == "sharded",
                None,
                {"lr": 0.5},
            )
        np.testing.assert_allclose(step.buffers["buffer"], sketched("buffer", WHOLE))
        np.testing.assert_allclose(step.batches[2].gradient, sketched("pass", 2 * WHOLE))
        assert [(batch.samples, batch.tokens) for batch in step.batches] == [((f"sample {n}",), n) for n in range(3)]
        assert (step.is_skipped, len(step.random), whole.not_compared) == (True, 3, ["only on the last"])


def test_a_disturbance_is_one_rounding_and_leaves_the_generator_alone():
    first, second = torch.ones(2, 1000)
    state = torch.get_rng_state()
    for tensor in (first, second):
        disturb("weight", Piece.whole(tensor), "bf16")
    assert torch.equal(first, second)
    assert 2**-9 < (first - 1).abs().max() <= 2**-8
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture(scope="module")
def run():
    made = record(2, steps=1)
    made.steps[0].random = [RandomState(1, "numpy", "ab")]
    made.steps[0].buffers["mask"] = sketched("mask", torch.tensor([-torch.inf, 0.0]))
    return made


@pytest.fixture
def path(run, tmp_path):
    record_file.write(run, tmp_path / "good.rec")
    return tmp_path / "good.rec"


def test_a_record_comes_back_from_its_file(run, path):
    back = record_file.read(path)
    np.testing.assert_equal(dataclasses.asdict(back), dataclasses.asdict(run))
    assert judge(run, back, "against").report.findings == ()
    assert list(path.parent.iterdir()) == [path]


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        document, numbers = json.loads(archive.read("record.json")), archive.read("numbers")
    change(document)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("record.json", json.dumps(document))
        archive.writestr("numbers", numbers)


def with_buffer(value):
    return lambda document: document["record"]["steps"][0]["buffers"].update(mask=value)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda document: document.update(version=2), "version 2.*Upgrade"),
        (lambda document: document.update(format="other"), "is not a record"),
        (lambda document: document.pop("record"), "damaged"),
        (lambda document: document["record"].update(precision="fp4"), "damaged: precision"),
        (lambda document: document["record"].update(ranks=0), "no ranks"),
        (with_buffer({"$numbers": [0, 5]}), "not 241 numbers"),
        (with_buffer({"$numbers": [0, 10**12]}), "damaged: steps.0.buffers.mask"),
    ],
)
def test_a_wrong_description_is_refused(path, change, said):
    rewrite(path, change)
    with pytest.raises(ConfigError, match=said):
        record_file.read(path)


def test_a_foreign_or_missing_file_is_refused(tmp_path):
    torch.save({"weight": WHOLE}, tmp_path / "model.pt")
    (tmp_path / "pickle").write_bytes(pickle.dumps(Record()))
    (tmp_path / "empty").touch()
    for name in ("model.pt", "pickle", "empty"):
        with pytest.raises(ConfigError, match="is not a record"):
            record_file.read(tmp_path / name)
    for name in ("missing", "."):
        with pytest.raises(ConfigError, match="Cannot read"):
            record_file.read(tmp_path / name)


def test_damage_anywhere_is_refused_or_changes_nothing(run, path):
    good = path.read_bytes()
    for place in [*range(0, len(good), len(good) // 20), *range(len(good) - 140, len(good), 3)]:
        path.write_bytes(good[:place])
        with pytest.raises(ConfigError):
            record_file.read(path)
        path.write_bytes(good[:place] + bytes([good[place] ^ 0x41]) + good[place + 1 :])
        try:
            back = record_file.read(path)
        except ConfigError:
            continue
        np.testing.assert_equal(dataclasses.asdict(back), dataclasses.asdict(run))


def test_the_size_limit_holds_both_ways_and_the_earlier_file_stays(run, path, monkeypatch):
    before = path.read_bytes()
    monkeypatch.setitem(record_file.MAX_BYTES, "numbers", 1000)
    with pytest.raises(ConfigError, match="over the limit"):
        record_file.read(path)
    with pytest.raises(ConfigError, match="Record fewer steps"):
        record_file.write(run, path)
    assert path.read_bytes() == before


def test_a_place_that_cannot_be_written_is_named(run, tmp_path):
    with pytest.raises(ConfigError, match="Cannot write"):
        record_file.write(run, tmp_path / "no folder" / "good.rec")


def _add_up_many_passes():
    ranks = Ranks("test", None, 60)
    batches = [Batch(ranks.rank, micro_step, (f"sample {micro_step}",), 1) for micro_step in range(MAX_PASSES)]
    (step,) = add_up(Record(2, steps=[Step(1, batches=batches, is_skipped=ranks.rank == 1)]), ranks).steps
    return [(batch.rank, batch.micro_step) for batch in step.batches], step.is_skipped


def test_many_passes_go_to_the_first_rank_alone():
    on_first, (on_second, _) = support.run(2, _add_up_many_passes)
    assert on_first == ([(rank, micro_step) for rank in range(2) for micro_step in range(MAX_PASSES)], True)
    assert on_second == []
