"""Scripts with one fault each, and what `watch` must say of them."""

import contextlib
import copy
import tempfile
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR, LinearLR
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support import jobs, models
from tests.support.containers import Container
from tests.watching.harness import ROWS, STEPS, Run, adamw, loader, own_batch

TORCH = ("ddp", "fsdp1", "fsdp2")
ZERO = ("zero0", "zero1", "zero2", "zero3")
EVERY = (*TORCH, *ZERO)
EACH_LOOP = ("ddp", "zero0")  # for what no wrapper has a part in. An engine has its own backward pass and step.
ALL_NAMES = {name for name, _ in models.tiny().named_parameters()}


class Case(NamedTuple):
    script: object
    code: str
    severity: str
    backends: tuple
    names: set | None
    also: tuple  # codes that follow from the same fault
    has_line: bool


CASES = []


def faulty(code, backends, severity="error", names=None, also=(), has_line=True):
    def register(script):
        CASES.append(Case(script, code, severity, backends, names, also, has_line))
        return script

    return register


@faulty("gradients-differ", ["ddp"], also=["replicas-differ"])
def calls_the_inner_module(backend):
    run = Run(backend)
    for step in range(3):
        loss = run.model.module(own_batch(step))  # cause: gradients-differ
        loss.backward()
        run.step()


@faulty("gradients-differ", ["ddp"], also=["replicas-differ"])
def casts_after_wrapping(backend):
    run = Run(backend)
    run.model.double().float()  # cause: gradients-differ
    run.train(map(own_batch, range(2)))


@faulty("gradients-differ", ["ddp", "fsdp1_NO_SHARD"], also=["replicas-differ"])
def steps_after_only_no_sync(backend):
    run = Run(backend)
    for step in range(3):
        with run.model.no_sync():
            run.model(own_batch(step)).backward()  # cause: gradients-differ
        run.step()


@faulty("gradients-differ", ["ddp"], severity="warning", names=ALL_NAMES)
def forgets_to_wrap(backend):
    model = models.tiny()
    optimizer = adamw(model)
    model(own_batch(0)).backward()  # cause: gradients-differ
    optimizer.step()


@faulty("gradients-discarded", [*TORCH, "fsdp1_flat", "zero0", "zero1"])
def clears_in_each_micro_batch(backend):
    run = Run(backend, accumulation=2)
    for number, batch in enumerate(loader(batch_size=4)):
        run.model.zero_grad()  # cause: gradients-discarded
        run.backward(run.model(batch))
        if run.is_zero or number % 2:
            run.step()


@faulty("gradients-discarded", ["ddp"], severity="warning")
def zeroes_in_place_with_no_loader(backend):
    run = Run(backend)
    for number in range(12):
        run.optimizer.zero_grad(set_to_none=False)  # cause: gradients-discarded
        run.backward(run.model(own_batch(number)))
        if number % 3 == 2:
            run.optimizer.step()


@faulty("gradients-reused", [*TORCH, "fsdp1_flat", "hsdp"])
def never_clears(backend):
    run = Run(backend, optimizer=lambda model: adamw(model, fused=backend == "ddp"))
    for step in range(4):
        run.backward(run.model(own_batch(step)))
        run.optimizer.step()  # cause: gradients-reused


class Reentrant(models.Block):
    def forward(self, x):
        return x + self.gain * checkpoint(self.mlp, x.detach(), use_reentrant=True) + self.norm(x)


MLP = {f"blocks.1.mlp.{layer}.{kind}" for layer in ("up", "down") for kind in ("weight", "bias")}


@faulty("gradient-missing", ["ddp_unused", "fsdp1", "fsdp2", "hsdp", *ZERO], severity="warning", names=MLP)
def checkpoints_an_input_without_gradient(backend):
    model = models.tiny()
    model.blocks[1].__class__ = Reentrant
    Run(backend, model).train(map(own_batch, range(5)))


