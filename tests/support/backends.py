"""The backends under test, and how many ranks each runs on. Three ranks make shards uneven."""

WORLDS = {
    "ddp": 3,
    "fsdp1": 3,
    "fsdp1_SHARD_GRAD_OP": 3,
    "fsdp1_NO_SHARD": 3,
    "fsdp1_HYBRID_SHARD": 4,
    "fsdp1__HYBRID_SHARD_ZERO2": 4,
    "fsdp2": 3,
    "hsdp": 4,
    "tp": 2,
    "fsdp2_tp": 4,
    "zero0": 3,
    "zero1": 3,
    "zero1_fp32_grads": 3,
    "zero2": 3,
    "zero2_robin": 3,
    "zero2_offload": 3,
    "zero3": 3,
    "zero3_subgroups": 3,
    "zero3_offload": 3,
    "zero_init": 3,
}
ALL = list(WORLDS)
MAIN = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
