"""Device mistakes that a CPU can show: with a fake CUDA card, or with the meta device as the default."""

import math
import mmap
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distgroups as dg
from distgroups.backends.hooks.surroundings import process_group_of
from distgroups.checkpoint.running.host_buffer import HostBuffer
from distgroups.sharding.all_to_all import AllToAll
from scripts.gpu_checks import digests, training
from scripts.gpu_checks.rank import Place
from tests.support import jobs, models, ranks
from tests.support.devices import CARD, fake_card
from tests.support.runs import Holder

HOST = torch.device("cpu")


@pytest.fixture
def card():
    with fake_card() as card:
        yield card


def test_the_fake_card_refuses_what_a_real_one_does(card):
    there, here = torch.ones(3, device=CARD), torch.ones(3)
    assert (there * torch.tensor(2.0))[1:].device == CARD
    assert there.cpu().device == HOST
    mistakes = [
        lambda: there + here,
        lambda: torch.tensor(0.0).add_(there.sum()),
        lambda: there.numpy(),
        lambda: here.to("cuda"),
        lambda: dist.all_reduce(here),
    ]
    for mistake in mistakes:
        with pytest.raises(AssertionError):
            mistake()


def round_trip_on_card(folder, options):
    with fake_card() as card:
        training.against_one_process(Place(CARD, folder), wrapper="ddp", **options)
    return card.largest_collective


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"optimizer": "fused"}, {"optimizer": "whole"}, {"optimizer": "whole", "is_default_device": True}],
    ids=str,
)
def test_a_job_on_a_card_is_watched_saved_and_resumed_as_one_process_trains(options, tmp_path):
    assert ranks.same(ranks.run(2, round_trip_on_card, tmp_path, options)) > 0


def test_checksums_on_a_card_follow_the_specification(card, tmp_path):
    assert digests.against_specification(Place(CARD, tmp_path)).startswith("21 dtypes")


def objects_through_the_card():
    with fake_card() as card:
        gathered = AllToAll(None, 1024, CARD).gather_objects(torch.full((1000,), float(dist.get_rank())), receiver=1)
        return [(tensor.device, int(tensor.sum())) for tensor in gathered], card.largest_collective


def test_objects_are_gathered_through_the_ranks_own_card_a_bucket_at_a_time():
    gathered, largest = zip(*ranks.run(3, objects_through_the_card), strict=True)
    assert gathered == ([], [(HOST, 0), (HOST, 1000), (HOST, 2000)], [])
    assert max(largest) <= 1024


def calls_with_meta_as_default(backend, folder):
    saving, loading, resuming = jobs.Job(backend).train(2), jobs.Job(backend), jobs.Job(backend)
    with torch.device("meta"):
        assert dg.verify(saving.plan, saving.model, saving.optimizer).findings == ()
        assert all(value > 0 for value in dg.group_stats(saving.plan, saving.model).values())
        dg.save(saving.plan, saving.model, folder / "saved", saving.optimizer)
        dg.load(loading.plan, loading.model, folder / "saved", loading.optimizer)
        with dg.Checkpoints(folder / "run", loading.plan, loading.model, loading.optimizer) as run:
            run.save(2)
        with dg.Checkpoints(folder / "run", resuming.plan, resuming.model, resuming.optimizer) as run:
            resuming.steps = run.resume()
    return resuming.train(3).weights()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp1", "fsdp2", "zero3_offload"])
def test_no_tensor_is_left_to_the_default_device(backend, tmp_path):
    weights, _ = ranks.run(2, calls_with_meta_as_default, backend, tmp_path)
    assert models.distance(weights, models.reference()) < 1e-5


class NormKeeper(torch.optim.Optimizer):
    """It keeps one number for each tensor on that tensor's device, as LAMB and NovoGrad do."""

    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for param in self.param_groups[0]["params"]:
            self.state[param].setdefault("norms", param.new_zeros(())).add_(param.grad.norm())


@pytest.mark.parametrize(
    "make",
    [
        NormKeeper,
        torch.optim.NAdam,
        torch.optim.AdamW,
        lambda params: torch.optim.AdamW(params, fused=True),
    ],
)
def test_optimizer_state_comes_back_on_the_devices_that_it_was_on(make, card, tmp_path):
    def devices(optimizer):
        return {field: value.device for field, value in optimizer.state[model.weight].items()}

    model = nn.Linear(3, 2).to(CARD)
    saved, loaded = make(model.parameters()), make(model.parameters())
    model(torch.ones(3, device=CARD)).sum().backward()
    saved.step()
    dg.save(dg.Catalog.of(model), model, tmp_path, saved)
    dg.load(dg.Catalog.of(model), model, tmp_path, loaded)
    assert devices(loaded) == devices(saved)


