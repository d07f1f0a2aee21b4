"""Imported once by the fork server, so that a rank starts in milliseconds."""

import gc
import importlib

from distgroups.backends.libraries.deepspeed_internals import run_on_cpu

run_on_cpu()
# DeepSpeed asks for fp16 hardware; torch computes it correctly, if slowly, on any CPU.
importlib.import_module("deepspeed").get_accelerator().is_fp16_supported = lambda: True
for name in (
    "accelerate",
    "distgroups.checkpoint",
    "distgroups.comparing.process",
    "distgroups.integrations",
    "distgroups.recipes",
    "distgroups.watching.watcher",
    "lightning",
    "peft",
    "pytest",
    "pytorch_optimizer",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torchdata.stateful_dataloader",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "unit_scaling",
):
    importlib.import_module(name)
for name in ("llama4", "qwen3_moe"):
    importlib.import_module(f"transformers.models.{name}.modeling_{name}")
gc.freeze()  # DeepSpeed collects garbage often, which would walk and so copy all of the above
