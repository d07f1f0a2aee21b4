"""The rows of the table, most telling first. docs/gpu.md describes each."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

# What the package imports, and the reader that the rows check its files with.
ALWAYS_NEEDED = ("torch", "numpy", "pydantic", "lazy_loader", "packaging", "psutil", "regex", "yaml", "safetensors")


class Ranks(enum.Enum):
    ONE = enum.auto()  # a process with no process group
    NCCL = enum.auto()  # a rank on each card
    NCCL_PAIR = enum.auto()  # two ranks, on one card if there is no other
    GLOO_PAIR = enum.auto()  # two ranks on one card


class Row(NamedTuple):
    name: str
    ranks: Ranks
    check: str  # "module:function". It is given a `Place` and the options, and returns what it has shown.
    options: Mapping[str, Any] = {}
    needs: tuple[str, ...] = ()  # modules
    needs_cuda: bool = False


_FULL = "scripts.gpu_checks.training:against_one_process"
_HALF = "scripts.gpu_checks.training:against_unbroken_run"
_DEEPSPEED = ("deepspeed",)

ROWS = (
    Row("nccl-fsdp2", Ranks.NCCL, _FULL, {"wrapper": "fsdp2"}),
    Row("digest", Ranks.ONE, "scripts.gpu_checks.digests:against_specification"),
    Row("gloo-ddp-fused", Ranks.GLOO_PAIR, _FULL, {"wrapper": "ddp", "optimizer": "fused"}),
    Row("pinned-staging", Ranks.ONE, "scripts.gpu_checks.staging:check"),
    Row("gather", Ranks.NCCL_PAIR, "scripts.gpu_checks.gathering:round_trip"),
    Row("connections", Ranks.NCCL, "scripts.gpu_checks.gathering:connections"),
    Row("fork", Ranks.ONE, "scripts.gpu_checks.staging:fork"),
    Row("compare", Ranks.ONE, "scripts.gpu_checks.comparing:check"),
    Row("fp16-fused", Ranks.NCCL, _HALF, {"wrapper": "ddp", "optimizer": "fused", "precision": "fp16"}),
    Row("offload-fsdp2", Ranks.NCCL, _FULL, {"wrapper": "fsdp2", "offload": True}),
    Row("digest-speed", Ranks.ONE, "scripts.gpu_checks.digests:speed"),
    Row("watch-overhead", Ranks.NCCL, "scripts.gpu_checks.watching:overhead", needs=("transformers",)),
    Row("pair-fsdp2-whole", Ranks.NCCL_PAIR, _FULL, {"wrapper": "fsdp2", "optimizer": "whole"}),
    Row("flipped-bit", Ranks.GLOO_PAIR, "scripts.gpu_checks.training:flipped_bit"),
    Row("gloo-fsdp2-fused", Ranks.GLOO_PAIR, _FULL, {"wrapper": "fsdp2", "optimizer": "fused"}),
    Row("zero3", Ranks.NCCL, _FULL, {"wrapper": "zero3"}, _DEEPSPEED),
    Row("fp16-zero2", Ranks.NCCL, _HALF, {"wrapper": "zero2", "precision": "fp16"}, _DEEPSPEED),
    Row("offload-zero2", Ranks.NCCL, _FULL, {"wrapper": "zero2", "offload": True}, _DEEPSPEED),
    Row("default-device", Ranks.NCCL, _FULL, {"wrapper": "fsdp2", "optimizer": "whole", "is_default_device": True}),
    Row("watch-cuda-graph", Ranks.ONE, "scripts.gpu_checks.watching:cuda_graph", needs_cuda=True),
    Row("compare-faulty", Ranks.ONE, "scripts.gpu_checks.comparing:check", {"is_faulty": True}),
    Row("pair-fsdp1", Ranks.NCCL_PAIR, _FULL, {"wrapper": "fsdp1"}),
    Row("offload-fsdp1", Ranks.NCCL, _FULL, {"wrapper": "fsdp1", "offload": True}, needs_cuda=True),
    Row("offload-zero3", Ranks.NCCL, _FULL, {"wrapper": "zero3", "offload": True}, _DEEPSPEED),
)