@faulty("clip-local", ["fsdp1", "fsdp1_flat", "fsdp1_HYBRID_SHARD"], also=["replicas-differ"])
def clips_a_shard(backend):
    run = Run(backend)
    run.backward(run.model(own_batch(0)))
    clip_grad_norm_(run.model.parameters(), 0.1)  # cause: clip-local
    run.step()


@faulty("clip-empty", ["ddp", "fsdp2"])
def clips_a_spent_filter(backend):
    trainable = None

    def optimizer(model):
        nonlocal trainable
        trainable = filter(lambda param: param.requires_grad, model.parameters())
        return torch.optim.AdamW(trainable)

    run = Run(backend, optimizer=optimizer)
    for step in range(3):
        run.backward(run.model(own_batch(step)))
        clip_grad_norm_(trainable, 0.1)  # cause: clip-empty
        run.step()


@faulty("clip-empty", ["ddp", "zero2", "zero3"])
def clips_where_there_are_no_gradients(backend):
    run = Run(backend)
    for step in range(3):
        clip_grad_norm_(run.model.parameters(), 0.1)  # cause: clip-empty
        run.backward(run.model(own_batch(step)))
        run.step()


GAINS = {"norm.weight", "blocks.0.norm.weight", "blocks.1.norm.weight", "blocks.0.gain", "blocks.1.gain"}


def bf16_with_small_weights():
    """Only the gains, at 1, are too large for a step of 1e-4 to move."""
    model = models.tiny()
    for name, param in model.named_parameters():
        param.data *= 1 if name in GAINS else 0.02
    return model.bfloat16()


def slow_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-12)  # cause: update-lost


@faulty("update-lost", [*TORCH, "hsdp"], severity="warning", names=GAINS)
def trains_in_pure_bf16(backend):
    Run(backend, bf16_with_small_weights(), slow_adamw).train(map(own_batch, range(5)))


@faulty("update-lost", ["ddp"], severity="warning", names=GAINS)
def warms_up_in_pure_bf16(backend):
    run = Run(backend, bf16_with_small_weights(), slow_adamw)
    scheduler = LambdaLR(run.optimizer, lambda step: (step + 1) / 1000)
    for step in range(STEPS):
        run.train([own_batch(step)])
        scheduler.step()


@faulty("not-training", ["fsdp2", "hsdp"], names=ALL_NAMES)
def leaves_gradient_sync_off(backend):
    run = Run(backend)
    run.model.set_requires_gradient_sync(False)
    run.train(map(own_batch, range(5)))


@faulty("not-training", TORCH)
def clears_before_the_step(backend):
    run = Run(backend)
    for step in range(5):
        run.backward(run.model(own_batch(step)))
        run.optimizer.zero_grad()
        run.optimizer.step()


@faulty("not-training", ["ddp", "fsdp1"], severity="warning", also=["nothing-watched"])
def never_steps(backend):
    run = Run(backend, optimizer=lambda model: torch.optim.AdamW(model.parameters()))  # cause: not-training
    for step in range(STEPS):
        run.backward(run.model(own_batch(step)))
        run.optimizer.zero_grad()


@faulty("not-training", ["ddp", "zero3"], severity="warning", also=["gradient-missing"])
def has_a_loss_of_zero(backend):
    run = Run(backend, optimizer=lambda model: adamw(model, weight_decay=0))
    for step in range(STEPS):
        run.backward(run.model(own_batch(step)) * 0)
        run.step()


def split_by_ndim(model):
    matrices = [param for param in model.parameters() if param.ndim >= 2]
    others = [param for param in model.parameters() if param.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups)  # cause: decay-misfiled


MATRICES = {f"blocks.{block}.mlp.{layer}.weight" for block in (0, 1) for layer in ("up", "down")}


