"""Running checkpoints of `Checkpoints`, and conversions that fail or are made between object stores."""

import contextlib
import functools
import itertools
import json

import fsspec
import pytest
import torch
import transformers
from torch.distributed.optim import ZeroRedundancyOptimizer

import distgroups as dg
from tests.checkpoint.converting.support import convert, manifest_in, tensors_in
from tests.support import models, ranks, splits
from tests.support.deepspeed_splits import ExpertJob
from tests.support.jobs import Job
from tests.support.runs import Marked
from tests.support.splits import Split
from tests.support.storages import ObjectStore


def assert_converts_to_what_save_writes(job, root):
    options = {"scheduler": getattr(job, "scheduler", None), "layout": getattr(job, "layout", None)}
    with dg.Checkpoints(root / "run", job.plan, job.model, job.optimizer, **options) as run:
        run.save(2)
    dg.save(job.plan, job.model, root / "saved", job.optimizer, extra={"step": 2}, **options)
    convert(root / "run", root / "converted")
    torch.testing.assert_close(tensors_in(root / "converted"), tensors_in(root / "saved"), rtol=0, atol=0)
    found, expected = manifest_in(root / "converted"), manifest_in(root / "saved")
    assert {key for key in expected if found[key] != expected[key]} <= {"id", "files", "optimizer_files", "sha256"}


def each_kind_of_job(root):
    for backend in ("zero3", "zero2", "fsdp1", "fsdp2_tp"):
        job = Job(backend, bf16=backend.startswith("zero"), scheduled=True).train(2)
        assert_converts_to_what_save_writes(job, root / backend)
    sharded = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    assert_converts_to_what_save_writes(Job("ddp", optimizer=sharded).train(2), root / "redundancy")
    assert_converts_to_what_save_writes(Split(2, 2).train(2), root / "split")
    assert_converts_to_what_save_writes(ExpertJob(2, 2).train(range(2)), root / "experts")


@pytest.mark.slow
def test_a_running_checkpoint_of_any_backend_and_split_becomes_what_save_writes(tmp_path):
    ranks.run(4, each_kind_of_job, tmp_path)
    whole = Split(seed=1)
    assert whole.load(tmp_path / "split" / "converted") == dg.LoadResult(extra={"step": 2})
    splits.assert_same_state(whole.train(1), Split().train(3))


def test_a_step_or_a_further_model_can_be_chosen_and_from_pretrained_opens_it(tmp_path, cli):
    model, ema = models.llama(), models.llama(seed=1)
    plan = models.plan_of(model)
    state = {"ema": ema, "noise": torch.Generator()}
    with dg.Checkpoints(tmp_path / "run", plan, model, models.adamw(plan.groups(model)), state=state) as run:
        run.save(1)
        model.load_state_dict(models.llama(seed=2).state_dict())
        run.save(2)
    cases = [
        ([tmp_path / "run"], model, 2),
        ([run.path(1), "--no-optimizer"], models.llama(), 1),
        ([tmp_path / "run", "--key", "ema"], ema, 2),
    ]
    for arguments, expected, step in cases:
        status, printed = cli("convert", *arguments, tmp_path / "out", "--overwrite", "--json")
        assert status == 0
        assert {"state['noise']", "the random state"} <= set(json.loads(printed)["left_out"])
        assert manifest_in(tmp_path / "out")["extra"] == {"step": step}
        found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert "state= are: 'ema'" in cli("convert", tmp_path / "run", tmp_path / "new", "--key", "emma")[1]
    assert "lost or hidden" in cli("convert", tmp_path / "out", tmp_path / "run", "--overwrite")[1]


def test_a_damaged_running_checkpoint_is_not_given_new_digests(tmp_path):
    Marked(tmp_path / "run").save(7)
    (file,) = (tmp_path / "run").glob("*/rank-00000.safetensors")
    seven, eight = torch.tensor([7.0, 8.0]).numpy()
    file.write_bytes(file.read_bytes().replace(seven.tobytes(), eight.tobytes(), 1))
    with pytest.raises(dg.CheckpointError, match="do not match the digests that were saved"):
        convert(tmp_path / "run", tmp_path / "out")
    assert not any(path.is_file() and path.name[0] != "." for path in (tmp_path / "out").rglob("*"))


def assert_holds(folder, step):
    marked = Marked("unused", torch.nn.Linear(2, 2))
    dg.load(marked.plan, marked.model, folder, marked.optimizer)
    assert marked.optimizer.state
    assert all((tensor == step).all() for tensor in marked.tensors())


@pytest.mark.slow
def test_both_ends_may_be_in_s3(bucket):
    marked = Marked(f"{bucket}/run", torch.nn.Linear(2, 2)).save(3)
    state = {"model": marked.model.state_dict(), "optimizer": marked.optimizer.state_dict()}
    with fsspec.open(f"{bucket}/last.pt", "wb") as file:
        torch.save(state, file)
    convert(f"{bucket}/last.pt", f"{bucket}/from-torch")
    convert(f"{bucket}/run", f"{bucket}/from-run")
    for folder in ("from-torch", "from-run"):
        assert_holds(f"{bucket}/{folder}", 3)


class Killed(BaseException):
    pass


def test_killed_at_any_write_it_leaves_no_checkpoint_or_a_whole_one_and_can_be_run_again(tmp_path, monkeypatch, cli):
    Marked(tmp_path / "run", torch.nn.Linear(2, 2)).save(5)
    for allowed in itertools.count():
        writes = []

        def before(operation, path, writes=writes, allowed=allowed):
            if operation in ("put", "delete"):
                writes.append(path)
            if len(writes) > allowed:  # from then on, nothing clears up either
                raise Killed

        destination = f"store://{tmp_path}/{allowed}"
        with monkeypatch.context() as patches, contextlib.suppress(Killed):
            patches.setattr(ObjectStore, "before", before)
            convert(tmp_path / "run", destination)
            break
        if (tmp_path / str(allowed) / "model.safetensors.index.json").exists():
            assert_holds(destination, 5)
        assert cli("convert", tmp_path / "run", destination, "--overwrite")[0] == 0
        assert_holds(destination, 5)
    assert allowed > 4
