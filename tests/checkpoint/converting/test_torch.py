"""What torch.distributed.checkpoint wrote on real ranks, and single files of `torch.save`."""

import argparse
import collections
import contextlib
import enum
import json
import os
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from pytorch_optimizer import SOAP
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.utils.serialization import config as serialization_config

import distgroups as dg
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.checkpoint.foreign.contents import Request
from distgroups.checkpoint.foreign.opening import open_foreign
from distgroups.checkpoint.foreign.pickles import read_archive
from distgroups.checkpoint.loading import load
from distgroups.checkpoint.state.job import Job as Target
from distgroups.checkpoint.storage import progress
from distgroups.checkpoint.storage.local_file import LocalFile
from distgroups.checkpoint.storage.locations import file_at
from distgroups.checkpoint.stored import tensors as stored_tensors
from distgroups.checkpoint.stored.checkpoint import Checkpoint
from tests.checkpoint.converting.support import assert_as_saved, convert, manifest_in, tensors_in
from tests.checkpoint.test_reading import assert_same_state, requests_of, stepped
from tests.support import models, ranks, splits
from tests.support.jobs import Job
from tests.support.warning_filters import warnings_as


def nested(job):
    model, optimizer = get_state_dict(job.model, job.optimizer)
    return {"app": {"model": model, "optim": optimizer}, "lr": job.scheduler.state_dict(), "step": job.steps}


def as_torchtitan_does(job):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optimizer = get_state_dict(job.model, job.optimizer, options=options)
    return {**model, "optimizer": optimizer, "lr_scheduler": job.scheduler.state_dict(), "step": job.steps}


def with_dcp(root):
    stored_tensors.BLOCK_BYTES = 100  # so that blocks and chunks cross
    setups = [("fsdp2", nested), ("fsdp2_tp", as_torchtitan_does), ("hsdp", nested), ("fsdp1", nested), ("ddp", nested)]
    for backend, state_of in setups:
        job = Job(backend, scheduled=True).train(3)
        dcp.save(state_of(job), checkpoint_id=root / backend)
        converted = convert(root / backend, root / f"{backend} converted")
        if backend != "fsdp1":  # which gives the tie's state under both names
            assert_as_saved(converted, job)
        resumed = Job("zero2", lambda: models.tiny(seed=1), scheduled=True)
        result = dg.load(resumed.plan, resumed.model, converted, resumed.optimizer, scheduler=resumed.scheduler)
        assert result == dg.LoadResult(extra={"step": 3}), backend
        resumed.steps = 3
        assert models.distance(resumed.train(2).weights(), models.reference(scheduled=True)) < 5e-6, backend


@pytest.mark.slow
def test_dcp_from_any_sharding_goes_on_under_zero(tmp_path, cli):
    ranks.run(4, with_dcp, tmp_path)
    part = tmp_path / "fsdp2" / "__2_0.distcp"
    part.write_bytes(part.read_bytes()[:-1])
    assert "__2_0.distcp is truncated" in cli("convert", part.parent, tmp_path / "out")[1]
    (part.parent / ".metadata").unlink()
    assert "lacks .metadata" in cli("convert", part.parent, tmp_path / "out")[1]


def stages_with_dcp(root):
    """DCP keeps only one stage's param_groups."""
    rank = torch.distributed.get_rank()
    torch.manual_seed(rank)
    model = nn.ModuleDict({str(rank): nn.Linear(2, 2)})
    optimizer = torch.optim.AdamW(model.parameters())
    model[str(rank)](torch.ones(2)).square().sum().backward()
    optimizer.step()
    dcp.save(dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=root / "dcp")
    found = tensors_in(convert(root / "dcp", root / "converted"))
    assert torch.equal(found[f"{rank}.weight/exp_avg"], optimizer.state[model[str(rank)].weight]["exp_avg"])
    fresh = torch.optim.AdamW(model.parameters())
    result = dg.load(dg.Catalog.of(model), model, root / "converted", fresh, layout=dg.Layout(stage=rank))
    assert result == dg.LoadResult()
    torch.testing.assert_close(fresh.state_dict(), optimizer.state_dict())


