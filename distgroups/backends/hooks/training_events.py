"""What a training script does, heard through hooks on torch, DeepSpeed and accelerate."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from distgroups.backends.hooks.loss_graphs import plain_loss
from distgroups.backends.hooks.quiet_hooks import QuietHooks, has_compiled
from distgroups.backends.hooks.routine import Routine
from distgroups.backends.hooks.step_events import StepListener, hear_steps, is_inside_backward, is_inside_deepspeed
from distgroups.backends.optimizers.plain import contained_optimizers
from distgroups.backends.optimizers.whole import serves_another


class Action(enum.Enum):
    """Something that a line of a script does, and that a fault can be traced to."""

    BUILD_OPTIMIZER = enum.auto()
    BUILD_SCHEDULER = enum.auto()
    BUILD_SAMPLER = enum.auto()
    WRAP = enum.auto()
    CAST_WRAPPED = enum.auto()
    REPLACE_PARAMETERS = enum.auto()
    BREAK_TIE = enum.auto()  # by a call of torch's
    UNTIE = enum.auto()  # by an assignment
    LOAD_WEIGHTS = enum.auto()
    LOAD_STATE = enum.auto()
    FETCH = enum.auto()
    FORWARD = enum.auto()
    BYPASS_WRAPPER = enum.auto()  # a forward pass of the module inside it
    BACKWARD = enum.auto()
    STEP = enum.auto()


class Batch(NamedTuple):
    data: Any
    iterator_id: int
    is_first: bool  # of a pass over the loader
    sampler: DistributedSampler[Any] | None  # only with the first, and only if it shuffles


class Listener(StepListener, Protocol):
    """An optimizer is always the torch optimizer that has the groups, whatever wraps it.

    While the hooks rest, it hears nothing of clipping or of `zero_grad`, and of batches, backward passes and steps only
    what its `Routine` lets through.
    """

    def did(self, action: Action) -> None: ...
    def added_group(self, optimizer: Optimizer) -> None: ...
    def loaded_state(self, optimizer: Optimizer) -> None: ...
    def passed_over_state(self) -> None: ...
    def fetched(self, batch: Batch) -> None: ...
    def before_backward(self, loss: Any) -> None: ...
    def after_backward(self) -> None: ...
    def before_zero_grad(self) -> None: ...
    def after_zero_grad(self) -> None: ...
    def given_loss(self, loss: torch.Tensor | None) -> None: ...
    def after_clipping(self) -> None: ...
    def clipped(self, params: list[torch.Tensor], max_norm: Any) -> None: ...
    def left_clipping_to_engine(self, max_norm: Any) -> None: ...


class IdleListener:
    """A base for a listener that has no use for these."""

    def loaded_state(self, optimizer: Optimizer) -> None: ...
    def passed_over_state(self) -> None: ...
    def fetched(self, batch: Batch) -> None: ...
    def before_zero_grad(self) -> None: ...
    def after_zero_grad(self) -> None: ...
    def given_loss(self, loss: torch.Tensor | None) -> None: ...
    def after_clipping(self) -> None: ...
    def left_clipping_to_engine(self, max_norm: Any) -> None: ...


def listen(hooks: QuietHooks, listener: Listener, routine: Routine | None = None) -> None:
    """Until the hooks' patches are undone. A library is hooked when the script imports it."""
    routine = routine or Routine()
    hear_steps(hooks, listener, routine)
    events = _Events(hooks, listener, routine)
    events.hook_models()
    events.hook_optimizers()
    events.hook_gradients()
    events.hook_data()
    hooks.once_imported("torch.distributed.fsdp", events.hook_fsdp)
    hooks.once_imported("torch.distributed.checkpoint.default_planner", events.hook_checkpoint_planner)
    hooks.once_imported("deepspeed.runtime.engine", events.hook_deepspeed)
    hooks.once_imported("accelerate.accelerator", events.hook_accelerate)