@faulty("decay-misfiled", ["fsdp1", "zero3"], names=MATRICES)
def splits_by_ndim_too_late(backend):
    model = jobs.under_zero_init(models.tiny, jobs.zero_config(3)) if backend == "zero3" else models.tiny()
    Run(backend, model, split_by_ndim).train([own_batch(0)])


@faulty("decay-misfiled", ["fsdp1_flat"])
def splits_merged_parameters(backend):
    Run(backend, optimizer=split_by_ndim).train([own_batch(0)])


@faulty("data-repeated", [*TORCH, "zero1", "zero3", "hsdp"])
def has_no_distributed_sampler(backend):
    run = Run(backend)
    for batch in DataLoader(ROWS, batch_size=24):  # cause: data-repeated
        run.train([batch])


@faulty("data-repeated", ["ddp"], severity="warning")
def draws_the_same_batches_with_other_dropout(backend):
    model = models.tiny()
    model.norm = nn.Sequential(model.norm, nn.Dropout(0.5))
    run = Run(backend, model)
    torch.manual_seed(dist.get_rank())
    for step in range(STEPS):
        run.backward(run.model(own_batch(step, rank=0)))  # cause: data-repeated
        run.step()


@faulty("epoch-repeated", EACH_LOOP)
def never_sets_the_epoch(backend):
    run, batches = Run(backend), loader(batch_size=5)
    for _ in range(2):
        for batch in batches:  # cause: epoch-repeated
            run.train([batch])


@faulty("sampler-seeds-differ", EACH_LOOP)
def seeds_the_sampler_by_rank(backend):
    Run(backend).train(loader(batch_size=16, seed=dist.get_rank()))


@faulty("lr-zero", [*EACH_LOOP, "zero2"])
def outlives_its_schedule(backend):
    run = Run(backend)
    scheduler = LinearLR(run.optimizer, 1.0, 0.0, total_iters=8)  # cause: lr-zero
    for step in range(13):
        run.train([own_batch(step)])
        scheduler.step()


@faulty("lr-zero", ("fsdp2",))
def outlives_its_schedule_inside_a_container(backend):
    run = Run(backend, optimizer=lambda model: Container([adamw(model)]))
    scheduler = LinearLR(run.optimizer.members[0], 1.0, 0.0, total_iters=4)  # cause: lr-zero
    for step in range(STEPS):
        run.train([own_batch(step)])
        scheduler.step()


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        yield folders[0]
        dist.barrier()


@faulty("resume-incomplete", ["ddp", "fsdp2"])
def loads_into_an_empty_state(backend):
    saved, resumed = Run(backend), Run(backend)
    saved.train([own_batch(0)])
    with shared_folder() as folder:
        dcp.save({"optimizer": saved.optimizer.state_dict()}, checkpoint_id=folder)
        state = {"optimizer": resumed.optimizer.state_dict()}
        dcp.load(state, checkpoint_id=folder)  # cause: resume-incomplete
    resumed.optimizer.load_state_dict(state["optimizer"])
    resumed.train([own_batch(1)])


def trained_with_a_schedule(backend):
    run = Run(backend)
    scheduler = models.schedule(run.optimizer)
    for step in range(4):
        run.train([own_batch(step)])
        scheduler.step()
    return run, scheduler


@faulty("resume-incomplete", [*TORCH, "zero0"], severity="warning")
def resumes_without_the_scheduler(backend):
    saved, _ = trained_with_a_schedule(backend)
    run = Run(backend)
    scheduler = models.schedule(run.optimizer)
    run.optimizer.load_state_dict(saved.optimizer.state_dict())  # cause: resume-incomplete
    run.train([own_batch(4)])
    scheduler.step()


@faulty("resume-incomplete", ["zero1", "zero2", "zero3"], severity="warning")
def resumes_an_engine_without_the_scheduler(backend):
    saved, _ = trained_with_a_schedule(backend)
    run = Run(backend)
    scheduler = models.schedule(run.optimizer)
    with shared_folder() as folder:
        saved.model.save_checkpoint(folder)
        run.model.load_checkpoint(folder)  # cause: resume-incomplete
    run.train([own_batch(4)])
    scheduler.step()


