"""What `compare` costs beside the two runs that it makes, and the size of a record.

The job is three steps of a Llama of SmolLM2-135M's shape under FSDP2, with 128 tokens on each of two ranks.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distgroups.comparing import record_file
from distgroups.comparing.record import Record, Step, Tensor, TensorStep
from distgroups.sharding.sketch import MAGNITUDES, SIZE
from scripts.benchmarks.measuring import llama_405b

STEPS = 3
SCRIPT = """
import sys, torch, torch.distributed as dist, transformers
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
sizes = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3, vocab_size=49152)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=30, tie_word_embeddings=True, **sizes))
for module in [*model.model.layers, model]:
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
rows = torch.randint(1000, (6, 128))
sampler = torch.utils.data.DistributedSampler(rows)
for batch in torch.utils.data.DataLoader(rows, 2 // dist.get_world_size(), sampler=sampler):
    model(input_ids=batch, labels=batch).loss.backward()
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
    sys.stdout.write(f"peak of {dist.get_world_size()}: {peak}\\n")
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float  # the peak of a rank of the two, before its last step


def run(*command):
    # Freed memory goes back at once, so that the peak is what was in use.
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MALLOC_MMAP_THRESHOLD_": "131072"}
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *command], env=environment, capture_output=True, text=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0, done.stderr[-3000:]
    peak = max(map(int, re.findall(r"peak of 2: (\d+)", done.stdout)), default=0)
    return Cost(seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak * 1024 / 1e6)


def record_of_405b():
    random = np.random.default_rng(0)
    shapes = {name: tuple(param.shape) for name, param in llama_405b().named_parameters()}
    options = {"lr": 1e-4, "initial_lr": 1e-4, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1}

    def tensor_step():
        return TensorStep(*random.normal(size=(4, SIZE)), random.random(len(MAGNITUDES)), options)

    steps = [Step(number + 1, {name: tensor_step() for name in shapes}) for number in range(STEPS)]
    return Record(tensors={name: Tensor(shape, "float32") for name, shape in shapes.items()}, steps=steps)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        script, kept = Path(folder, "train.py"), Path(folder, "405b.rec")
        script.write_text(SCRIPT)
        record = record_of_405b()
        record_file.write(record, kept)
        size = kept.stat().st_size
        print(f"405B: {size / 1e6:.0f} MB, {size / STEPS / len(record.tensors) / 1e3:.1f} kB for a tensor and a step")
        launcher = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node"]
        job, alone = run(*launcher, "2", str(script)), run(*launcher, "1", str(script))
        compared = run("distgroups", "compare", "--", sys.executable, "-m", *launcher, "2", str(script))
    for title, field in (("on the clock", "seconds"), ("of the processor", "processor_seconds")):
        first, second, both = (getattr(cost, field) for cost in (job, alone, compared))
        print(f"seconds {title}: {first:.0f} and {second:.0f} bare, {both:.0f} compared: {both / (first + second):.2f}")
    print(f"a rank's peak: {job.megabytes:.0f} MB bare, {compared.megabytes - job.megabytes:+.0f} MB compared")
