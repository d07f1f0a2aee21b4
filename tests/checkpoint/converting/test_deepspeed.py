"""Folders that DeepSpeed's `save_checkpoint` wrote on real ranks."""

import argparse
import functools
import shutil

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam

import distgroups as dg
from tests.checkpoint.converting import support
from tests.checkpoint.converting.support import assert_as_saved, convert, manifest_in, tensors_in
from tests.support import deepspeed_splits, jobs, models, ranks
from tests.support.deepspeed_splits import ExpertJob, PipelineJob
from tests.support.jobs import Job

pytestmark = pytest.mark.slow

FP16 = jobs.zero_config(2) | {"fp16": {"enabled": True, "initial_scale_power": 5}}
SETUPS = {
    "zero0": {},
    "zero0 bf16": {"bf16": True},
    "zero0 flat masters": {"bf16": True},
    "zero1": {},
    "zero1 frozen": {"make": models.frozen},
    "zero1_fp32_grads": {"bf16": True},
    "zero2_robin": {},
    "zero2 bf16": {"bf16": True},
    "zero2 fp16": {"config": FP16},
    "zero2 aligned": {"config": jobs.zero_config(2, bf16=True, parameter_alignment=True)},
    "zero2_offload": {},
    "zero3": {},
    "zero3_subgroups": {"bf16": True},
    "zero_init frozen": {"make": models.frozen, "bf16": True},
}


def each_setup(root):
    optimizer_classes = set()
    for setup, options in SETUPS.items():
        # Stage 0 keeps flat masters only for DeepSpeed's FusedAdam, which has to be compiled. AdamW passes for it.
        deepspeed.runtime.engine.FusedAdam = torch.optim.AdamW if "flat masters" in setup else FusedAdam
        job = Job(setup.split()[0], **options).train(2)
        optimizer_classes.add(type(job.optimizer).__name__)
        job.model.save_checkpoint(root / setup, client_state={"epoch": 7, "args": argparse.Namespace(lr=1)})
        converted = convert(root / setup, root / f"{setup} converted")
        assert_as_saved(converted, job)
        resumed = Job(setup.split()[0], **options)
        result = dg.load(resumed.plan, resumed.model, converted, resumed.optimizer)
        assert (result.fresh, result.dropped, result.options) == ((), (), ()), setup
        assert result.extra == {"step": 2, "epoch": 7, "deepspeed": result.extra["deepspeed"]}
        resumed.steps = 2
        assert models.distance(resumed.train(1).weights(), job.train(1).weights()) == 0, setup
    return optimizer_classes


def test_every_stage_gives_what_save_gives_and_resumes_bit_for_bit(tmp_path):
    classes = ranks.same(ranks.run(3, each_setup, tmp_path, timeout=200))
    assert {"AdamW", "FP16_Optimizer", "FP16_UnfusedOptimizer", "BF16_Optimizer"} <= classes
    assert manifest_in(tmp_path / "zero2 fp16 converted")["extra"]["deepspeed"]["cur_scale"] == 32


def by_hand(plan, model):
    return models.groups_by_hand(model)


class Quantized(torch.optim.SGD):
    """It has a scale for each block of elements, as 8-bit optimizers do."""

    def step(self):
        for param in (param for param_group in self.param_groups for param in param_group["params"]):
            self.state[param]["absmax"] = torch.ones(2)
        super().step()


def write_unnamed(root):
    """As a job that has never heard of distgroups does."""
    for backend in ("zero0", "zero2", "zero3"):
        job = Job(backend, groups=by_hand, scheduled=True)
        job.model.save_checkpoint(root / backend, tag="start")
        job.train(3)
        job.model.lr_scheduler = job.scheduler
        job.model.save_checkpoint(root / backend)
    job = Job("zero2", groups=by_hand, config=jobs.zero_config(2, elastic_checkpoint=True), scheduled=True).train(3)
    job.model.lr_scheduler = job.scheduler
    job.model.save_checkpoint(root / "elastic")
    job = Job("zero3", models.frozen, optimizer=Quantized).train(1)
    job.model.save_checkpoint(root / "partly frozen", exclude_frozen_parameters=True)
    return job.weights()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed")
    return root, ranks.run(3, write_unnamed, root)[0]


def finish_under_fsdp2(folders):
    found = []
    for folder in folders:
        job = Job("fsdp2", functools.partial(models.tiny, seed=1), scheduled=True)
        job.steps = dg.load(job.plan, job.model, folder, job.optimizer, scheduler=job.scheduler).extra["step"]
        found.append(job.train(2).weights())
    return found


def test_the_command_takes_three_ranks_of_zero_to_two_of_fsdp2(written, tmp_path, cli):
    root, _ = written
    status, printed = cli("convert", root / "zero0", tmp_path / "zero0")
    assert status == 2
    assert "only by position. Pass --model" in printed
    assert not (tmp_path / "zero0").exists()
    with_model = ("convert", root / "zero0", tmp_path / "zero0", "--model")
    status, printed = cli(*with_model, f"{support.__name__}:other_task")
    assert status == 2
    assert "do not single out" in printed
    assert "pass --group '*'" in cli(*with_model, f"{support.__name__}:tiny_task")[1]
    assert cli(*with_model, f"{support.__name__}:tiny_task", "--group", "*")[0] == 0
    assert cli("convert", root / "zero2" / "global_step3", tmp_path / "zero2")[0] == 0
    assert cli("convert", root / "elastic", tmp_path / "elastic")[0] == 0
    status, printed = cli("convert", root / "zero3", tmp_path / "zero3")
    assert status == 0
    assert "DeepSpeed at stage 3 on 3 ranks" in printed
    assert "AdamW, 18 parameters in 3 groups" in printed
    assert cli("digest", tmp_path / "zero3", "--version", 2)[0] == 0
    for weights in ranks.run(2, finish_under_fsdp2, sorted(tmp_path.iterdir()))[0]:
        assert models.distance(weights, models.reference(scheduled=True)) < 5e-6


