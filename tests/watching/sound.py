"""Sound scripts of many shapes. `watch` must find nothing in any of them."""

import contextlib
import copy
import functools
import gc
import itertools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from tests.support import jobs, models
from tests.watching.faulty import (
    EVERY,
    TORCH,
    LossWithHead,
    shared_folder,
    split_by_ndim,
    train_with_head,
    two_rates,
)
from tests.watching.harness import ROWS, STEPS, Run, adamw, loader, own_batch, wrap

CASES = {}


def sound(*backends):
    def register(script):
        CASES[script] = backends or ("ddp",)
        return script

    return register


def points(step, width=4):
    return torch.randn(8, width, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))


def mlp(*widths):
    torch.manual_seed(0)
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


@sound(*EVERY, "hsdp", "fsdp1_flat", "fsdp1_HYBRID_SHARD", "fsdp1_NO_SHARD")
def epochs_with_a_sampler_and_a_warm_up_from_zero(backend):
    run, batches = Run(backend, optimizer=two_rates if backend != "fsdp1_flat" else adamw), loader(batch_size=6)
    scheduler = lr_scheduler.LambdaLR(run.optimizer, lambda step: step / 1e5)
    next(iter(batches))
    for epoch in range(3):
        batches.sampler.set_epoch(epoch)
        for batch in batches:
            run.train([batch])
            scheduler.step()


@sound(*EVERY)
def accumulation(backend):
    run = Run(backend, accumulation=3)
    for number, batch in enumerate(loader(batch_size=2)):
        is_last = number % 3 == 2
        if backend in ("fsdp2", "hsdp"):
            run.model.set_requires_gradient_sync(is_last)
        with run.model.no_sync() if backend in ("ddp", "fsdp1") and not is_last else contextlib.nullcontext():
            run.backward(run.model(batch) / (1 if run.is_zero else 3))
        if is_last or run.is_zero:
            run.step()


@sound(*TORCH)
def clipping_as_the_backend_wants(backend):
    run = Run(backend)
    for step in range(STEPS):
        run.optimizer.zero_grad(set_to_none=False)
        run.backward(run.model(own_batch(step)))
        clip_grad_norm_(run.model.parameters(), float("inf"))
        run.model.clip_grad_norm_(0.1) if backend == "fsdp1" else clip_grad_norm_(run.model.parameters(), 0.1)
        run.optimizer.step()


@sound("ddp", "fsdp2")
def gradients_cleared_by_hand(backend):
    run = Run(backend)
    for step in range(STEPS):
        run.backward(run.model(own_batch(step)))
        run.optimizer.step()
        for param in run.model.parameters():
            if step > 4:
                param.grad = None
            else:
                param.grad.data.zero_()


