"""A job for torchrun. In its first attempt rank 1 crashes while rank 0 waits in `verify`."""

import os
import sys
import time

import torch
import torch.distributed as dist

import distgroups as dg

os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # as NCCL connects; otherwise gloo itself dials the dead ranks
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
plan = dg.Plan(dg.Catalog.of(torch.nn.Linear(2, 2)), lr=0.1)
assert dg.verify(plan).ok
if rank == 1:
    time.sleep(1)
    if attempt == 0:
        os._exit(1)
assert dg.verify(plan).ok
sys.stdout.write(f"rank {rank} finished attempt {attempt}\n")