def test_dcp_of_pipeline_stages_keeps_every_stages_state(tmp_path):
    ranks.run(2, stages_with_dcp, tmp_path)


def step(model, optimizer, number):
    model(models.batch(number)).backward()
    optimizer.step()
    optimizer.zero_grad()


OPTIMIZERS = ["Adam", "NAdam", "RAdam", "Adamax", "Adadelta", "RMSprop", "Adagrad", "ASGD", "Rprop", "Adafactor", "SGD"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_of_torchs_optimizers_is_recognised_and_resumes_bit_for_bit(name, tmp_path):
    def build(seed):
        model = models.tiny(seed)
        return model, getattr(torch.optim, name)(model.parameters(), **({"momentum": 0.9} if name == "SGD" else {}))

    model, optimizer = build(0)
    step(model, optimizer, 0)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    other, its_optimizer = build(1)
    converted = convert(tmp_path / "last.pt", tmp_path / "out", model=other, groups=["*"])
    dg.load(dg.Catalog.of(other), other, converted, its_optimizer)
    step(model, optimizer, 1)
    step(other, its_optimizer, 1)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


class Lion(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param]["exp_avg"] = param.grad.clone()


def test_an_unknown_optimizer_must_be_named_and_a_compiled_models_prefixes_go(tmp_path, cli):
    model = models.tiny()
    optimizer = Lion(model.named_parameters("module._orig_mod"))
    step(model, optimizer, 0)
    weights = model.state_dict(prefix="_orig_mod.")
    torch.save({"net": weights, "ema": weights, "opt": optimizer.state_dict()}, source := tmp_path / "last.pt")
    assert (
        "tensors under 'net', 'ema'. Say which is the model with --key" in cli("convert", source, tmp_path / "out")[1]
    )
    with pytest.warns(dg.DistgroupsWarning, match="--optimizer-class"):
        convert(source, tmp_path / "out", key="net", optimizer_keys=["opt"])
    with pytest.raises(dg.CheckpointError, match="unknown class"):
        dg.load(dg.Catalog.of(model), model, tmp_path / "out", Lion(model.parameters()))
    named = (
        "convert",
        source,
        tmp_path / "out",
        "--json",
        "--key=net",
        "--optimizer-key=opt",
        "--optimizer-class=Lion",
    )
    assert cli(*named)[0] == 2
    status, printed = cli(*named, "--overwrite")
    summary = json.loads(printed)
    assert status == 0
    assert summary["left_out"] == ["ema"]
    assert "embed.weight" in summary["weights"]
    dg.load(dg.Catalog.of(model), model, tmp_path / "out", fresh := Lion(model.parameters()))
    torch.testing.assert_close(list(fresh.state.values()), list(optimizer.state.values()))


def test_state_in_lists_resumes_bit_for_bit_unless_it_is_of_all_parameters(tmp_path):
    model, other = models.tiny(), models.tiny(seed=1)
    optimizer = SOAP(model.parameters())
    for number in range(2):
        step(model, optimizer, number)
    assert isinstance(optimizer.state[model.embed.weight]["GG"], list)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    converted = convert(tmp_path / "last.pt", tmp_path / "out", model=other, groups=["*"], optimizer_class="SOAP")
    dg.load(dg.Catalog.of(other), other, converted, fresh := SOAP(other.parameters()))
    for state in optimizer.state.values():  # a checkpoint keeps no strides, and a product's rounding depends on them
        state["Q"] = [matrix.contiguous() if torch.is_tensor(matrix) else matrix for matrix in state["Q"]]
    step(model, optimizer, 2)
    step(other, fresh, 2)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)
    model(models.batch(0)).backward()
    optimizer.step(lambda: 0.0)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match="one state for all parameters"):
        convert(tmp_path / "last.pt", tmp_path / "refused", model=other, groups=["*"])


def stored_in(folder):
    """Each tensor's dtype, shape and values, by our reader: the oldest safetensors cannot read a complex one."""
    with Checkpoint.open(folder, with_optimizer=True) as checkpoint:
        tensors = {**checkpoint.weights.tensors, **checkpoint.optimizer_state.tensors}
        return {key: (tensor.spec, tensor.read().tolist()) for key, tensor in tensors.items()}


