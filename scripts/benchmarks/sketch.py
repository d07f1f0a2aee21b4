"""The sketch's speed and scratch memory on one thread, and the size of a record of Llama 405B."""

import tempfile
from pathlib import Path

import numpy as np
import torch

import distgroups as dg
from distgroups.comparing import record_file
from distgroups.comparing.judging import judge
from distgroups.comparing.record import Record, Step, Tensor, TensorStep
from distgroups.sharding.pieces import Piece
from distgroups.sharding.sketch import MAGNITUDES, SIZE, magnitudes, sketch
from scripts.benchmarks.measuring import extra_megabytes, llama_405b, race, seconds

ELEMENTS = 1 << 27
STEPS = 3


def speed(dtype, device):
    tensor = torch.randn(ELEMENTS // 4096, 4096, dtype=dtype, device=device)
    piece = Piece.whole(tensor)
    contestants = {
        "sketch": lambda: sketch(piece, seed=1),
        "magnitudes": lambda: magnitudes(piece),
        "torch's norm": lambda: torch.linalg.vector_norm(tensor),
    }
    for name, taken in race(contestants, 3).items():
        scratch = scratch_megabytes(contestants[name], device)
        print(f"{device}, {dtype}, {name}: {ELEMENTS / taken / 1e9:.2f} G elements/s, {scratch:.0f} MB of scratch")


def scratch_megabytes(work, device):
    if device == "cpu":
        return extra_megabytes(work)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def record_of_405b():
    """With random sketches, which compress no better than real ones."""
    catalog = dg.Catalog.of(llama_405b())
    random = np.random.default_rng(0)
    options = {"lr": 8e-5, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}

    def tensor_step():
        return TensorStep(*random.normal(size=(4, SIZE)), random.random(len(MAGNITUDES)), options)

    steps = [Step(number + 1, {entry.name: tensor_step() for entry in catalog}) for number in range(STEPS)]
    record = Record(tensors={entry.name: Tensor.of(entry) for entry in catalog}, steps=steps)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "405b.rec"
        record_file.write(record, path)
        size = path.stat().st_size
        judging = seconds(lambda: judge(record, record_file.read(path), "against"))
    each = size / len(catalog) / STEPS
    print(f"Llama 405B, {len(catalog)} tensors, {STEPS} steps: {size / 1e6:.1f} MB, {each:.0f} B a tensor and step")
    print(f"reading and judging it: {judging:.1f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        for dtype in (torch.float32, torch.bfloat16):
            speed(dtype, device)
    record_of_405b()
