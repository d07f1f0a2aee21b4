"""Sound scripts of many shapes pass, or are told truly why they cannot be compared."""

import itertools
import shutil
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, IterableDataset

from distgroups.base.text import byte_size
from tests.comparing import scripts
from tests.comparing.harness import EVEN, Model, Run, codes_of, compared, loader, pad
from tests.comparing.test_modes import Augmented
from tests.watching.harness import adamw

pytestmark = pytest.mark.slow


def random_transforms_in_workers():
    Run("ddp").train(loader(Augmented(), num_workers=1, multiprocessing_context="fork"))


class OwnRows(IterableDataset):
    def __iter__(self):
        return iter(EVEN[dist.get_rank() :: dist.get_world_size()])


def a_stream_that_is_cut_by_rank_and_a_model_without_a_seed():
    model = Model(torch.seed() % 1000)
    Run("fsdp2", model).train(DataLoader(OwnRows(), 4, collate_fn=pad))


def peeks_counts_and_evaluates():
    run, batches, held_out = Run("ddp"), loader(EVEN[:16]), loader(EVEN[16:24])
    next(iter(batches))
    mean = sum(batch["input_ids"].float().mean() for batch in loader(EVEN, 96, sampler=range(96)))
    for epoch in range(2):
        batches.sampler.set_epoch(epoch)
        for batch in batches:
            run.train([batch], loss=lambda losses: losses.mean() / mean)
            for other in held_out:
                with torch.no_grad():
                    run.model(other)


def scales_its_rate_and_its_accumulation_by_the_ranks():
    accumulation, batches = 4 // dist.get_world_size(), loader(batch_size=2)
    run = Run("ddp", optimizer=lambda model: adamw(model, lr=1e-2 * dist.get_world_size()))
    scheduler = CosineAnnealingLR(run.optimizer, len(batches) // accumulation)
    for number, batch in enumerate(batches, start=1):
        run.backward(run.model(batch).mean() / accumulation)
        if number % accumulation == 0:
            run.step()
            scheduler.step()


def two_optimizers_and_a_script_that_ends_early():
    model = torch.nn.parallel.DistributedDataParallel(Model())
    blocks = list(model.module.blocks.parameters())
    others = [param for param in model.parameters() if not any(param is one for one in blocks)]
    optimizers = [torch.optim.SGD(blocks, 0.1, momentum=0.9), ZeroRedundancyOptimizer(others, torch.optim.Adam)]
    for batch in itertools.islice(loader(), 2):
        model(batch).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def a_loss_scaler_that_overflows_at_first():
    run, scaler = Run("ddp"), torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)
    for batch in loader():
        scaler.scale(run.model(batch).mean() * 2**8).backward()
        scaler.unscale_(run.optimizer)
        clip_grad_norm_(run.model.parameters(), 1.0)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()


def tensor_parallel_ranks_that_share_their_batch():
    run = Run("tp" if dist.get_world_size() > 1 else "ddp")
    run.train(loader(sampler=range(96)))


def bf16_with_master_weights_and_clipping():
    Run("zero2", config={"bf16": {"enabled": True}, "gradient_clipping": 0.1}).train()


def muon_on_shards():
    def muon(model):
        return torch.optim.Muon(param for param in model.blocks.parameters() if param.ndim == 2)

    Run("fsdp2", optimizer=muon).train()


def compiled():
    run = Run("ddp", scripts.Towers())
    run.model = torch.compile(run.model, backend="eager")
    run.train(loss=lambda outputs: (outputs[0] * outputs[1]).mean())


def on_a_hybrid_mesh_where_there_are_ranks_for_it():
    Run("hsdp" if dist.get_world_size() > 1 else "fsdp2").train()


@pytest.mark.parametrize(
    "script",
    [
        random_transforms_in_workers,
        a_stream_that_is_cut_by_rank_and_a_model_without_a_seed,
        peeks_counts_and_evaluates,
        scales_its_rate_and_its_accumulation_by_the_ranks,
        two_optimizers_and_a_script_that_ends_early,
        a_loss_scaler_that_overflows_at_first,
        tensor_parallel_ranks_that_share_their_batch,
        bf16_with_master_weights_and_clipping,
        muon_on_shards,
        compiled,
        on_a_hybrid_mesh_where_there_are_ranks_for_it,
    ],
)
def test_a_sound_script_passes(script):
    verdict = compared(script, world=4 if "hybrid" in script.__name__ else 2)
    assert codes_of(verdict) == [], str(verdict)
    assert ("Not seen: steps after 2" in str(verdict)) == ("ends_early" in script.__name__)
    assert verdict.gradient_distance < (0.05 if "bf16" in script.__name__ else 1e-5)