@sound("tp", "fsdp2_tp")
def tensor_parallel_ranks_share_their_data(backend):
    Run(backend).train(own_batch(step, rank=dist.get_rank() // 2) for step in range(6))


@sound()
def ranks_slice_one_global_batch(backend):
    Run(backend).train(batch.chunk(3)[dist.get_rank()] for batch in DataLoader(ROWS, batch_size=6))


@sound()
def a_gan(backend):
    generator, critic = DistributedDataParallel(mlp(4, 8, 4)), DistributedDataParallel(mlp(4, 8, 1))
    generator_optimizer, critic_optimizer = adamw(generator), adamw(critic)
    for step in range(2 * STEPS):
        critic_optimizer.zero_grad()
        functional.softplus(-critic(points(step) + 1)).mean().backward()
        functional.softplus(critic(generator(points(-step)).detach())).mean().backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        functional.softplus(-critic(generator(points(-step)))).mean().backward()
        generator_optimizer.step()


@sound()
def a_critic_that_steps_twelve_times_as_often(backend):
    generator, critic = DistributedDataParallel(mlp(4, 8, 4)), DistributedDataParallel(mlp(4, 8, 1))
    generator_optimizer, critic_optimizer = adamw(generator), adamw(critic)
    for step in range(36):
        generator_optimizer.zero_grad()
        critic_optimizer.zero_grad()
        critic(generator(points(step))).square().mean().backward()
        (generator_optimizer if step % 12 == 11 else critic_optimizer).step()


@sound()
def an_encoder_and_a_decoder_in_one_optimizer(backend):
    encoder, decoder = DistributedDataParallel(mlp(4, 8, 2)), DistributedDataParallel(mlp(2, 8, 4))
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], lr=0.1)
    for step in range(STEPS):
        functional.mse_loss(decoder(encoder(points(step))), points(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


@sound("ddp", "fsdp2")
def muon_beside_adamw(backend):
    model = wrap(backend, models.tiny())
    matrices = [param for name, param in model.named_parameters() if "mlp" in name and param.ndim == 2]
    others = [param for param in model.parameters() if not any(param is matrix for matrix in matrices)]
    optimizers = [torch.optim.Muon(matrices), torch.optim.AdamW(others)]
    for step in range(6):
        model(own_batch(step)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.experts = mlp(4, 4), nn.ModuleList(mlp(4, 4) for _ in range(6))
        self.task_heads = nn.ModuleList(mlp(4, 1) for _ in range(12))

    def forward(self, step):
        return self.task_heads[step](self.experts[step % 2](self.stem(points(step)))).square().mean()


@sound("ddp_unused")
def experts_and_heads_that_miss_steps(backend):
    Run(backend, Routed()).train(range(12))


@sound()
def hand_placed_experts(backend):
    model = nn.ModuleDict({"stem": mlp(4, 4), "expert": mlp(4, 1)})
    model["stem"] = DistributedDataParallel(model["stem"])
    optimizer = adamw(model)
    for step in range(STEPS):
        model["expert"](model["stem"](points(step))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@sound("ddp")
def a_loss_scaler_that_overflows(backend):
    for is_fused in (False, True):
        run = Run(backend, optimizer=lambda model: adamw(model, fused=is_fused))  # noqa: B023
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=1)
        for batch in loader(batch_size=1):
            run.optimizer.zero_grad()
            scaler.scale(run.model(batch) * 2**8).backward()
            scaler.step(run.optimizer)
            scaler.update()
        assert 0 < next(iter(run.optimizer.state.values()))["step"] < 25


@sound("zero2", "zero3")  # stage 0 never scales the loss, and so never overflows
def fp16_with_a_dynamic_scale(backend):
    run = Run(backend, config={"fp16": {"enabled": True, "initial_scale_power": 21, "hysteresis": 1}})
    run.train(map(own_batch, range(16)))
    assert 0 < run.model.skipped_steps < 16, run.model.skipped_steps


@sound("zero0", "zero2", "zero3")
def bf16_with_master_weights(backend):
    Run(backend, optimizer=lambda model: adamw(model, lr=1e-5), config={"bf16": {"enabled": True}}).train()


@sound()
def autocast_over_fp32_weights(backend):
    run = Run(backend, optimizer=lambda model: adamw(model, lr=1e-5))
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        run.train()


class Distilling(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = mlp(4, 8, 2), mlp(4, 16, 2)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        return functional.mse_loss(self.student(x), target)


@sound("ddp_unused")
def a_teacher_inside_the_model(backend):
    Run(backend, Distilling(), lambda model: adamw(model.module.student)).train(map(points, range(STEPS)))


@sound()
def an_ema_and_a_reference_model(backend):
    run = Run(backend)
    reference = copy.deepcopy(run.module)
    average = AveragedModel(run.module)
    for step in range(STEPS):
        run.backward((run.model(own_batch(step)) - reference(own_batch(step)) + 1).square())
        run.step()
        if dist.get_rank() == 0:
            average.update_parameters(run.module)


@sound("ddp", "fsdp1", "zero2")
def lora_whose_b_starts_at_zero(backend):
    model = models.lora()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            nn.init.zeros_(param)
    run = Run(backend, model)
    scheduler = lr_scheduler.LambdaLR(run.optimizer, lambda step: step / 100)
    for step in range(STEPS):
        run.train([own_batch(step)])
        scheduler.step()


@sound()
def gradual_unfreezing(backend):
    model = mlp(4, 8, 1)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters(), lr=1e-2)
    for step in range(12):
        if step == 4:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 1e-3})
        model(points(step)).square().mean().backward()
        for param in model.parameters():
            if param.grad is not None:
                dist.all_reduce(param.grad)  # it has no wrapper
        optimizer.step()
        optimizer.zero_grad()


@sound("ddp", "zero2")
def rates_and_decay_scheduled_by_hand(backend):
    run = Run(backend, optimizer=split_by_ndim)
    for step in range(STEPS):
        for param_group, factor in zip(run.optimizer.param_groups, (1.0, 0.5), strict=True):
            param_group["lr"] = 1e-2 * factor * (step + 1) / STEPS
        run.optimizer.param_groups[0]["weight_decay"] = 0.04 + step / 100
        run.train([own_batch(step)])


@sound("fsdp1", "zero3")
def decay_split_by_name(backend):
    def by_name(model):
        decayed = [param for name, param in model.named_parameters() if "mlp" in name and "weight" in name]
        others = [param for param in model.parameters() if not any(param is one for one in decayed)]
        return torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0.0}])

    model = jobs.under_zero_init(models.tiny, jobs.zero_config(3)) if backend == "zero3" else models.tiny()
    Run(backend, model, by_name).train([own_batch(0)])


