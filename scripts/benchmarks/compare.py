"""What a whole `compare` costs beside the two runs that it makes. Linux only.

The job is three steps of a Llama under FSDP2, with 128 tokens on each of two ranks. One model has many elements, and
the other as many tensors as a 405B Llama: a rank's record grows with the tensors, and not with their size.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SCRIPT = """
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
FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "135M elements in 272 tensors": {
        **dict(zip(FIELDS, (30, 576, 1536, 9, 3), strict=True)),
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "5M elements in 1,137 tensors": {**dict(zip(FIELDS, (126, 64, 128, 2, 2), strict=True)), "vocab_size": 1000},
}
TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"]
ONE_RANK = ["env", "RANK=0", "LOCAL_RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=0", sys.executable]
# Freed memory goes back at once, so that a peak is what was in use.
SETTINGS = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "1048576"}


class Cost(NamedTuple):
    seconds: float
    megabytes: dict[int, float]  # the highest peak of a rank, by the number of ranks in its run


def run(*command):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "train.py").write_text(SCRIPT)
        Path(folder, "ranks").mkdir()
        peaks, start = {}, time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=os.environ | SETTINGS, stdout=log, stderr=log) as process:
            while process.poll() is None:
                time.sleep(0.02)
                for rank in os.listdir(Path(folder, "ranks")):
                    world, pid = map(int, rank.split("-"))
                    peaks[world] = max(peaks.get(world, 0), peak_megabytes(pid))
        log.seek(0)
        assert process.returncode == 0, log.read()[-3000:]
        return Cost(time.perf_counter() - start, peaks)


def peak_megabytes(pid):
    with contextlib.suppress(OSError):
        for kilobytes in re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(kilobytes) * 1024 / 1e6
    return 0  # it has ended


if __name__ == "__main__":
    for title, sizes in MODELS.items():
        script = ["train.py", json.dumps(sizes)]
        job, alone = run(*TORCHRUN, *script), run(*ONE_RANK, *script)
        compared = run(sys.executable, "-m", "distgroups", "compare", "--", *TORCHRUN, *script)
        ratio = compared.seconds / (job.seconds + alone.seconds)
        print(f"{title}: {job.seconds:.1f} s and {alone.seconds:.1f} s bare, {compared.seconds:.1f} s: {ratio:.2f}")
        for who, world, bare in (("a rank of the job", 2, job), ("the reference", 1, alone)):
            peak = bare.megabytes[world]
            print(f"  {who}: {peak:.0f} MB bare, {compared.megabytes[world] - peak:+.0f} MB compared", flush=True)