@faulty("resume-incomplete", ["ddp", "zero2"], severity="warning")
def resumes_only_the_scheduler(backend):
    run = Run(backend)
    scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1000)  # cause: resume-incomplete
    scheduler.load_state_dict({"last_epoch": 500})
    run.train([own_batch(0)])


@faulty("optimizer-stale", ["fsdp2"], also=["param-missing"])
def builds_the_optimizer_before_sharding(backend):
    model = models.tiny()
    optimizer = torch.optim.AdamW(model.parameters())  # cause: optimizer-stale
    jobs.fsdp2(model)(own_batch(0)).backward()
    optimizer.step()


@faulty("tie-broken", ["ddp", "fsdp1", "fsdp2", "zero2"], names={"embed.weight", "head.weight"})
def materializes_with_to_empty(backend):
    with torch.device("meta"):
        model = models.Tiny()
    model.to_empty(device="cpu")  # cause: tie-broken
    model.load_state_dict(models.tiny().state_dict())
    Run(backend, model).train([own_batch(0)])


@faulty("tie-split", ["fsdp2"], names={"embed.weight", "head.weight"})
def shards_one_side_of_a_tie(backend):
    model = models.tiny()
    for module in (model.embed, model):
        fully_shard(module)  # cause: tie-split
    optimizer = adamw(model)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()


@faulty("memory-shared", ["ddp"], names={"embed.weight", "head.weight"}, has_line=False)
def ties_through_data(backend):
    model = models.tiny(tied=False)
    model.head.weight.data = model.embed.weight.data
    Run(backend, model).train([own_batch(0)])


@faulty("tie-broken", ["ddp"])
def loads_with_assign(backend):
    model = models.tiny()
    model.load_state_dict(models.tiny().state_dict(), assign=True)  # cause: tie-broken
    Run(backend, model).train([own_batch(0)])


@faulty("master-differs", ["zero1", "zero2"])
def loads_after_initialize(backend):
    run = Run(backend)
    run.module.load_state_dict(models.tiny(seed=1).state_dict())  # cause: master-differs
    run.train([own_batch(0)])


def two_rates(model):
    first, *rest = model.parameters()
    return torch.optim.AdamW([{"params": [first], "lr": 1e-3}, {"params": rest, "lr": 1e-2}])


@faulty("lr-flattened", ["zero1", "zero3"])
def lets_deepspeed_warm_up(backend):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 5}}
    Run(backend, optimizer=two_rates, config={"scheduler": scheduler}).train(map(own_batch, range(2)))


@faulty("lr-flattened", ["ddp"], has_line=False)
def writes_one_rate_to_all_groups(backend):
    run = Run(backend, optimizer=two_rates)
    for param_group in run.optimizer.param_groups:
        param_group["lr"] = 1e-4
    for step in range(2):  # one such step may be the start of a warm-up
        run.backward(run.model(own_batch(step)))
        run.optimizer.step()
        run.optimizer.zero_grad()


@faulty("not-finite", [*TORCH, "zero0"], has_line=False)
def diverges(backend):
    run = Run(backend)
    run.backward(run.model(own_batch(0)) * float("nan"))
    run.step()
    return run  # only the look at the end can see it, and the garbage collector must not come first


@faulty("not-training", ["zero1", "zero2", "zero3"])
def has_every_step_skipped(backend):
    run = Run(backend)
    for step in range(6):
        run.backward(run.model(own_batch(step)) * float("nan"))
        run.step()


@faulty("not-training", ["ddp"], also=["nothing-watched"])
def overflows_at_any_scale(backend):
    run, scaler = Run(backend), torch.amp.GradScaler("cpu")
    for step in range(50):
        run.backward(scaler.scale(run.model(own_batch(step)) * float("inf")))
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()


