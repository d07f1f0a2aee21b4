"""`watch` sees one optimizer, and none of those that a `WholeTensorOptimizer` makes for its tensors."""

import pytest
import torch

import distgroups as dg
from tests.integrations.test_accelerate import SETUPS, assert_engaged
from tests.support import matrices, models, ranks, trainers
from tests.watching import faulty, harness
from tests.watching.harness import STEPS, Run, own_batch, watched

pytestmark = pytest.mark.slow
MAKERS = {"muon": torch.optim.Muon, "adamw": torch.optim.AdamW}
ADAFACTOR = dict.fromkeys(MAKERS, torch.optim.Adafactor)


def whole_run(backend, model=None, makers=MAKERS, **defaults):
    model = models.tiny() if model is None else model
    plan = models.plan_of(model, dg.recipes.muon(), **defaults)

    def build(wrapped):
        return dg.WholeTensorOptimizer(plan, wrapped, makers)  # cause: update-lost

    return Run(backend, model, build)


def trains_with_a_schedule(backend):
    run = whole_run(backend)
    scheduler = models.schedule(run.optimizer)
    for step in range(STEPS + 2):
        run.train([own_batch(step)])
        scheduler.step()


def steps_every_tensor_whole(backend):
    whole_run(backend, makers=ADAFACTOR).train()


def resumes_by_name(backend):
    saved, run = whole_run(backend), whole_run(backend)
    saved_scheduler, scheduler = models.schedule(saved.optimizer), models.schedule(run.optimizer)
    saved.train([own_batch(0)])
    saved_scheduler.load_state_dict(saved_scheduler.state_dict() | {"last_epoch": 40})
    saved_scheduler.step()
    plan = matrices.plan_of(models.tiny())
    with faulty.shared_folder() as folder:
        dg.save(plan, saved.model, folder, saved.optimizer, scheduler=saved_scheduler)
        dg.load(plan, run.model, folder, run.optimizer, scheduler=scheduler)
    run.train([own_batch(1)])


def is_held_to_its_own_plan(backend):
    dg.watch(matrices.plan_of(models.tiny()))
    whole_run(backend).train([own_batch(0), own_batch(1)])


def outlives_its_schedule(backend):
    run = whole_run(backend)
    scheduler = torch.optim.lr_scheduler.LinearLR(run.optimizer, 1.0, 0.0, total_iters=2)  # cause: lr-zero
    for step in range(8):
        run.train([own_batch(step)])
        scheduler.step()


def resumes_only_the_scheduler(backend):
    run = whole_run(backend)
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1000)  # cause: resume-incomplete
    scheduler.load_state_dict({"last_epoch": 500})
    run.train([own_batch(0)])


def never_clears(backend):
    run = whole_run(backend)
    for step in range(4):
        run.backward(run.model(own_batch(step)))
        run.optimizer.step()  # cause: gradients-reused


def trains_in_pure_bf16(backend):
    makers = MAKERS | {"adamw": lambda groups: torch.optim.AdamW(groups, eps=1e-12)}
    run = whole_run(backend, faulty.bf16_with_small_weights(), makers, lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer, lambda step: (step + 1) / 1000)
    for step in range(STEPS):
        run.train([own_batch(step)])
        scheduler.step()


SOUND = {
    script: []
    for script in (trains_with_a_schedule, steps_every_tensor_whole, resumes_by_name, is_held_to_its_own_plan)
}
FAULTY = {outlives_its_schedule: ["lr-zero"], resumes_only_the_scheduler: ["resume-incomplete"]}
FAULTY_WITHOUT_ZERO = {never_clears: ["gradients-reused"], trains_in_pure_bf16: ["update-lost"]}


@pytest.mark.parametrize("backend", ["ddp", "fsdp1", "fsdp2", "zero0", "zero2", "zero3"])
def test_a_sound_script_gets_no_finding_and_a_fault_is_named_with_its_line(backend):
    expected = SOUND | FAULTY | ({} if backend.startswith("zero") else FAULTY_WITHOUT_ZERO)
    for script, report in harness.reports(list(expected), backend, world=2).items():
        assert [finding.code for finding in report.findings] == expected[script], f"{script.__name__}:\n{report}"
        assert all(finding.code in harness.cause_of(finding) for finding in report.findings), report
        assert not [what for what in report.skipped if "optimizers" in what], report


def with_prepare(backend, schedule):
    accelerator = dg.create_accelerator()
    model = models.tiny()
    model, optimizers, schedulers = dg.prepare(accelerator, model, matrices.plan_of(model), MAKERS, schedule)
    assert_engaged(model, backend)
    for step in range(STEPS):
        accelerator.backward(model(own_batch(step)))
        for stepped in [*optimizers.values(), *schedulers.values()]:
            stepped.step()
        for optimizer in optimizers.values():
            optimizer.zero_grad()


def too_short(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=2)


def prepared_and_watched(backend):
    found = []
    for schedule in (models.schedule, too_short):
        trainers.AcceleratorState._reset_state(reset_partial_state=True)
        report, printed = watched(with_prepare, backend, schedule)
        found.append([(finding.code, finding.severity) for finding in report.findings])
    return found, printed


@pytest.mark.parametrize(("backend", "severity"), [("fsdp1", "warning"), ("zero0", "error"), ("zero3", "error")])
def test_under_prepare_with_an_optimizer_and_a_scheduler_for_each_label(backend, severity):
    """One of two optimizers may be paused on purpose. Under DeepSpeed they are one."""
    (found, printed), _ = ranks.run(2, prepared_and_watched, backend, env=SETUPS[backend], store="tcp")
    assert found == [[], [("lr-zero", severity)]]
    assert f"{STEPS} steps of WholeTensorOptimizer" in printed, printed
    assert "Muon" not in printed, printed