@sound()
def one_cycle_and_then_cosine_to_zero(backend):
    for make in (
        lambda one: lr_scheduler.OneCycleLR(one, 0.01, 12),
        lambda one: lr_scheduler.CosineAnnealingLR(one, 11),
    ):
        run = Run(backend)
        scheduler = make(run.optimizer)
        for step in range(12):
            run.train([own_batch(step)])
            scheduler.step()


@sound()
def lbfgs_with_a_closure(backend):
    model = DistributedDataParallel(mlp(4, 8, 1))
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = (model(points(step)) - 1).square().mean()
        loss.backward()
        dist.all_reduce(loss)
        return loss

    for step in range(6):  # noqa: B007
        optimizer.step(closure)


@sound()
def adversarial_examples_and_sharpness_aware_steps(backend):
    model = DistributedDataParallel(mlp(4, 8, 1))
    optimizer = adamw(model)
    for step in range(STEPS):
        x = points(step).requires_grad_()
        model(x).square().mean().backward()
        optimizer.zero_grad()
        model(x.detach() + 0.1 * x.grad.sign()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@sound()
def batches_dropped_after_a_spike(backend):
    run = Run(backend)
    for number, batch in enumerate(loader(batch_size=2)):
        run.backward(run.model(batch))
        run.optimizer.zero_grad() if number in (1, 2, 4, 9) else run.step()


@sound()
def rank_zero_evaluates_and_trains_a_probe(backend):
    run = Run(backend)
    held_out = loader(batch_size=40)
    for step in range(STEPS):
        run.train([own_batch(step)])
        if dist.get_rank() == 0:
            with torch.no_grad():
                [run.module(batch) for batch in held_out]
            probe = mlp(4, 1)
            optimizer = adamw(probe)
            probe(points(step)).sum().backward()
            optimizer.step()


@sound()
def ranks_take_different_numbers_of_steps(backend):
    run = Run(backend, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1))
    for epoch in range(3):
        with run.model.join():
            run.train(own_batch(10 * epoch + step) for step in range(2 + dist.get_rank()))


@sound()
def local_sgd(backend):
    run = Run(backend)
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=2)
    run.model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    run.train()


@sound()
def zero_redundancy(backend):
    Run(backend, optimizer=lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)).train()