@faulty("not-training", ["fsdp2"])
def stops_training_late(backend):
    model = fully_shard(nn.Linear(3, 3))
    optimizer = adamw(model)
    for step in range(110):
        model.set_requires_gradient_sync(step < 50)
        model(own_batch(step)[:, :3].float()).square().mean().backward()  # cause: not-training
        optimizer.step()
        optimizer.zero_grad()


def without_the_head(model):
    params = [param for name, param in model.named_parameters() if "head.bias" not in name]
    return torch.optim.AdamW(params)  # cause: param-missing


@faulty("param-missing", TORCH, severity="warning", names={"head.bias"})
def leaves_a_tensor_out(backend):
    Run(backend, optimizer=without_the_head).train([own_batch(0)])


@faulty("lr-zero", ["ddp", "zero2"], severity="warning")
def never_steps_its_warm_up(backend):
    run = Run(backend)
    LambdaLR(run.optimizer, lambda step: step / 10)  # cause: lr-zero
    run.train()


@faulty("not-training", ["ddp"], has_line=False)
def never_calls_backward(backend):
    run = Run(backend)
    for _ in range(STEPS):
        run.step()


@faulty("not-training", ["ddp"])
def clears_before_the_steps_of_two_optimizers(backend):
    run = Run(backend, optimizer=lambda model: torch.optim.AdamW(list(model.parameters())[:2]))
    second = torch.optim.AdamW(list(run.model.parameters())[2:])
    for step in range(STEPS):
        run.backward(run.model(own_batch(step)))
        run.model.zero_grad()
        run.optimizer.step()
        second.step()


@faulty("not-training", ["ddp", "fsdp2"], severity="warning")
def zeroes_before_the_step_while_decay_moves_the_weights(backend):
    run = Run(backend, optimizer=lambda model: adamw(model, weight_decay=0.1))
    for step in range(STEPS):
        run.backward(run.model(own_batch(step)))
        run.optimizer.zero_grad(set_to_none=False)
        run.optimizer.step()


@faulty("not-training", ["ddp"], severity="warning")
def only_ever_clears_its_second_optimizer(backend):
    run = Run(backend, optimizer=lambda model: torch.optim.AdamW(list(model.parameters())[:2]))
    second = torch.optim.AdamW(list(run.model.parameters())[2:])  # cause: not-training
    for step in range(100):
        run.train([own_batch(step)])
        second.zero_grad()


@faulty("clip-empty", ["ddp"])
def clips_after_the_step(backend):
    run = Run(backend)
    for step in range(STEPS):
        run.optimizer.zero_grad()
        run.backward(run.model(own_batch(step)))
        run.optimizer.step()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)  # cause: clip-empty


@faulty("resume-incomplete", ["ddp"], severity="warning")
def builds_a_new_schedule_on_a_loaded_optimizer(backend):
    earlier = Run(backend)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(earlier.optimizer, 20)
    for step in range(3):
        earlier.train([own_batch(step)])
        scheduler.step()
    run = Run(backend)
    run.optimizer.load_state_dict(earlier.optimizer.state_dict())  # cause: resume-incomplete
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizer, 20)
    run.train([own_batch(3)])


class LossWithHead(nn.Module):
    """As in sentence-transformers, it holds the model, and a head that no wrapper gets to see."""

    def __init__(self, model, head_seed, first_use=0):
        super().__init__()
        torch.manual_seed(head_seed)
        self.model, self.head, self.first_use = model, nn.Linear(1, 2), first_use

    def forward(self, step, run_model):
        loss = run_model(own_batch(step))
        return loss + self.head(loss.view(1)).square().sum() if step >= self.first_use else loss


def wrap_body(backend):
    wrap = fully_shard if backend == "fsdp2" else DistributedDataParallel
    return wrap(models.tiny())  # cause: gradient-unreduced