def has_no_loader():
    Run("ddp").train(pad(rows) for rows in EVEN.chunk(8))


def draws_noise():
    Run("ddp").train(loss=lambda losses: (losses * torch.rand_like(losses)).mean())


def draws_noise_from_its_own_generator():
    generator = torch.Generator().manual_seed(dist.get_rank())
    Run("ddp").train(loss=lambda losses: (losses * torch.rand(losses.shape, generator=generator)).mean())


def masks_as_it_collates():
    Run("ddp").train(loader(collate_fn=lambda rows: pad(row * torch.randint(2, row.shape) for row in rows)))


def fetches_ahead():
    Run("ddp").train(batch for batch, _ in itertools.pairwise(loader()))


def reads_two_loaders():
    Run("ddp").train(batch for batch, _ in zip(loader(), loader(EVEN[:48]), strict=False))


def slices_a_batch_for_two_ranks():
    Run("ddp").train(pad(rows.chunk(2)[dist.get_rank()]) for rows in DataLoader(EVEN, 8))


def cuts_a_batch_into_two_micro_batches():
    run = Run("ddp")
    for rows in loader(collate_fn=torch.stack):
        for part in rows.split(2):
            run.backward(run.model(pad(part)).mean() / 2)
        run.step()


def resumes_at_the_end_of_an_epoch():
    batches = loader()
    Run("ddp").train(itertools.chain(itertools.islice(batches, 12, None), batches))


def needs_a_mesh():
    Run("tp").train(loader(sampler=range(96)))


def has_no_gradient():
    Run("ddp").train(loss=lambda losses: 0 * losses.mean())


def does_not_fit():
    Run("ddp").train(loss=lambda losses: losses.mean() + torch.empty(2**60 if len(losses) > 24 else 0).sum())


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (has_no_loader, "do not come from a torch DataLoader"),
        (draws_noise, "the step draws random numbers (torch)"),
        (draws_noise_from_its_own_generator, "own torch.Generator"),
        (masks_as_it_collates, "collate_fn gives another batch each time"),
        (fetches_ahead, "Step 1 took 2 batches and made 1 backward passes"),
        (reads_two_loaders, "one step does not show"),
        (slices_a_batch_for_two_ranks, "ranks take their own parts of one batch"),
        (cuts_a_batch_into_two_micro_batches, "cuts a batch into micro-batches itself"),
        (needs_a_mesh, "as a mesh does, pass --against"),
        (has_no_gradient, "All gradients are zero"),
        (does_not_fit, "the merged batch must fit"),
    ],
)
def test_what_cannot_be_compared_is_told_why(script, reason):
    verdict = compared(script, steps=1)
    assert codes_of(verdict) == ["not-compared"], str(verdict)
    assert reason in str(verdict)


def drops_its_second_batch():
    run = Run("ddp")
    for number, batch in enumerate(loader(), start=1):
        run.backward(run.model(batch).mean())
        run.optimizer.zero_grad() if number == 2 else run.step()


def changes_its_optimizer():
    run = Run("ddp")
    run.train(after_step=lambda: setattr(run, "optimizer", adamw(run.model)))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (drops_its_second_batch, "dropped some on purpose"),
        (changes_its_optimizer, "--steps 1"),
        (reads_two_loaders, "several DataLoaders"),
        (resumes_at_the_end_of_an_epoch, "a batch that the job passed over"),
    ],
)
def test_what_shows_only_in_a_second_step_is_told_why(script, reason):
    verdict = compared(script, steps=2)
    assert codes_of(verdict) == ["not-compared"], str(verdict)
    assert reason in str(verdict)


def on_a_small_disk(free):
    shutil.disk_usage = lambda path: types.SimpleNamespace(free=free)
    Run("ddp").train()


def test_weights_that_the_disk_cannot_hold_are_refused_at_the_first_step():
    size = sum(param.nbytes for param in Model().parameters())
    verdict = compared(on_a_small_disk, 2.5 * size, world=1)
    assert codes_of(verdict) == ["not-compared"], str(verdict)
    assert f"need {byte_size(3 * size)} of scratch" in str(verdict)
    assert "pass --steps 2" in str(verdict)


def test_an_ignored_code_passes_and_says_what_that_leaves_unseen():
    verdict = compared(scripts.a_mean_of_the_ranks_means, "ddp", True, steps=1, ignored=["samples-reweighted"])
    assert verdict.report.ok
    assert "Not seen: the rest of a step that has samples-reweighted" in str(verdict)