def hear_next_input(hooks: QuietHooks, callback: Callable[[nn.Module, list[torch.Tensor]], Any]) -> Callable[[], None]:
    """Call back for each module that is run with gradients, up to the first that is given tensors by position.

    Returns a function that cancels that. Where there is compiled code, which a hook would upset, it never calls back.
    """
    if has_compiled():
        return lambda: None

    def on_forward(module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
            if tensors:
                handle.remove()
            callback(module, tensors)

    handle = nn.modules.module.register_module_forward_pre_hook(hooks.quiet(on_forward))
    return handle.remove


def engine_scales_loss(engine: Any) -> bool:
    return bool(engine.fp16_enabled() or engine.torch_autocast_enabled())


def engine_clipping(engine: Any) -> float:
    """The norm that a DeepSpeed engine clips at. 0 if it does not."""
    return float(engine.gradient_clipping())


def engine_accumulates_in_grad(engine: Any, passes: int) -> bool:
    """Whether it has left `.grad` alone between that many backward passes of a step. If not, it moves the gradients."""
    weights_dtype, accumulation_dtype = engine.get_data_types()
    has_own_sums = weights_dtype != accumulation_dtype or type(engine.optimizer).__name__ == "BF16_Optimizer"
    return engine.zero_optimization_stage() < 2 and not has_own_sums and passes == engine.gradient_accumulation_steps()


class _Events:
    def __init__(self, hooks: QuietHooks, listener: Listener, routine: Routine) -> None:
        self._hooks = hooks
        self._listener = listener
        self._routine = routine
        self._kind_before_cast: set[tuple[torch.dtype, torch.device]] = set()

    def hook_models(self) -> None:
        self._note(nn.parallel.DistributedDataParallel, "__init__", Action.WRAP)
        self._note(nn.Module, "to_empty", Action.REPLACE_PARAMETERS)
        self._hooks.surround(nn.Module, "load_state_dict", before=self._on_load_weights)
        for cast in ("to", "half", "bfloat16", "float", "double"):
            self._hooks.surround(nn.parallel.DistributedDataParallel, cast, self._on_cast, self._on_cast_done)

    def hook_optimizers(self) -> None:
        hooks, listener = self._hooks, self._listener
        hooks.surround(Optimizer, "add_param_group", after=self._on_added_group)
        hooks.surround(Optimizer, "load_state_dict", after=lambda one, *args, **kwargs: listener.loaded_state(one))
        self._note(torch.optim.lr_scheduler.LRScheduler, "__init__", Action.BUILD_SCHEDULER)

    def hook_gradients(self) -> None:
        self._hooks.surround(
            torch.autograd, "backward", self._on_backward, self._on_backward_done, rests=self._routine.skips_backward
        )
        self._hooks.surround(torch.cuda.CUDAGraph, "capture_begin", before=self._on_capture_begin)
        self._hear_zero_grad(Optimizer)
        self._hear_zero_grad(nn.Module)
        # Scripts import clip_grad_norm_ by name, so the hook goes on what it calls. The public name of that is
        # bound apart, and so a script that works out its own norm is not heard.
        self._hooks.surround(nn.utils.clip_grad, "_clip_grads_with_norm_", self._on_clip, self._on_clipped, rests=True)

    def hook_data(self) -> None:
        self._note(DistributedSampler, "__init__", Action.BUILD_SAMPLER)
        iterator = torch.utils.data.dataloader._BaseDataLoaderIter
        self._hooks.surround(iterator, "__next__", on_result=self._on_batch, rests=self._routine.skips_batch)

    def hook_fsdp(self, fsdp: Any) -> None:
        self._note(fsdp.FullyShardedDataParallel, "__init__", Action.WRAP)
        self._note(fsdp._fully_shard._fsdp_state.FSDPState, "init", Action.WRAP, Action.REPLACE_PARAMETERS)

    def hook_checkpoint_planner(self, planners: Any) -> None:
        self._hooks.surround(planners.DefaultLoadPlanner, "create_local_plan", before=self._on_load_plan)

    def hook_deepspeed(self, engines: Any) -> None:
        engine = engines.DeepSpeedEngine
        self._hooks.surround(engine, "__init__", after=self._on_engine)
        self._hear_zero_grad(engine)
        self._hear_zero_grad(engines.DeepSpeedZeroOptimizer)

    def hook_accelerate(self, accelerators: Any) -> None:
        self._hooks.surround(accelerators.Accelerator, "clip_grad_norm_", before=self._on_accelerator_clip, rests=True)

    def _note(self, owner: Any, name: str, *actions: Action) -> None:
        def note(*args: Any, **kwargs: Any) -> None:
            for action in actions:
                self._listener.did(action)

        self._hooks.surround(owner, name, before=note)

    def _hear_zero_grad(self, owner: type) -> None:
        def if_scripts_own(tell: Callable[[], None], *args: Any, **kwargs: Any) -> None:
            if not is_inside_deepspeed():
                tell()

        before = functools.partial(if_scripts_own, self._listener.before_zero_grad)
        after = functools.partial(if_scripts_own, self._listener.after_zero_grad)
        self._hooks.surround(owner, "zero_grad", before, after, rests=True)

    def _on_added_group(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if not serves_another(optimizer) and not contained_optimizers(optimizer):
            self._listener.added_group(optimizer)

    def _on_cast(self, wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
        self._kind_before_cast = _kind_of_weights(wrapper)

    def _on_cast_done(self, wrapper: nn.Module, *args: Any, **kwargs: Any) -> None:
        if _kind_of_weights(wrapper) != self._kind_before_cast:
            self._listener.did(Action.CAST_WRAPPED)

    def _on_load_weights(self, module: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False) -> None:
        self._listener.did(Action.LOAD_WEIGHTS)
        if assign:
            self._listener.did(Action.REPLACE_PARAMETERS)

    def _on_load_plan(self, planner: Any) -> None:
        if _leaves_out_state(planner.state_dict, planner.metadata.state_dict_metadata):
            self._listener.passed_over_state()

    def _on_batch(self, data: Any, iterator: Any) -> None:
        is_first = iterator._num_yielded == 1
        sampler = _shuffling_sampler(iterator._index_sampler) if is_first else None
        self._listener.fetched(Batch(data, id(iterator), is_first, sampler))

    def _on_capture_begin(self, *args: Any, **kwargs: Any) -> None:
        """A hook that rests would not notice that it is captured."""
        self._routine.passes_to_hear += 1

    def _on_backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not is_inside_backward():
            self._routine.count_backward()
            self._listener.given_loss(plain_loss(tensors, *args, **kwargs))
            self._listener.before_backward(tensors)

    def _on_backward_done(self, *args: Any, **kwargs: Any) -> None:
        if not is_inside_backward():
            self._listener.after_backward()

    def _on_clip(self, params: list[torch.Tensor], max_norm: Any, *args: Any) -> None:
        if not is_inside_deepspeed():
            self._listener.clipped(params, max_norm)

    def _on_clipped(self, *args: Any) -> None:
        self._listener.after_clipping()

    def _on_accelerator_clip(self, accelerator: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> None:
        if accelerator.distributed_type == "DEEPSPEED":
            self._listener.left_clipping_to_engine(max_norm)

    def _on_engine(self, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._listener.did(Action.WRAP)
        if engine.client_lr_scheduler is None and engine.lr_scheduler is not None:
            self._listener.did(Action.BUILD_SCHEDULER)
        if isinstance(engine.basic_optimizer, Optimizer):
            self._listener.made_engine(engine.basic_optimizer, engine)


def _kind_of_weights(module: nn.Module) -> set[tuple[torch.dtype, torch.device]]:
    return {(param.dtype, param.device) for param in module.parameters()}


def _shuffling_sampler(sampler: Any) -> DistributedSampler[Any] | None:
    """Found behind batch samplers. A subclass with an order of its own may not take it from the seed and the epoch."""
    if isinstance(sampler, DistributedSampler):
        keeps_torchs_order = type(sampler).__iter__ is DistributedSampler.__iter__
        return sampler if sampler.shuffle and keeps_torchs_order else None
    inner = getattr(sampler, "batch_sampler", None)
    if inner is None:
        inner = getattr(sampler, "sampler", None)
    return None if inner is None else _shuffling_sampler(inner)


def _leaves_out_state(wanted: Mapping[str, Any], stored: Iterable[str]) -> bool:
    """Whether a load asks for an optimizer's groups and for none of the state that is stored beside them."""
    optimizers = {key.partition("param_groups")[0] for key in wanted if "param_groups" in key}
    prefixes = [f"{optimizer}state." for optimizer in optimizers]
    unwanted = tuple(prefix for prefix in prefixes if not any(key.startswith(prefix) for key in wanted))
    return any(key.startswith(unwanted) for key in stored)
