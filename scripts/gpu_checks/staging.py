"""`Checkpoints` copies to pinned memory, and is done with the device when `save` returns. A fork lacks that memory."""

import statistics
from pathlib import Path

import torch
from torch import nn

import distgroups as dg
from distgroups.checkpoint.format.run_manifest import WEIGHTS
from scripts.benchmarks.measuring import seconds


def _host_memory_of(run):
    return run._snapshots._models[WEIGHTS].buffer._memory


def check(place):
    """Of 16 matrices: 512 MiB on a GPU, and 16 MiB on a CPU."""
    is_cuda = place.device.type == "cuda"
    shape = (2048, 4096) if is_cuda else (512, 512)
    model = nn.ParameterList(torch.zeros(shape, device=place.device) for _ in range(16)).requires_grad_(False)

    def fill(value):
        for param in model:
            param.fill_(value)

    stalls, plain_copies = [], []
    with dg.Checkpoints(place.folder / "run", dg.Catalog.of(model), model, keep=1) as run:
        for step in (1, 2, 3):
            fill(step)
            stalls.append(seconds(lambda step=step: run.save(step)))
            run.wait()
            plain_copies.append(seconds(lambda: [param.to("cpu", copy=True) for param in model]))
        assert _host_memory_of(run).is_pinned() == is_cuda, "the copy is not in pinned memory"

        # A copy that did not wait its turn would hold 3 or -1, and so would a writer that did not wait for the copy.
        if is_cuda:
            torch.cuda._sleep(10**9)  # cycles
        fill(4)
        run.save(4)
        fill(-1)
        expected_draw = torch.rand(8, device=place.device)
        assert run.resume() == 4
    assert all(bool((param == 4).all()) for param in model), "the checkpoint holds values from before or after the save"
    assert torch.equal(torch.rand(8, device=place.device), expected_draw), "the random state has not come back"
    gigabytes = sum(param.nbytes for param in model) / 1e9
    return (
        f"a save of {gigabytes:.2f} GB stalls {min(stalls[1:]) * 1e3:.0f} ms (the first {stalls[0] * 1e3:.0f} ms, "
        f"a plain copy to the host {statistics.median(plain_copies) * 1e3:.0f} ms); values and random state come back"
    )


class _Looking(torch.utils.data.Dataset):
    """Its one sample says whether the process that loads it has an address."""

    def __init__(self, address):
        self._address = address

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return any(one.start <= self._address < one.stop for one in _mapped_ranges())


def _mapped_ranges():
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = line.split()[0].split("-")
        yield range(int(start, 16), int(end, 16))


def fork(place):
    """Linux copies pinned pages at a fork, so each of a loader's workers would get a buffer of its own."""
    model = nn.ParameterList([torch.zeros(4096, 4096, device=place.device)]).requires_grad_(False)
    with dg.Checkpoints(place.folder / "run", dg.Catalog.of(model), model, keep=1) as run:
        run.save(1)
        run.wait()
        buffer = _host_memory_of(run)
        looking = _Looking(buffer.data_ptr() + buffer.nbytes // 2)
        assert looking[0], "the row cannot find the buffer in its own process"
        (has_it,) = torch.utils.data.DataLoader(looking, num_workers=1, multiprocessing_context="fork")
        assert not has_it, "a loader's worker has the host buffer"
        model[0].fill_(2)
        run.save(2)
        model[0].fill_(-1)
        assert run.resume() == 2
    assert bool((model[0] == 2).all()), "a save after the fork holds other values"
    return f"a loader's worker lacks the host buffer of {buffer.nbytes / 1e6:.0f} MB, and the next save is right"
