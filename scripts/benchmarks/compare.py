"""What a whole `compare` costs beside the two runs that it makes. Linux only.

Each job is three steps on two ranks. Two are of a Llama under FSDP2, with 128 tokens a rank: one has many elements, and
the other as many tensors as a 405B Llama. The third is many tiny experts under DDP. What `compare` keeps grows with the
tensors, and not with their size. Pass "time" or "memory", and a word of a model's title, to run only that.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

LLAMA = """
import json, os, pathlib, sys, torch, torch.distributed as dist, transformers
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
pathlib.Path(f"ranks/{dist.get_world_size()}-{os.getpid()}").touch()
torch.manual_seed(0)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**json.loads(sys.argv[1])))
for module in [*model.model.layers, model]:
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
rows = torch.randint(1000, (6, 128))
sampler = torch.utils.data.DistributedSampler(rows)
for batch in torch.utils.data.DataLoader(rows, 2 // dist.get_world_size(), sampler=sampler):
    model(input_ids=batch, labels=batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""
EXPERTS = """
import json, os, pathlib, sys, torch, torch.distributed as dist

class Layer(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = torch.nn.ModuleList(torch.nn.Linear(16, 16, bias=False) for _ in range(experts))

    def forward(self, x):
        return x + torch.stack([expert(x) for expert in self.experts]).tanh().mean(0)

dist.init_process_group("gloo")
pathlib.Path(f"ranks/{dist.get_world_size()}-{os.getpid()}").touch()
torch.manual_seed(0)
sizes = json.loads(sys.argv[1])
layers = torch.nn.Sequential(*(Layer(sizes["experts"]) for _ in range(sizes["layers"])))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
rows = torch.randn(24, 16)
sampler = torch.utils.data.DistributedSampler(rows)
for batch in torch.utils.data.DataLoader(rows, 8 // dist.get_world_size(), sampler=sampler):
    model(batch).square().mean().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
"""
FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "135M elements in 272 tensors": {
        **dict(zip(FIELDS, (30, 576, 1536, 9, 3), strict=True)),
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "5M elements in 1,137 tensors": {**dict(zip(FIELDS, (126, 64, 128, 2, 2), strict=True)), "vocab_size": 1000},
    "3M elements in 10,000 experts": {"layers": 40, "experts": 250},
}
TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"]
ONE_RANK = ["env", "RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0", sys.executable]
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
# Freed memory goes back at once, so that a peak is what was in use. That is slow, so times are taken without it.
FOR_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "1048576"}


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float  # of all processes
    megabytes: dict[int, float]  # the highest peak of a rank, by the number of ranks in its run


def run(command, source, settings):
    """Processes are sampled, since `compare` kills its ranks and nobody waits for them."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "train.py").write_text(source)
        Path(folder, "ranks").mkdir()
        peaks, used, start = {}, {}, time.perf_counter()
        with psutil.Popen(command, cwd=folder, env=os.environ | SETTINGS | settings, stdout=log, stderr=log) as job:
            while job.poll() is None:
                with contextlib.suppress(psutil.Error):
                    for process in [job, *job.children(recursive=True)]:
                        used[process.pid] = process.cpu_times().user + process.cpu_times().system
                for rank in os.listdir(Path(folder, "ranks")):
                    world, pid = map(int, rank.split("-"))
                    peaks[world] = max(peaks.get(world, 0), peak_megabytes(pid))
                time.sleep(0.05)
        log.seek(0)
        assert job.returncode == 0, log.read()[-3000:]
        return Cost(time.perf_counter() - start, sum(used.values()), peaks)


def peak_megabytes(pid):
    with contextlib.suppress(OSError):
        for kilobytes in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(kilobytes) * 1024 / 1e6
    return 0  # it has ended


def three_runs(sizes, settings):
    """The bare job, its bare script on one rank, and the comparison."""
    script = ["train.py", json.dumps(sizes)]
    launchers = (TORCHRUN, ONE_RANK, [sys.executable, "-m", "distgroups", "compare", "--", *TORCHRUN])
    source = EXPERTS if "experts" in sizes else LLAMA
    return [run([*launcher, *script], source, settings) for launcher in launchers]


def time_of(title):
    costs = three_runs(MODELS[title], {})
    for field in ("seconds", "processor_seconds"):
        job, alone, compared = (getattr(cost, field) for cost in costs)
        ratio = compared / (job + alone)
        print(f"{title}, {field}: {job:.1f} and {alone:.1f} bare, {compared:.1f} compared: {ratio:.2f}", flush=True)


def memory_of(title):
    job, alone, compared = three_runs(MODELS[title], FOR_MEMORY)
    for who, world, bare in (("a rank of the job", 2, job), ("the reference", 1, alone)):
        peak = bare.megabytes[world]
        print(f"{title}, {who}: {peak:.0f} MB bare, {compared.megabytes[world] - peak:+.0f} MB compared", flush=True)


if __name__ == "__main__":
    measures, words = {"time": time_of, "memory": memory_of}, set(sys.argv[1:])
    for model in MODELS:
        if all(word in model for word in words - measures.keys()):
            for name in [name for name in measures if name in words] or measures:
                measures[name](model)
