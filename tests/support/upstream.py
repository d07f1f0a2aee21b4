"""Tests that the oldest supported releases fail through faults of their own."""

import re
from importlib import metadata
from typing import NamedTuple

import pytest

from distgroups import DistgroupsError


class Fault(NamedTuple):
    library: str
    release: str
    what: str
    tests: str  # a pattern for their names
    raised: str  # a pattern for the exception, as the failed rank's traceback or the test's own message gives it


FAULTS = [
    Fault(
        "torch",
        "2.9.",
        "tensor parallelism unfreezes parameters",
        tests=r"five_steps.*tp-(scheduled|lora)|keeps_each_state_on_one_rank\[fsdp2_tp",
        raised="CatalogError: The model has changed",
    ),
    Fault(
        "accelerate",
        "1.11.",
        "a sharded FSDP1 checkpoint does not give its state back",
        tests=r"sharded_checkpoint_of_trainers.*\[fsdp1",
        raised="cannot load it into this job",
    ),
    Fault(
        "accelerate",
        "1.11.",
        "a sharded FSDP2 checkpoint does not give its state back",
        tests=r"sharded_checkpoint_of_trainers.*\[fsdp2",
        raised="straight. < 1e-7",
    ),
    Fault(
        "accelerate",
        "1.11.",
        "a sharded FSDP2 checkpoint does not give its state back",
        tests=r"accelerates_own_checkpoint_resumes_it\[fsdp2-SHARDED",
        raised=r"assert [\d.]+ < 1e-05",
    ),
    Fault(
        "transformers",
        "4.57.",
        "Trainer cannot resume its own checkpoint under DDP on CPU ranks",
        tests=r"trainer_trains_and_resumes_with_it",
        raised="in its own format, and cannot load it",
    ),
    Fault(
        "transformers",
        "4.57.",
        "Trainer cannot resume its own checkpoint under DDP on CPU ranks",
        tests=r"^test_trainer_resumes_exactly",
        raised="don't know how to restore data location",
    ),
    Fault(
        "transformers",
        "4.57.",
        "BERT takes no count of items, so it cannot ignore one",
        tests=r"a_loss_that_ignores_trainers_count",
        raised="unexpected keyword argument 'num_items_in_batch'",
    ),
    Fault(
        "accelerate",
        "1.11.",
        "loading on the first rank takes a buffer for a DTensor",
        tests=r"tie_survives_loading_on_the_first_rank",
        raised="no attribute 'device_mesh'",
    ),
    Fault(
        "transformers",
        "4.57.",
        "it has no conversion tables",
        tests=r"python_blocks.*hugging-face",
        raised="is for models of transformers 5",
    ),
    Fault(
        "transformers",
        "4.57.",
        "Qwen3-VL does not build from its default config",
        tests=r"first_layer\[qwen3_vl",
        raised="'NoneType' object has no attribute 'get'",
    ),
    Fault(
        "accelerate",
        "1.11.",
        "Trainer cannot be made with FSDP on CPU ranks unless a launcher says so",
        tests=r"the_converted_run_ends",
        raised="no available devices found",
    ),
    Fault(
        "peft",
        "0.18.",
        'it does not save the biases that "lora_only" trains',
        tests=r"goes_from_peft_through_sharded_ranks",
        raised=r"missing: \S+base_layer.bias",
    ),
    Fault(
        "torch",
        "2.9.",
        "a rank dies in the pipeline schedule's first exchange over gloo",
        tests=r"a_pipeline_of_experts_goes_on",
        raised="Connection (reset|closed) by peer|exit codes",
    ),
]


def pytest_collection_modifyitems(items):
    for fault in FAULTS:
        if not metadata.version(fault.library).startswith(fault.release):
            continue
        raises = pytest.RaisesExc((pytest.fail.Exception, AssertionError, DistgroupsError), match=fault.raised)
        reason = f"{fault.library} {fault.release}: {fault.what}"
        for item in items:
            if re.search(fault.tests, item.name):
                item.add_marker(pytest.mark.xfail(reason=reason, raises=raises, strict=True))
