"""Rewrite the example launch configs in configs/. They are for a Llama on one node, in bf16."""

from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import distgroups as dg
from distgroups.config.files import render


def examples():
    with torch.device("meta"):
        catalog = dg.Catalog.of(LlamaForCausalLM(LlamaConfig()))
    plan = dg.Plan.from_file(catalog, "configs/recipes/pretraining.yaml")
    return {
        path: text
        for backend in ("ddp", "fsdp1", "fsdp2", "hsdp", "zero2", "zero3")
        for path, text in render(plan, backend, Path("configs", backend), ranks=8, precision="bf16").items()
    }


if __name__ == "__main__":
    for path, text in examples().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