def train_with_head(loss, run_model, after_backward=lambda: None):
    optimizer = adamw(loss)
    for step in range(4):
        loss(step, run_model).backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()


@faulty("gradient-unreduced", ["ddp", "fsdp2"], severity="warning", names={"head.weight", "head.bias"})
def leaves_an_unseeded_head_outside_the_wrapper(backend):
    model = wrap_body(backend)
    train_with_head(LossWithHead(model, head_seed=dist.get_rank()), model)


@faulty("gradient-unreduced", ["ddp"], severity="warning", names={"head.weight", "head.bias"})
def first_uses_a_head_outside_the_wrapper_at_step_three(backend):
    model = wrap_body(backend)
    train_with_head(LossWithHead(model, head_seed=0, first_use=2), model)


@faulty(
    "gradient-unreduced", ["ddp"], severity="warning", names={"LossWithHead_1.head.weight", "LossWithHead_1.head.bias"}
)
def gives_the_loss_the_bare_model(backend):
    model = wrap_body(backend)
    train_with_head(LossWithHead(model.module, head_seed=dist.get_rank()), model)


def train_only_frozen_tensors(backend, steps):
    model = models.tiny()
    model.norm.requires_grad_(False)
    run = Run(backend, model, lambda _: torch.optim.AdamW(model.norm.parameters()))  # cause: not-training
    run.train(map(own_batch, range(steps)))


@faulty("not-training", ["ddp", "fsdp2"], names={"norm.weight", "norm.bias"}, also=["param-missing"])
def has_only_frozen_tensors_in_its_optimizer(backend):
    train_only_frozen_tensors(backend, 4)


@faulty("not-training", ["ddp"], names={"norm.weight", "norm.bias"}, also=["param-missing"])
def takes_one_step_on_frozen_tensors(backend):
    train_only_frozen_tensors(backend, 1)


@faulty("not-training", ["ddp", "zero1"], also=["gradient-missing"])
def has_no_gradient_but_zero_for_a_hundred_steps(backend):
    run = Run(backend, nn.Linear(2, 2))
    for _ in range(100):
        run.backward(run.model(torch.ones(2)).sum() * 0)
        run.step()


@faulty("gradients-differ", ["ddp"], names=ALL_NAMES)
def takes_one_step_without_synchronizing(backend):
    run = Run(backend)
    with run.model.no_sync():
        run.model(own_batch(0)).backward()  # cause: gradients-differ
    run.step()


@faulty("gradients-reused", ["ddp", "fsdp2"])
def takes_two_steps_without_clearing(backend):
    run = Run(backend)
    for step in range(2):
        run.backward(run.model(own_batch(step)))
        run.optimizer.step()  # cause: gradients-reused


def tied_llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=models.VOCABULARY, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def one_step_of_llama(backend, model):
    run = Run(backend, model)
    run.backward(run.model(own_batch(0), labels=own_batch(0)).loss)
    run.step()


@faulty("tie-declared", ["ddp"])
def clones_the_weight_of_its_head(backend):
    model = tied_llama()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())  # cause: tie-declared
    one_step_of_llama(backend, model)


@faulty("tie-declared", ["ddp"], has_line=False)
def clones_its_head(backend):
    model = tied_llama()
    model.lm_head = copy.deepcopy(model.lm_head)
    one_step_of_llama(backend, model)


@faulty("replicas-differ", ["hsdp"], has_line=False)
def loads_only_its_teacher(backend):
    teacher = models.tiny()
    teacher.load_state_dict(models.tiny().state_dict())
    Run(backend, models.tiny(seed=dist.get_rank())).train([own_batch(0)])


@faulty("on-meta", ["ddp"], severity="warning", has_line=False)
def never_loads_a_buffer(backend):
    run = Run(backend)
    run.module.norm.register_buffer("statistics", torch.empty(2, device="meta"))
    run.model.broadcast_buffers = False
    run.train([own_batch(0)])