class WithExtraState(nn.Linear):
    def __init__(self, value):
        super().__init__(2, 2, device=CARD)
        self.extra = {"there": torch.full((2,), value, device=CARD), "here": torch.full((2,), value)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_comes_back_on_the_devices_that_the_module_has_it_on(card, tmp_path):
    saved, loaded = WithExtraState(1.0), WithExtraState(2.0)
    dg.save(dg.Catalog.of(saved), saved, tmp_path)
    dg.load(dg.Catalog.of(loaded), loaded, tmp_path)
    found = {key: (tensor.device, tensor.tolist()) for key, tensor in loaded.extra.items()}
    assert found == {"there": (CARD, [1, 1]), "here": (HOST, [1, 1])}


def test_a_runs_objects_come_back_on_their_devices(card, tmp_path):
    model, holder = nn.Linear(2, 2).to(CARD), Holder([torch.ones(2, device=CARD), torch.ones(2)])
    with dg.Checkpoints(tmp_path, dg.Catalog.of(model), model, state={"holder": holder}) as run:
        run.save(1)
        holder.value = None
        run.resume()
    assert [(tensor.device, tensor.tolist()) for tensor in holder.value] == [(CARD, [1, 1]), (HOST, [1, 1])]


def test_the_host_buffer_pins_pages_of_its_own_from_the_tensors_card(card):
    buffer = HostBuffer()
    (copy,) = buffer.copy([torch.arange(5.0, device=CARD)])
    assert copy.tolist() == [0, 1, 2, 3, 4]
    assert list(card.pinned) == [copy.data_ptr()]
    assert copy.data_ptr() % mmap.PAGESIZE == 0
    buffer.release()
    assert card.pinned == {}


def test_a_save_goes_on_with_one_warning_where_memory_cannot_be_pinned(card):
    card.can_pin = False
    buffer = HostBuffer()
    with pytest.warns(dg.DistgroupsWarning, match="pin") as caught:
        for length in (3, 2):
            (copy,) = buffer.copy([torch.arange(length, device=CARD)])
            assert copy.tolist() == list(range(length))
    buffer.release()
    assert len(caught) == 1


def test_a_load_waits_for_the_device_before_it_writes_offloaded_weights():
    """FSDP2 queues their copies to the device, so a forward pass may not have read them yet."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    read_by_device = []
    cuda = {"is_initialized": lambda: True, "synchronize": lambda device: read_by_device.append(model.weight.item())}
    with mock.patch.multiple(torch.cuda, **cuda):
        dg.update(dg.Catalog.of(model), model, {"weight": torch.zeros(1, 1)})
    assert read_by_device == [1]
    assert model.weight.item() == 0


def gradient_norm_while_copies_are_queued():
    job = jobs.Job("zero2_offload")
    job.backward()
    on_host = [master.grad for master in job.optimizer.single_partition_of_fp32_groups]
    queued = [gradient.clone() for gradient in on_host]
    torch._foreach_zero_(on_host)
    with mock.patch.object(deepspeed.get_accelerator(), "synchronize", lambda: torch._foreach_copy_(on_host, queued)):
        stats = dg.group_stats(job.plan, job.model)
    return math.hypot(*(value for key, value in stats.items() if key.startswith("grad_norm/")))


def test_offloaded_gradients_are_read_only_once_they_have_reached_the_host():
    model = models.tiny()
    model(models.batch(0)).backward()
    expected = math.hypot(*(param.grad.norm() for param in model.parameters()))
    assert ranks.same(ranks.run(2, gradient_norm_while_copies_are_queued)) == pytest.approx(expected, rel=1e-5)


def carriers_with_two_backends():
    with mock.patch.object(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl"):
        model_devices = [CARD, CARD if dist.get_rank() == 0 else None]
        return [AllToAll(None, 64, model_device).device for model_device in model_devices]


def test_ranks_choose_one_backend_when_only_some_have_parameters_on_a_card():
    assert ranks.same(ranks.run(2, carriers_with_two_backends)) == [CARD, HOST]


def sum_in_a_group_of_two():
    dist.group.WORLD.bound_device_id = CARD  # as init_process_group(device_id=...) leaves it
    if dist.get_rank() < 2:
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", side_effect=AssertionError("it would hang")):
            group = process_group_of(frozenset({0, 1}))
        dist.all_reduce(total := torch.ones(1), group=group)
        assert total == 2
        assert group.bound_device_id == CARD  # or the NCCL backend of torch 2.15 would guess one
    assert dist.group.WORLD.bound_device_id == CARD
    dist.group.WORLD.bound_device_id = None


def test_a_group_of_some_ranks_is_not_split_off_the_world_which_would_need_all():
    ranks.run(3, sum_in_a_group_of_two)


def test_watch_reads_nothing_while_a_cuda_graph_is_captured():
    model = models.tiny()
    with dg.watch() as watcher:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            model(models.batch(0)).backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        capturing = mock.patch.multiple(
            torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
        )
        with capturing, mock.patch.object(torch.Tensor, "cpu", autospec=True) as copies:
            step()
    assert copies.call_count == 0
    assert watcher.report.findings == ()
    assert "what is captured in a CUDA graph" in watcher.report.skipped


@pytest.mark.parametrize(("overflows", "codes"), [(range(100), ["not-training"]), (range(0, 100, 2), [])])
def test_watch_counts_the_steps_that_a_fused_optimizer_skips_by_itself(overflows, codes):
    model, scaler = nn.Linear(3, 1), torch.amp.GradScaler("cpu", growth_interval=1)
    with dg.watch() as watcher:
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for step in range(100):
            scaler.scale(model(torch.ones(3)).sum() * (math.inf if step in overflows else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [finding.code for finding in watcher.report.findings] == codes