@pytest.mark.parametrize("backend", ["zero2", "zero3"])
def test_a_tag_from_before_the_first_step_has_the_initial_weights(backend, written, tmp_path):
    found = tensors_in(convert(written[0] / backend / "start", tmp_path))
    initial = dict(models.tiny().named_parameters())
    torch.testing.assert_close({name: found[name] for name in initial}, initial, rtol=0, atol=0)
    assert "head.weight" not in found


def test_a_moment_that_is_called_like_one_of_torchs_counts_is_cut_up_as_any_other(written, tmp_path):
    source = shutil.copytree(written[0] / "zero3", tmp_path / "source")
    for file in source.glob("global_step3/*_optim_states.pt"):
        saved = torch.load(file, weights_only=False)
        for state in saved["optimizer_state_dict"]["optimizer_state_dict"]["state"].values():
            state["mu"] = state["exp_avg"]
        torch.save(saved, file)
    found = tensors_in(convert(source, tmp_path / "out"))
    assert torch.equal(found["embed.weight/mu"], found["embed.weight/exp_avg"])


def test_without_its_frozen_weights_or_its_quantized_state_it_loads_onto_the_base_model(written, tmp_path):
    root, trained = written
    with pytest.raises(dg.CheckpointError, match=r"partition of absmax .* --no-optimizer"):
        convert(root / "partly frozen", tmp_path)
    convert(root / "partly frozen", tmp_path, with_optimizer=False)
    model = models.frozen()
    dg.load(dg.Catalog.of(model), model, tmp_path)
    torch.testing.assert_close(dict(model.named_parameters()), trained, rtol=0, atol=0)
    model.requires_grad_(True)
    with pytest.raises(dg.CheckpointError, match=r"blocks.0.gain"):
        dg.load(dg.Catalog.of(model), model, tmp_path)


def test_a_folder_that_is_not_whole_is_refused_and_load_points_to_convert(written, tmp_path, cli):
    model = models.tiny()
    with pytest.raises(dg.CheckpointError, match=f"distgroups convert {written[0] / 'zero3'} NEW_FOLDER"):
        dg.load(dg.Catalog.of(model), model, written[0] / "zero3")
    source = shutil.copytree(written[0] / "zero3", tmp_path / "source")
    file = source / "global_step3" / "zero_pp_rank_2_mp_rank_00_optim_states.pt"
    faults = {
        "is truncated": lambda: file.write_bytes(file.read_bytes()[:-100]),
        "are of different steps": lambda: shutil.copy(source / "start" / file.name, file),
        "lacks a file of rank 2": file.unlink,
        "Pass one tag's folder": (source / "latest").unlink,
    }
    for said, fault in faults.items():
        fault()
        status, printed = cli("convert", source, tmp_path / "out")
        assert status == 2
        assert said in printed
        assert not (tmp_path / "out").exists()


def split_jobs(make, setups, later, root):
    distances = []
    for number, (size, stage, bf16) in enumerate(setups):
        job = make(size, stage, bf16=bf16).train(range(2))
        job.model.save_checkpoint(root / str(number))
        converted = convert(root / str(number), root / f"{number} converted")
        assert_as_saved(converted, job)
        if not bf16:
            unbroken = deepspeed_splits.of_all_ranks(job.train([2]).weights())
            job = make(*later, seed=1)
            dg.load(job.plan, job.model, converted, job.optimizer)
            distances.append(models.distance(deepspeed_splits.of_all_ranks(job.train([2]).weights()), unbroken))
    return max(distances)


@pytest.mark.parametrize(
    ("make", "setups", "later"),
    [
        (ExpertJob, [(2, 0, False), (2, 2, False), (4, 1, True)], (4, 2)),
        (PipelineJob, [(2, 0, False), (2, 1, False), (2, 1, True)], (4, 0)),
    ],
)
def test_experts_and_pipeline_stages_get_their_global_names(make, setups, later, tmp_path):
    assert ranks.same(ranks.run(4, split_jobs, make, setups, later, tmp_path)) < 5e-6


def data_first(root):
    zero_config = jobs.zero_config
    jobs.zero_config = lambda *args: zero_config(*args) | {"use_data_before_expert_parallelism": True}
    job = ExpertJob(2, 2).train(range(2))
    assert dist.get_rank(job.module.moe.deepspeed_moe.ep_group) == dist.get_rank() // 2
    job.model.save_checkpoint(root / "source")
    assert_as_saved(convert(root / "source", root / "converted"), job)


def test_experts_whose_copies_are_on_neighbouring_ranks(tmp_path):
    ranks.run(4, data_first, tmp_path)


def bf16_pipeline(folder):
    job = PipelineJob(2, 0, bf16=True).train([0])
    job.model.save_checkpoint(folder)
    return deepspeed_splits.of_all_ranks(job.weights())


def test_of_a_bf16_pipeline_without_zero_only_the_weights_are_whole(tmp_path):
    weights = ranks.run(4, bf16_pipeline, tmp_path / "source")[0]
    with pytest.raises(dg.CheckpointError, match="only the first rank's share"):
        convert(tmp_path / "source", tmp_path / "out")
    weights["0.weight"] = weights.pop("tied_modules.embed.weight")  # only an optimizer has its name
    found = tensors_in(convert(tmp_path / "source", tmp_path / "out", with_optimizer=False))
    torch.testing.assert_close(found, weights, rtol=0, atol=0)
