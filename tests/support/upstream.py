"""Tests that the oldest supported releases fail through faults of their own. docs/backends.md explains them."""

import re
from importlib import metadata

import pytest

# A library, the release that has the fault, the fault, and the tests that meet it.
FAULTS = [
    ("torch", "2.9.", "tensor parallelism unfreezes parameters", r"five_steps.*tp-(scheduled|lora)"),
    (
        "deepspeed",
        "0.18.2",
        "ZeRO-2 accumulates wrongly",
        r"five_steps.*zero2(_robin)?-sched|each_deepspeed_config.*\[2-",
    ),
    ("deepspeed", "0.18.2", "no_sync drops the loss's scaling", r"one_call_trains.*\[zero[012]\]"),
    ("deepspeed", "0.18.2", "ZeRO-2 fails on a rank with no part of a group", r"experts_get.*\[2\]|regrouped.*zero2"),
    (
        "deepspeed",
        "0.18.2",
        "ZeRO-3 sometimes trains to garbage",
        r"(match|trains?_|clean_run|bit_for_bit|reaches).*zero(3|_init)|newly_unfrozen",
    ),
    ("deepspeed", "0.18.2", "ZeRO-3 fails on a compiled module", r"compile_and_activation.*zero3"),
    ("deepspeed", "0.18.2", "stage 0 in bf16 keeps old gradients", r"bit_for_bit\[zero0\]|clean_run.*zero0-bf16"),
    (
        "deepspeed",
        "0.18.2",
        "fp32 accumulation turns sharding off",
        r"(clean_run|bit_for_bit|behind).*zero1_fp32_grads",
    ),
    ("deepspeed", "0.18.2", "WarmupCosineLR starts only the first group at 0", r"scheduler_blocks.*cosine"),
    ("accelerate", "1.11.", "a sharded FSDP checkpoint does not give its state back", r"and_resumes\[fsdp"),
    ("transformers", "4.57.", "Trainer cannot resume DDP on CPU ranks", r"and_resumes\[ddp"),
]


def pytest_collection_modifyitems(items):
    for library, release, fault, tests in FAULTS:
        if metadata.version(library).startswith(release):
            for item in (item for item in items if re.search(tests, item.name)):
                item.add_marker(pytest.mark.xfail(reason=f"{library} {release}: {fault}"))