def test_a_moment_that_is_called_like_one_of_torchs_counts_is_stored_as_save_stores_it(tmp_path):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.named_parameters())
    for param in model.parameters():
        optimizer.state[param] = {"mu": torch.rand_like(param), "eta": torch.tensor(0.5), "phase": torch.tensor(1j)}
    dg.save(dg.Catalog.of(model), model, saved := tmp_path / "saved", optimizer)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    converted = convert(tmp_path / "last.pt", tmp_path / "out")
    assert manifest_in(converted)["optimizer"]["state"] == manifest_in(saved)["optimizer"]["state"]
    assert stored_in(converted) == stored_in(saved)
    loaded = torch.optim.SGD(model.named_parameters())
    dg.load(dg.Catalog.of(model), model, converted, loaded)
    torch.testing.assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)

    optimizer.state[model.bias][0] = 1.0
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match=r"the key 0 in the state of bias .* --no-optimizer"):
        convert(tmp_path / "last.pt", tmp_path / "refused")


def test_only_the_end_of_a_files_name_says_that_it_is_safetensors(tmp_path):
    weights = nn.Linear(2, 2).state_dict()
    torch.save(weights, source := tmp_path / "from model.safetensors.pt")
    torch.testing.assert_close(tensors_in(convert(source, tmp_path / "out")), dict(weights))
    with pytest.raises(dg.CheckpointError, match="as it is"):
        convert(tmp_path / "out" / "model.safetensors", tmp_path / "again")


def test_groups_whose_shapes_do_not_tell_their_members_are_not_guessed(tmp_path):
    model = models.tiny()
    first = set(model.blocks[0].parameters())
    groups = [[param for param in model.parameters() if (param in first) == wanted] for wanted in (True, False)]
    optimizer = torch.optim.AdamW([{"params": params} for params in groups])
    step(model, optimizer, 0)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    with pytest.raises(dg.CheckpointError, match="do not single out"):
        convert(tmp_path / "last.pt", tmp_path / "out", model=model)
    assert manifest_in(convert(tmp_path / "last.pt", tmp_path / "out", with_optimizer=False))["optimizer"] is None


def test_what_an_optimizer_keeps_besides_is_refused_and_an_option_that_cannot_be_read_is_named(tmp_path, cli):
    model = models.tiny()
    optimizer = torch.optim.AdamW([{"params": model.named_parameters(), "color": Color.RED, "dtype": torch.bfloat16}])
    step(model, optimizer, 0)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict() | {"total": 7}}, tmp_path / "more.pt")
    with pytest.raises(dg.CheckpointError, match="keeps total beside"):
        convert(tmp_path / "more.pt", tmp_path / "out")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    assert "Left out: the option color" in cli("convert", tmp_path / "last.pt", tmp_path / "out")[1]
    fresh = torch.optim.AdamW([{"params": model.parameters(), "dtype": torch.float32}])
    with warnings_as("ignore"):
        dg.load(dg.Catalog.of(model), model, tmp_path / "out", fresh)
    assert fresh.param_groups[0]["dtype"] is torch.bfloat16


def test_extra_state_comes_back(tmp_path):
    saved, model = splits.whole_model(0), splits.whole_model(1)
    torch.save(saved.state_dict(), tmp_path / "weights.pt")
    dg.load(dg.Catalog.of(model), model, convert(tmp_path / "weights.pt", tmp_path / "out"))
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_views_and_every_dtype_are_read_a_block_at_a_time_as_torch_reads_them(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_tensors, "BLOCK_BYTES", 24)
    base = torch.randn(5, 6, 7, generator=torch.Generator().manual_seed(0))
    tensors = [base, base.permute(2, 0, 1), base[1:4, ::2, 3], base[2, 3, 4], base[:0], base[0, :1].expand(3, 7)]
    dtypes = (torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.bool, torch.uint16, torch.int8, torch.complex64)
    tensors += [base.abs().to(dtype).mT for dtype in dtypes] + [nn.Parameter(base)]
    torch.save(tensors, tmp_path / "tensors.pt")
    stored = read_archive(file_at(tmp_path / "tensors.pt"))
    for tensor in stored:  # which compares the CRCs
        tensor.read()
    lengths, view = [], LocalFile.view
    monkeypatch.setattr(LocalFile, "view", lambda *args: lengths.append(args[-1]) or view(*args))
    found = [tensor.read() for tensor in stored]
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert max(lengths) <= 24
    torch.save(tensors[-2].conj(), tmp_path / "conjugate.pt")
    with pytest.raises(dg.CheckpointError, match="resolve_conj"):
        read_archive(file_at(tmp_path / "conjugate.pt"))


