"""A resume from S3 with 20 ms for each request, beside torch.distributed.checkpoint over fsspec. FSDP2 on two ranks."""

import tempfile
from pathlib import Path

import fsspec
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

import distgroups as dg
from scripts.benchmarks.background import SIZES, state_of, stepped_job
from scripts.benchmarks.measuring import on_ranks, race
from scripts.benchmarks.slow_store import BUCKET, serving
from tests.support.storages import use_s3

DELAY_SECONDS = 0.02
ROUNDS = 3


def measure(width, folder, endpoint):
    job = stepped_job(width)
    with dg.Checkpoints(folder / "run", job.plan, job.model, job.optimizer) as run:
        run.save(1)
    dcp.save(state_of(job), checkpoint_id=folder / "peer")
    use_s3(endpoint)
    keys = {name: f"{name}-{dist.get_rank()}" for name in ("ours", "peer")}  # by which the server counts requests
    fsspec.config.conf["s3"]["key"] = keys["ours"]
    with dg.Checkpoints(f"s3://{BUCKET}/run", job.plan, job.model, job.optimizer) as run:
        contestants = {
            "ours": run.resume,
            "peer": lambda: dcp.load(
                state_of(job), storage_reader=FsspecReader(f"s3://{BUCKET}/peer", key=keys["peer"])
            ),
        }
        return race(contestants, ROUNDS)


if __name__ == "__main__":
    for width, _ in SIZES.values():
        with tempfile.TemporaryDirectory() as name, serving(folder := Path(name), DELAY_SECONDS) as server:
            seconds = on_ranks(2, measure, width, folder, f"http://127.0.0.1:{server.server_port}")
            size = sum(path.stat().st_size for path in folder.glob("run/*/*.safetensors"))
        print(f"{size / 1e9:.2f} GB, for which a rank may make {10 + size / 2 // 8e6:.0f} requests")
        for who, title in (("ours", "run.resume"), ("peer", "dcp.load")):
            requests = max(server.requests.count(f"{who}-{rank}") for rank in range(2)) / (ROUNDS + 1)
            print(f"  {title}: {seconds[who]:.2f} s, and {requests:.0f} requests by the busier rank")
        print(f"  ours is {seconds['peer'] / seconds['ours']:.2f}x as fast")