@sound("hsdp")
def pipeline_stages_of_one_shape_under_fsdp2(backend):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stage = jobs.fsdp2(models.tiny(seed=mesh["pp"].get_local_rank()), mesh["dp"])
    optimizer = adamw(stage)
    for step in range(STEPS):
        stage(own_batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


@sound()
def each_rank_trains_a_model_of_its_own(backend):
    model = mlp(4, 8 + dist.get_rank(), 1)
    optimizer = adamw(model, lr=10.0 ** -dist.get_rank())
    for step in range(4 + dist.get_rank()):
        model(points(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@sound()
def sparse_embeddings(backend):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Embedding(models.VOCABULARY, 4, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters())
    for step in range(STEPS):
        model(own_batch(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@sound("ddp", "fsdp2")
def built_on_meta_and_tied_again(backend):
    with torch.device("meta"):
        model = models.Tiny()
    model.to_empty(device="cpu")
    model.head.weight = model.embed.weight
    model.load_state_dict(models.tiny().state_dict())
    Run(backend, model).train([own_batch(0)])


@sound()
def untied_on_purpose(backend):
    model = models.tiny()
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    Run(backend, model).train([own_batch(0)])


@sound("ddp", "fsdp2")
def a_whole_resume(backend):
    saved, run = Run(backend), Run(backend)
    saved_scheduler, scheduler = models.schedule(saved.optimizer), models.schedule(run.optimizer)
    for step in range(3):
        saved.train([own_batch(step)])
        saved_scheduler.step()
    with shared_folder() as folder:
        dcp.save({"optimizer": get_optimizer_state_dict(saved.model, saved.optimizer)}, checkpoint_id=folder)
        state = {"optimizer": get_optimizer_state_dict(run.model, run.optimizer)}
        dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(run.model, run.optimizer, state["optimizer"])
    scheduler.load_state_dict(saved_scheduler.state_dict())
    run.train(map(own_batch, range(2)))


def fit(model, optimizer, steps=STEPS):
    for step in range(steps):
        optimizer.zero_grad()
        model(points(step)).square().mean().backward()
        optimizer.step()


@sound()
def traced_for_a_picture_of_its_graph(backend):
    model = wrap(backend, mlp(4, 8, 1))
    optimizer = adamw(model)
    fit(model, optimizer, 1)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        torch.jit.trace(model.module, points(0))
    fit(model, optimizer, 3)


@sound()
def selective_checkpointing_that_keeps_every_result(backend):
    model = mlp(4, 8, 1)
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *args: CheckpointPolicy.MUST_SAVE)

    def run_model(inputs):
        return checkpoint(lambda: model(inputs.view(2, 4, 4)), use_reentrant=False, context_fn=contexts)

    for param in model.parameters():
        param.register_hook(averaged)
    fit(run_model, adamw(model))


def averaged(gradient):
    gradient = gradient / dist.get_world_size()
    dist.all_reduce(gradient)
    return gradient


@sound()
def a_frozen_heap(backend):
    run = Run(backend)
    gc.freeze()  # for good: to thaw would take in all that the ranks were forked with, and slow each later script
    run.train(map(own_batch, range(2)))


@sound()
def master_weights_by_hand(backend):
    model = wrap(backend, mlp(4, 8, 1).bfloat16())
    masters = [param.detach().float().requires_grad_() for param in model.parameters()]
    optimizer = torch.optim.AdamW(masters)
    for step in range(STEPS):
        model.zero_grad()
        model(points(step).bfloat16()).square().mean().backward()
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad = param.grad.float()
        optimizer.step()
        for master, param in zip(masters, model.parameters(), strict=True):
            param.data.copy_(master)


@sound()
def one_new_token_in_a_large_table(backend):
    torch.manual_seed(0)
    model = wrap(backend, nn.Embedding(5001, 64))
    optimizer, original = adamw(model), model.module.weight.detach().clone()
    for step in range(STEPS):
        (model(torch.tensor([0, 5000])) * points(step, 64)[:2]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        model.module.weight.data[:5000] = original[:5000]


@sound()
def a_second_optimizer_for_a_later_phase(backend):
    model = wrap(backend, mlp(4, 8, 1))
    first, second = adamw(model.module[2]), adamw(model)
    fit(model, first, 12)
    fit(model, second, 3)


@sound("ddp_unused")
def a_teacher_in_eval_mode_that_nobody_froze(backend):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.student, self.teacher = mlp(4, 8, 1), mlp(4, 2, 1).eval()

        def forward(self, inputs):
            return self.student(inputs) - self.teacher(inputs).detach()

    model = wrap(backend, Pair())
    fit(model, adamw(model))


@sound()
def a_head_outside_the_wrapper_whose_gradients_are_reduced_by_hand(backend):
    model = wrap(backend, models.tiny())
    loss = LossWithHead(model.module, head_seed=0)

    def reduce():
        for param in loss.head.parameters():
            param.grad = averaged(param.grad)

    train_with_head(loss, model, reduce)


@sound()
def a_frozen_optimizer_beside_one_that_trains(backend):
    model = mlp(4, 8, 1)
    model[0].requires_grad_(False)
    wrapped, optimizers = wrap(backend, model), [adamw(model[0]), adamw(model[2])]
    for step in range(5):
        wrapped(points(step)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@sound()
def gradients_that_are_zero_for_five_steps_around_a_look(backend):
    model = wrap(backend, mlp(4, 1))
    optimizer = adamw(model)
    for step in range(1, 111):
        (model(points(step)).square().mean() * (step not in range(100, 105))).backward()
        optimizer.step()
        optimizer.zero_grad()


@sound()
def a_trial_step_that_is_not_cleared(backend):
    run = Run(backend)
    run.backward(run.model(own_batch(0)))
    run.optimizer.step()
    run.train(map(own_batch, range(1, 3)))


@sound()
def an_optimizer_for_each_of_ten_tensors(backend):
    model = wrap(backend, mlp(*[4] * 6))
    optimizers = [torch.optim.SGD([param], lr=0.1) for param in model.parameters()]
    for step in range(2):
        model(points(step)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@sound()
def unwrapped_pipeline_stages_of_one_class_and_one_seed(backend):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    stage = mlp(4, 8, 4)
    optimizer = adamw(stage)
    for step in range(3):
        inputs, gradient = points(step), torch.empty(8, 4)
        if rank > 0:
            dist.recv(inputs, rank - 1)
        outputs = stage(inputs.requires_grad_())
        if rank < last:
            dist.send(outputs.detach(), rank + 1)
            dist.recv(gradient, rank + 1)
        (outputs.square() if rank == last else outputs * gradient).sum().backward()
        if rank > 0:
            dist.send(inputs.grad, rank - 1)
        optimizer.step()
        optimizer.zero_grad()


@sound()
def rank_zero_loads_its_best_weights_after_training(backend):
    run = Run(backend)
    run.train([own_batch(0)])
    if dist.get_rank() == 0:
        run.module.load_state_dict(models.tiny().state_dict())