class Color(enum.Enum):
    RED = 1


class Marks:
    """Reading it back with pickle would make a file."""

    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        Path(state["path"]).touch()


class Calls(Marks):
    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_file_runs_code(tmp_path, cli):
    marker = str(tmp_path / "marker")
    objects = [Marks(marker), argparse.Namespace(path=Path("a"), color=Color.RED), np.arange(3), collections.deque([1])]
    state = {
        "model": models.tiny().state_dict(),
        "objects": objects,
        "rate": np.float64(0.25),
        "counts": collections.Counter("a"),
    }
    torch.save(state, tmp_path / "objects.pt")
    status, printed = cli("convert", tmp_path / "objects.pt", tmp_path / "out")
    assert status == 0
    assert "Left out: objects, counts" in printed
    assert manifest_in(tmp_path / "out")["extra"] == {"rate": 0.25}

    torch.save(state | {"objects": Calls(marker)}, tmp_path / "call.pt")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp" / ".metadata").write_bytes(pickle.dumps(Calls(marker)))
    for source in ("call.pt", "dcp"):
        status, printed = cli("convert", tmp_path / source, tmp_path / "refused")
        assert status == 2
        assert "it would call posix.mkdir" in printed
    assert not os.path.exists(marker)
    assert not (tmp_path / "refused").exists()
    torch.load(tmp_path / "objects.pt", weights_only=False)
    assert os.path.exists(marker)  # so the file was able to


def test_what_is_no_checkpoint_gets_an_error_and_nothing_is_replaced(tmp_path, cli):
    torch.save(models.tiny().state_dict(), good := tmp_path / "good.pt")
    torch.save([1, 2], tmp_path / "list.pt")
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save({"weight": torch.ones(2), "a.b": torch.ones(2, dtype=torch.complex128)}, tmp_path / "wide.pt")
    (tmp_path / "empty").mkdir()
    sources = {
        "absent": "There is no checkpoint",
        "empty": "It holds nothing",
        "list.pt": "holds no model's tensors",
        "old.pt": "not the zip archive",
        "wide.pt": "safetensors cannot store",
    }
    for source, said in sources.items():
        status, printed = cli("convert", tmp_path / source, tmp_path / "out")
        assert status == 2
        assert said in printed
        assert not (tmp_path / "out").exists()
    torch.save([], tmp_path / "empty" / "theirs.pt")
    assert "holds a checkpoint that would be lost" in cli("convert", good, tmp_path / "empty", "--overwrite")[1]
    assert os.listdir(tmp_path / "empty") == ["theirs.pt"]


def test_a_file_with_a_flipped_bit_is_refused_or_gives_what_the_sound_one_does(tmp_path):
    def converted(name):
        folder = convert(tmp_path / name, f"memory://damaged/{tmp_path.name}/{name}")
        with Checkpoint.open(folder, with_optimizer=True) as checkpoint:
            return checkpoint.manifest.model_dump(exclude={"id", "files"})  # it has a digest of each tensor

    model = nn.Linear(32, 2)
    optimizer = torch.optim.AdamW(model.named_parameters())
    model(torch.ones(32)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "good.pt")
    content, expected = (tmp_path / "good.pt").read_bytes(), converted("good.pt")
    outcomes = collections.Counter()
    for place in range(0, len(content), 41):
        (tmp_path / f"{place}.pt").write_bytes(content[:place] + bytes([content[place] ^ 0x10]) + content[place + 1 :])
        try:
            found = converted(f"{place}.pt")
        except dg.CheckpointError as error:
            outcomes["tensor" if "a tensor in it" in str(error) else "other"] += 1
        else:
            assert found == expected, place
            outcomes["accepted"] += 1
    assert outcomes["tensor"] >= 3 * model.weight.nbytes // 41
    assert min(outcomes["other"], outcomes["accepted"]) > 10


