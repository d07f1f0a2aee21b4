"""What `watch` costs, and that it leaves a CUDA graph alone."""

import functools

import torch
from torch.nn.parallel import DistributedDataParallel

import distgroups as dg
from scripts.benchmarks import watch as benchmark
from tests.support import models

_SMOL_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def require_quiet(watcher):
    """A watcher keeps its own errors from the job, and lists them as what it has not checked."""
    report = watcher.report
    assert not report.findings, report
    assert not any("Error" in what for what in report.skipped), report


def overhead(place):
    """On a GPU, of a Llama with the sizes of SmolLM2-135M. On a CPU, of a tiny one."""
    is_cuda = place.device.type == "cuda"
    sizes = _SMOL_135M if is_cuda else {"vocab_size": 1000}
    make_model = functools.partial(models.llama, **sizes)

    def wrap(model):
        return DistributedDataParallel(model.to(place.device))

    cost = benchmark.measure(wrap, make_model, tokens=2048 if is_cuda else 128, weigh=_device_megabytes)
    memory = f"; a look takes {cost.megabytes:.0f} MB on the device" if is_cuda else ""
    return (
        f"{cost.share_of_step:.2%} of a {cost.step_seconds * 1e3:.0f} ms step, with a look of "
        f"{cost.look_seconds * 1e3:.0f} ms every {benchmark.USUAL_PERIOD} steps{memory}; no findings"
    )


def _device_megabytes(work):
    if not torch.cuda.is_initialized():
        work()
        return 0.0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def cuda_graph(place):
    """Reading a tensor while a graph is being captured would spoil the capture, and so end the job."""
    expected = _train_in_graph(place.device)
    with dg.watch() as watcher:
        weight = _train_in_graph(place.device)
    require_quiet(watcher)
    torch.testing.assert_close(weight, expected)
    return "a step that is captured while it is watched trains as it does unwatched"


def _train_in_graph(device):
    torch.manual_seed(0)
    model = torch.nn.Linear(16, 16, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = torch.randn(8, 16, device=device)

    def step():
        model(batch).square().mean().backward()
        optimizer.step()

    stream = torch.cuda.Stream()  # torch wants the steps before a capture on another stream
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
            optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for _ in range(5):
        graph.replay()
    return model.weight.detach()
