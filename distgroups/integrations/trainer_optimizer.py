"""Build Trainer's optimizer from a plan, at the moment that Trainer picks for its backend."""

from __future__ import annotations

from typing import Any

from transformers import Trainer

from distgroups.backends.libraries.accelerate_internals import lend_defaults
from distgroups.backends.libraries.trainer_internals import Original
from distgroups.base.errors import ConfigError
from distgroups.base.patches import Patches
from distgroups.integrations import deepspeed_blocks, deepspeed_settings, trainer_settings
from distgroups.integrations.optimizers import Elementwise, Makers, build_optimizer
from distgroups.planning import Plan


class OptimizerBuilder:
    """Each public method stands in for the Trainer's of that name, which it gets as `original`."""

    def __init__(self, trainer: Any, plan: Plan, given: Makers | None, elementwise: Elementwise) -> None:
        if given is None:
            trainer_settings.optimizer_from_arguments(trainer, plan)  # refuses now what it would refuse later
        elif trainer.is_deepspeed_enabled:
            config = trainer_settings.deepspeed_config_of(trainer)
            deepspeed_blocks.require_same_kind_in_trainer(config, plan, trainer.model, given)
        self._trainer = trainer
        self._plan = plan
        self._given = given
        self._elementwise = elementwise
        self._first_arguments = trainer_settings.arguments_of(trainer)
        self._defaults: dict[str, Any] = {}

    def create_optimizer(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if trainer.optimizer is None and self._given is not None:
            self._build(*args, **kwargs)
        if trainer.optimizer is not None:
            return original(*args, **kwargs)  # keeps an optimizer that exists
        return self._build_beneath_subclass(original, *args, **kwargs)

    def create_scheduler(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A schedule with a min_lr reads the optimizer's defaults, which DeepSpeed has hidden by now."""
        with Patches() as patches:
            lend_defaults(patches, self._trainer.optimizer, self._defaults)
            return original(*args, **kwargs)

    def _build_beneath_subclass(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A subclass's own method runs, to show whether it leaves the optimizer to Trainer's."""
        trainer = self._trainer
        if type(trainer).create_optimizer is Trainer.create_optimizer:
            self._build(*args, **kwargs)
            return original(*args, **kwargs)
        built = []

        def build(stock_method: Original, instance: Any, *args: Any, **kwargs: Any) -> Any:
            if instance.optimizer is None:
                built.append(self._build(*args, **kwargs))
            return stock_method(instance, *args, **kwargs)

        with Patches() as patches:
            patches.wrap(Trainer, "create_optimizer", build)
            result = original(*args, **kwargs)
        if not built:
            trainer.optimizer = None
            raise ConfigError(
                f"{type(trainer).__name__} builds an optimizer of its own, and the plan's would drop what it chose, "
                "such as a LoRA+ ratio. Write that as rules of a plan, and pass the plan and the optimizer's class to "
                "prepare_trainer."
            )
        return result

    def _build(self, model: Any = None) -> Any:
        """Under FSDP1, Trainer passes the wrapped model."""
        trainer = self._trainer
        if model is None:
            model = trainer.model
        trainer_settings.require_same_arguments(trainer, self._plan, self._first_arguments)
        make = self._given or trainer_settings.optimizer_from_arguments(trainer, self._plan)
        will_be_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        optimizer = build_optimizer(
            make, self._plan, model, elementwise=self._elementwise, will_be_sharded=will_be_sharded
        )
        if trainer.is_deepspeed_enabled:
            config = trainer_settings.deepspeed_config_of(trainer)
            optimizer = deepspeed_settings.for_offload(optimizer, config, trainer.args.device)
        trainer_settings.keep_embeddings_in_32_bits(make, model)
        self._defaults = optimizer.defaults
        trainer.optimizer = optimizer
        return optimizer