def test_at_a_url_the_requests_do_not_grow_with_the_number_of_tensors(tmp_path):
    saved, fresh = stepped(0), stepped(1)
    _, model, optimizer = saved
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    assert len(zipfile.ZipFile(tmp_path / "last.pt").infolist()) > 160  # a weight, two moments and a step for each
    source = f"store://{tmp_path}/last.pt"
    requests, nbytes = requests_of(lambda: convert(source, tmp_path / "out", model=fresh[1], groups=["*"]))
    assert len(requests) <= 20, collections.Counter(requests)
    assert nbytes < 2.1 * (tmp_path / "last.pt").stat().st_size
    dg.load(fresh[0], fresh[1], tmp_path / "out", fresh[2])
    assert_same_state(fresh, saved)


def test_at_a_url_large_tensors_are_not_read_to_get_at_their_headers_and_a_small_one_is_checked(tmp_path):
    weights = {str(number): torch.full((400_000,), float(number)) for number in range(3)} | {"small": torch.tensor(7.0)}
    torch.save(weights, file := tmp_path / "weights.pt")
    _, nbytes = requests_of(lambda: read_archive(file_at(f"store://{file}")))
    assert nbytes < 50_000
    torch.testing.assert_close(tensors_in(convert(f"store://{file}", tmp_path / "out")), weights, rtol=0, atol=0)
    seven, eight = torch.tensor([7.0, 8.0]).numpy()
    file.write_bytes(file.read_bytes().replace(seven.tobytes(), eight.tobytes(), 1))
    with pytest.raises(dg.CheckpointError, match="does not match its CRC"):
        convert(f"store://{file}", tmp_path / "damaged")


def test_a_file_that_torch_wrote_without_crcs_is_read(tmp_path):
    weights = nn.Linear(2, 2).state_dict()
    with serialization_config.patch({"save.compute_crc32": False}):
        torch.save(weights, tmp_path / "weights.pt")
    assert {info.CRC for info in zipfile.ZipFile(tmp_path / "weights.pt").infolist()} == {0}
    torch.testing.assert_close(tensors_in(convert(tmp_path / "weights.pt", tmp_path / "out")), dict(weights))


def test_a_flipped_bit_in_a_chunk_of_dcp_is_refused(tmp_path):
    with warnings_as("ignore"):
        dcp.save({"weight": torch.full((4,), 7.0)}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    seven, eight = torch.tensor([7.0, 8.0]).numpy()
    file = tmp_path / "dcp" / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(seven.tobytes(), eight.tobytes(), 1))
    with pytest.raises(dg.CheckpointError, match="does not match its CRC"):
        convert(tmp_path / "dcp", tmp_path / "out")


def test_progress_is_shown(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_SECONDS", 0)
    torch.save(models.tiny().state_dict(), tmp_path / "weights.pt")
    printed = cli("convert", tmp_path / "weights.pt", tmp_path / "out")[1]
    assert re.search(r"writing .*out: \d+% of 5.\d kB", printed)
    assert "checking" in printed


def test_an_opened_file_loads_without_being_converted(tmp_path):
    model, other = models.tiny(), models.tiny(seed=1)
    optimizer, fresh = models.adamw(model.named_parameters()), models.adamw(other.parameters())
    step(model, optimizer, 0)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt")
    alone = open_ranks("load", None, None)
    with contextlib.ExitStack() as open_files:
        checkpoint = open_foreign(tmp_path / "last.pt", Request(), open_files)
        target = Target(dg.Catalog.of(other), other, fresh)
        load.apply_load(load.check_load(target, checkpoint, dg.Layout(), alone), alone)
    step(model, optimizer, 1)
    step(other, fresh, 1)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
