"""Language models that transformers or DeepSpeed's AutoTP shards by itself, and the same training in one process."""

import functools
import importlib.util
import math
from typing import NamedTuple
from unittest import mock

import accelerate
import deepspeed
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from distgroups.integrations.trainer_on_cpu import engage_cpu_ranks
from tests.support import jobs, models, trainers

MARKS = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("transformers.distributed.fsdp"), reason="transformers is too old"),
]
_SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "head_dim": 4, "intermediate_size": 24}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
ARCHITECTURES = {
    "llama": ("Llama", "LlamaConfig", {"tie_word_embeddings": True}),
    "odd_llama": ("Llama", "LlamaConfig", {"vocab_size": 37, "intermediate_size": 23, "attention_bias": True}),
    "phi3": ("Phi3", "Phi3Config", {"pad_token_id": 0, "eos_token_id": 1}),
    "moe": ("Qwen3Moe", "Qwen3MoeConfig", _EXPERTS),
    "llama4": ("Llama4", "Llama4TextConfig", {"num_local_experts": 4, "intermediate_size_mlp": 24}),
}


def whole_model(architecture, seed=0):
    family, config_class, settings = ARCHITECTURES[architecture]
    torch.manual_seed(seed)
    config = getattr(transformers, config_class)(**_SIZES | _HEADS | settings)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def pretrained(architecture, folder, **sizes):
    """From a folder that `whole_model` was saved to."""
    cls = getattr(transformers, f"{ARCHITECTURES[architecture][0]}ForCausalLM")
    config = transformers.distributed.DistributedConfig(**sizes) if sizes else None
    model = cls.from_pretrained(folder, distributed_config=config).train()
    for name, module in model.named_modules():
        if name.endswith("shared_expert"):  # Llama 4 adds to its output in place, which autograd forbids once sharded
            module.register_forward_hook(lambda module, args, output: output.clone())
    return model


@functools.cache
def reference(architecture, steps):
    """The weights after training in one process."""
    model = whole_model(architecture)
    optimizer = models.adamw(models.groups_by_hand(model))
    for step in range(steps):
        model(**trainers.batch(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def weights_of(model):
    return {name: param.detach() for name, param in model.named_parameters()}


class Row(NamedTuple):
    world: int
    architecture: str
    sizes: dict  # for DistributedConfig
    zero: int | None = None  # the stage, if AutoTP shards it over two ranks instead
    config: dict = {}  # noqa: RUF012

    @property
    def tp_size(self):
        return self.sizes.get("tp_size", 1) if self.zero is None else 2

    def zero_config(self):
        config = jobs.zero_config(self.zero) | self.config
        return config | {"tensor_parallel": {"autotp_size": 2} | config.get("tensor_parallel", {})}


class ShardedJob:
    def __init__(self, row, folder, plan=models.plan_of, optimizer=None):
        self.row = row
        self.model = self.module = pretrained(row.architecture, folder, **row.sizes)
        self.plan = plan(self.module)
        self.optimizer = optimizer(self.plan, self.module) if optimizer else models.adamw(self.plan.groups(self.module))
        if row.zero is not None:
            self.model, self.optimizer, *_ = deepspeed.initialize(
                model=self.module, optimizer=self.optimizer, config=row.zero_config()
            )
        assert_sharded(row, self.module)

    def train(self, steps, before_step=lambda: None):
        share, shares = dist.get_rank() // self.row.tp_size, self.row.world // self.row.tp_size
        for step in steps:
            loss = self.model(**{key: rows.chunk(shares)[share] for key, rows in trainers.batch(step).items()}).loss
            if self.row.zero is None:
                loss.backward()
                before_step()
                self.optimizer.step()
                self.optimizer.zero_grad()
            else:
                self.model.backward(loss)
                before_step()
                self.model.step()
        return self


def trainer_of(row, start, output, accumulation=1, model=None, **changed):
    """It takes the batches that `reference` takes, at a constant rate."""
    unset_hf_deepspeed_config()  # an earlier Trainer's, under which from_pretrained refuses AutoTP with ZeRO-3
    model = model or pretrained(row.architecture, start, **row.sizes)
    micro_batch = trainers.BATCH // (row.world // row.tp_size) // accumulation
    settings = {"per_device_train_batch_size": micro_batch, "lr_scheduler_type": "constant"} | changed
    if row.zero is None:
        arguments = trainers.arguments("ddp", output, accumulation=accumulation, save_only_model=True, **settings)
    else:
        config = {key: row.zero_config()[key] for key in ("tensor_parallel", "bf16")}
        config |= {"train_micro_batch_size_per_gpu": micro_batch, "gradient_clipping": "auto"}
        arguments = trainers.arguments(f"zero{row.zero}", output, config=config, accumulation=accumulation, **settings)
    # accelerate allows tensor parallelism on any device but the CPU.
    with mock.patch.object(accelerate.ParallelismConfig, "_validate_accelerator"):
        trainer = transformers.Trainer(model, arguments, train_dataset=trainers.DATA)
        engage_cpu_ranks(trainer)
    return trainers.in_order(trainer)


def assert_sharded(row, model):
    """By the backend's own attributes, so that a silent fallback cannot pass."""
    assert dist.get_world_size() == row.world
    if row.zero is not None:
        down = model.model.layers[0].mlp.down_proj.weight
        assert getattr(down, "ds_shape", down.shape)[1] <= 12  # of 23 or 24
        assert hasattr(down, "ds_id") == (row.zero == 3)
        return
    output = next(param for name, param in model.named_parameters() if name.endswith("o_proj.weight"))  # 16 by 16
    rows, columns = output.to_local().shape if isinstance(output, DTensor) else output.shape
    assert rows <= math.ceil(16 / row.sizes.get("fsdp_size", 1))
    assert columns == 16 // row.tp_size
    if "dp_replicate_size" in row.sizes:
        assert output.placements[0].is_replicate()
    layers = [layer for layer in model.model.layers if list(layer.parameters())]
    assert len(layers) == 2 // row.sizes.get("pp_size", 1)
    if "ep_size" in row.sizes:
        assert layers[0].mlp.experts.down_proj.device_mesh["ep"].size() == row.sizes["ep_size"]
    if row.architecture == "llama4":
        assert layers[0].feed_forward.experts.gate_up_proj.placements[-1].split_factor == 2


def saved_start(row, folder):
    whole_model(row.architecture).save_pretrained(folder / "start")
    return folder / "start"


def script(row, folder, accumulation=1):
    trainer = trainer_of(row, folder / "start", folder / "output", accumulation, max_grad_norm=0.3)
    if dist.get_world_size() > 1:
        trainer.add_callback(AssertsSharding(row))
    trainer.train()


class AssertsSharding(transformers.TrainerCallback):
    def __init__(self, row):
        self.row = row

    def on_step_begin(self, *args, model, **kwargs):
        assert_sharded(self.row, model)
