"""Adding up the ranks' records, and a record's file."""

import dataclasses
import json
import os
import pickle
import tracemalloc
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
from distgroups.comparing.record import Batch, RandomState, Record, Step, Tensor
from distgroups.comparing.settings import CannotCompareError
from distgroups.comparing.terms import Group, Terms, own_term
from distgroups.comparing.totals import join_parts, leave_part
from distgroups.ranks.collectives import Ranks
from distgroups.sharding.pieces import Piece, Region
from tests.comparing.recorded import record, sketched
from tests.support import ranks as support
from tests.support.devices import CARD, fake_card

WHOLE = torch.arange(900.0).view(30, 30)


def _leave_a_part(folder):
    ranks = Ranks("test", None, 60)
    rank = ranks.rank
    columns = Region((30, 30), (0, 10 * rank), (30, 10))
    pieces = {"sharded": Piece(columns, columns.cut(WHOLE), frozenset({rank})), "replicated": Piece.whole(WHOLE)}
    if rank > 0:
        pieces["late stage"] = Piece.whole(WHOLE, frozenset({1, 2}))
    terms = Terms()
    for name, piece in pieces.items():
        terms.put(name, "weight", own_term(name, piece, ranks))
    terms.put("buffer", "buffer", own_term("buffer", Piece.whole(WHOLE), ranks))
    terms.put_group(Group({"lr": 0.5}, 0.25, list(pieces)))
    if rank == 1:
        terms.put("sharded", "gradient", sketched("sharded", WHOLE))
    terms.end_step()
    step = Step(1, is_skipped=rank == 2)
    step.batches = [Batch(rank, 0, (f"sample {rank}",), rank, sketched("pass", WHOLE * rank))]
    step.random = [RandomState(rank, "torch", str(rank))]
    own = Record(3, tensors={name: Tensor((30, 30), "float32") for name in pieces}, steps=[step])
    own.not_compared = ["only on the last"] if rank == 2 else []
    sent = []
    reduce = ranks.reduce
    ranks.reduce = lambda value, reducer: sent.append(value) or reduce(value, reducer)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce, fake_card() as card:
        leave_part(folder, own, terms, ranks, CARD)
    assert card.largest_collective > 0
    return "replicated" in json.dumps(sent), all_reduce.call_count


def test_the_ranks_parts_add_up_and_equal_descriptions_are_sent_once(tmp_path):
    has_sent_names, all_reduces = zip(*support.run(3, _leave_a_part, tmp_path), strict=True)
    assert has_sent_names == (True, True, False)
    assert all_reduces == (1, 1, 1)
    whole = join_parts(tmp_path)
    (step,) = whole.steps
    assert list(step.tensors) == ["sharded", "replicated", "late stage"]
    assert whole.tensors == dict.fromkeys(step.tensors, Tensor((30, 30), "float32"))
    for name, tensor in step.tensors.items():
        np.testing.assert_allclose(tensor.weight, sketched(name, WHOLE))
        assert (tensor.gradient is not None, tensor.update) == (name == "sharded", None)
        assert (tensor.options, tensor.applied_lr) == ({"lr": 0.5}, 0.25)
    np.testing.assert_allclose(step.buffers["buffer"], sketched("buffer", WHOLE))
    np.testing.assert_allclose(step.batches[2].gradient, sketched("pass", 2 * WHOLE))
    assert [(batch.samples, batch.tokens) for batch in step.batches] == [((f"sample {n}",), n) for n in range(3)]
    assert (step.is_skipped, len(step.random), whole.not_compared) == (True, 3, ["only on the last"])


def joined_alone(folder, terms):
    steps = [Step(number + 1) for number in range(len(terms.groups()))]
    leave_part(folder, Record(steps=steps), terms, Ranks.alone("test"))
    return join_parts(folder).steps


def test_a_dropped_step_leaves_nothing_and_a_late_tensor_is_in_no_earlier_step(tmp_path):
    terms, values = Terms(), sketched("a", WHOLE)
    terms.put("a", "weight", values)
    terms.end_step()
    terms.put("a", "gradient", values)
    terms.put_group(Group({"lr": 1.0}, None, ["a"]))
    terms.drop_step()
    for name in ("a", "late"):
        terms.put(name, "weight", 2 * values)
        terms.put_update(name, 5 * values)
    terms.end_step()
    first, second = joined_alone(tmp_path, terms)
    assert (list(first.tensors), list(second.tensors)) == (["a"], ["a", "late"])
    np.testing.assert_equal(first.tensors["a"].weight, values)
    for tensor in second.tensors.values():
        np.testing.assert_allclose(tensor.update, 3 * values)
        assert (tensor.gradient, tensor.options) == (None, {})


def test_a_rank_holds_the_sketches_of_a_few_hundred_tensors_at_most(tmp_path):
    names, values = [f"experts.{number}.weight" for number in range(2000)], sketched("a", WHOLE)
    tracemalloc.start()
    try:
        terms = Terms()
        for _ in range(3):
            for number, name in enumerate(names):
                terms.put(name, "weight", number * values)
            terms.put_group(Group({"lr": 1.0}, None, names))
            terms.end_step()
        leave_part(tmp_path, Record(steps=[Step(1), Step(2), Step(3)]), terms, Ranks.alone("test"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 7e6 < 3 * len(names) * values.nbytes
    last = join_parts(tmp_path).steps[-1]
    np.testing.assert_equal([last.tensors[name].weight for name in names], np.outer(range(len(names)), values))


def test_a_full_disk_is_named():
    with mock.patch.object(os, "pwrite", return_value=8), pytest.raises(CannotCompareError, match="put TMPDIR on"):
        Terms().put("a", "weight", sketched("a", WHOLE))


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
