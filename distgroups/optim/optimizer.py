"""`WholeTensorOptimizer`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter
from distgroups.backends.hooks import surroundings
from distgroups.backends.hooks.surroundings import Collector
from distgroups.backends.libraries.torch_internals import open_ranks
from distgroups.backends.optimizers.opening import open_as_backend_steps
from distgroups.backends.optimizers.whole import OWNER_FIELD, Delegating, Ownership, state_by_name, stepping_delegates
from distgroups.base.arguments import require_counts
from distgroups.base.errors import BackendError, CheckpointError, ConfigError, warn
from distgroups.optim.cohorts import Cohort, WholeTensor, form_cohorts
from distgroups.optim.makers import (
    Elementwise,
    Factory,
    Maker,
    ParamGroup,
    common_defaults,
    factory_for,
    open_maker,
    options_of,
)
from distgroups.optim.owned import OwnedTensor, State
from distgroups.optim.waves import Waves
from distgroups.planning import Plan
from distgroups.planning.options import LABEL
from distgroups.planning.plan import base_lr, param_groups_of
from distgroups.ranks.collectives import this_rank
from distgroups.sharding.transfer import BUCKET_BYTES


class WholeTensorOptimizer(Delegating):
    """Run optimizers that need whole tensors, such as Muon, Shampoo and Adafactor, unmodified on any backend.

    Build it when you would call `plan.groups`, whose groups it has. Each tensor that must be whole has an owner
    rank, which steps it and alone keeps its state. So `step` is collective.

    Args:
        makers: An optimizer's class or a function of the groups; or a dict of those, by the plan's `optimizer` label.
            Each is called many times, and not always with the model's own parameters.
        optimizer: Take only the groups that have this label.
        elementwise: True to step shards in place, False to step whole tensors, or a dict of those by label.
            By default only the optimizers that are known to be elementwise step shards.
        bucket_bytes: The most that a rank sends, or receives, in one collective.

    Example:
        >>> plan = dg.Plan(dg.Catalog.of(encoder), dg.recipes.muon(), lr=1e-3, weight_decay=0.1)
        >>> optimizer = dg.WholeTensorOptimizer(plan, encoder, {"muon": torch.optim.Muon, "adamw": torch.optim.AdamW})
        >>> encoder(torch.randn(1, 3, 8)).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        makers: Factory | Mapping[str, Factory],
        *,
        optimizer: str | None = None,
        elementwise: Elementwise = None,
        bucket_bytes: int = BUCKET_BYTES,
    ) -> None:
        if not isinstance(plan, Plan):
            raise ConfigError(f"plan must be a Plan, not {plan!r:.60}. Check the order of the arguments.")
        require_counts(bucket_bytes=bucket_bytes)
        self._catalog = plan.catalog
        self._model = model
        self._bucket_bytes = bucket_bytes
        self._makers: dict[str | None, Maker] = {}
        self._waves: list[Waves] | None = None  # from the first step on
        self._known_ids: set[int] = set()  # of the tensors that the backend steps
        self._owned: dict[str, OwnedTensor] = {}
        self._is_consolidated = False  # since the last step

        # Without defaults at first, so that no group gets those of another group's optimizer.
        first, *others = param_groups_of(plan, model, label=optimizer, takes_flat_shards=True)
        super().__init__([first], {})
        if others:  # torch goes through all the groups for each that it adds, so it is given only the last
            self.param_groups += others[:-1]
            super().add_param_group(others[-1])
        self._groups = list(self.param_groups)  # while it steps, ZeRO shows only one in `param_groups`
        self._planned = [options_of(param_group) for param_group in self._groups]
        by_label: dict[str | None, list[ParamGroup]] = defaultdict(list)
        for param_group in self._groups:
            by_label[param_group.get(LABEL)].append(param_group)
        for label, param_groups in by_label.items():
            maker = open_maker(factory_for(makers, param_groups[0]), param_groups, plan, elementwise)
            self._makers[label] = maker
            if maker.is_elementwise:
                self.state.update(maker.optimizer.state)
        self.defaults = common_defaults(list(self._makers.values())) | {"lr": base_lr(plan)}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Step every group. Collective.

        Example:
            loss.backward()
            optimizer.step()
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        stepped_ids = {id(tensor) for param_group in self.param_groups for tensor in param_group["params"]}
        if self._waves is None or not stepped_ids <= self._known_ids:
            if surroundings.is_deepspeed_starting(self._model):
                return loss
            self._waves = self._connect(stepped_ids)
        with stepping_delegates():
            for waves in self._waves:
                if id(waves.tensors[0].held.stepped) in stepped_ids:
                    self._step_cohort(waves)
            self._step_shards()
        self.has_stepped = True
        self._is_consolidated = False
        return loss

    def _step_shards(self) -> None:
        for label, maker in self._makers.items():
            param_groups = [one for one in self.param_groups if one.get(LABEL) == label and one["params"]]
            if maker.is_elementwise and param_groups:
                maker.optimizer.param_groups = param_groups
                maker.optimizer.state = self.state
                maker.optimizer.step()

    def _step_cohort(self, waves: Waves) -> None:
        lacks_state = False
        for member in waves.tensors:
            if member.owner == this_rank():
                lacks_state |= OWNER_FIELD in self._state_of(member)
            else:  # this also lets go of what a load or `consolidate_state_dict` has put here
                self._set_state(member, {OWNER_FIELD: member.owner})
        waves.step(self._step_whole, lacks_state)

    def _step_whole(self, member: WholeTensor, weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
        index = member.held.group_index
        if member.name not in self._owned:
            self._owned[member.name] = OwnedTensor(member.name, self._maker_of(index).make, self._planned[index])
        options = options_of(self._groups[index])
        self._set_state(member, self._owned[member.name].step(weight, gradient, options, self._state_of(member)))

    def _state_of(self, member: WholeTensor) -> State:
        states, key = state_by_name(self, member.held, member.name)
        return states.get(key, {})

    def _set_state(self, member: WholeTensor, state: State) -> None:
        states, key = state_by_name(self, member.held, member.name)
        states[key] = state

    def _connect(self, stepped_ids: set[int]) -> list[Waves]:
        """Only now is it certain that the model is wrapped, and that DeepSpeed has made its master copies."""
        live, backend = self._open_backend()
        used_ids = {id(ref.tensor) for ref in live.parameters.values()}
        self._known_ids = {id(held.stepped) for held in backend.params if id(held.param) in used_ids}
        if not stepped_ids <= self._known_ids:
            raise BackendError(
                "WholeTensorOptimizer holds tensors that its model does not use. "
                "Build it after FSDP2, to_empty() and load_state_dict(assign=True), which replace parameters. "
                "For DeepSpeed, build it from the model that deepspeed.initialize gets."
            )
        cohorts = self._form_cohorts(live, backend)
        why_unreadable = backend.why_state_unreadable()
        if cohorts and why_unreadable is not None:
            raise BackendError(f"WholeTensorOptimizer cannot run here: {why_unreadable}. Offload it all to the CPU.")
        if self._waves is None:  # stage 0 stores the first rank's optimizer alone
            surroundings.before_engine_saves(self._model, self.consolidate_state_dict)
        return [Waves(cohort, self._bucket_bytes, live.accelerator_device()) for cohort in cohorts]

    def _open_backend(self) -> tuple[LiveModel, OptimizerAdapter]:
        live = LiveModel(surroundings.with_its_wrapper(self._model))
        backend = open_as_backend_steps(live, self)
        why_unknown = backend.why_params_unknown()
        if why_unknown is not None:
            raise BackendError(f"WholeTensorOptimizer cannot run here: {why_unknown}.")
        return live, backend

    def _form_cohorts(self, live: LiveModel, backend: OptimizerAdapter) -> list[Cohort]:
        whole_groups = {index: options for index, options in enumerate(self._planned) if self.is_whole(index)}
        return form_cohorts(self._catalog, live, backend, whole_groups, self._bucket_bytes)

    def _maker_of(self, group_index: int) -> Maker:
        return self._makers[self._planned[group_index].get(LABEL)]

    def delegate(self, group_index: int) -> torch.optim.Optimizer:
        return self._maker_of(group_index).optimizer

    def is_whole(self, group_index: int) -> bool:
        return not self._maker_of(group_index).is_elementwise

    def ownerships(self) -> dict[int, Ownership]:
        if self._waves is None:
            waves = [wave for cohort in self._form_cohorts(*self._open_backend()) for wave in cohort.waves]
        else:
            waves = [one.tensors for one in self._waves]
        tensors = itertools.chain(*waves)
        return {id(one.held.param): Ownership(one.name, one.shape, one.owner, one.holders) for one in tensors}

    def owners(self) -> dict[str, int]:
        """The rank that steps each tensor that must be whole, by canonical name. Ask once the model is wrapped.

        Example:
            optimizer.owners()["model.layers.0.mlp.up_proj.weight"]  # 3
        """
        return {one.name: one.owner for one in self.ownerships().values()}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._makers:
            raise ConfigError("A WholeTensorOptimizer's groups are its plan's. Make a new plan, and build another.")
        super().add_param_group(param_group)

    def consolidate_state_dict(self) -> None:
        """Under DDP or ZeRO stage 0, make the first rank's `state_dict()` one that every rank can load. Collective.

        The other owners' state stays in that rank's host memory until the next step. Where the weights are sharded it
        does nothing. The checkpoints of accelerate, Lightning, Trainer and DeepSpeed call it by themselves.

        Example:
            optimizer.consolidate_state_dict()
            if rank == 0:
                torch.save(optimizer.state_dict(), "optimizer.pt")
        """
        self._consolidate(also_sharded=False)

    def _consolidate(self, also_sharded: bool) -> None:
        if not self.has_stepped:
            return
        if self._waves is None:  # it has been loaded, and has not stepped since
            self._waves = self._connect(set())
        for waves in self._waves:
            if also_sharded or waves.is_unsharded:
                for member, state in waves.gather_states(self._state_of):
                    self._set_state(member, state)
        self._is_consolidated = True

    def _consolidate_for_save_state(self) -> None:
        if self._is_consolidated or not self.has_stepped:
            return
        # Some scripts call it on the first rank alone. This names the others, where the collective would only hang.
        open_ranks("save_state with a WholeTensorOptimizer", None, None).barrier()
        self._consolidate(also_sharded=False)

    def state_dict(self) -> dict[str, Any]:
        """This rank's part, for this rank of the same job. `distgroups.save` stores what any job can load.

        Example:
            torch.save(optimizer.state_dict(), f"optimizer-{rank}.pt")
        """
        collector = surroundings.collector_on_stack()
        if collector is Collector.FSDP1 and self._waves:
            raise CheckpointError(
                "FSDP1 can collect only optimizer state that is laid out like its flat shards, and that of "
                "WholeTensorOptimizer is whole on each tensor's owner. Use distgroups.save or distgroups.Checkpoints."
            )
        if collector is Collector.FULL:
            self._consolidate(also_sharded=True)
        elif collector is Collector.FIRST_RANK:
            self._consolidate_for_save_state()
        # With whole weights on every rank, scripts and frameworks store the first rank's state dict alone.
        unsharded = [member for waves in self._waves or () if waves.is_unsharded for member in waves.tensors]
        if this_rank() == 0 and any(OWNER_FIELD in self._state_of(member) for member in unsharded):
            warn(
                "This state_dict() of WholeTensorOptimizer lacks the tensors that other ranks own, so alone it cannot "
                "resume the run. Use distgroups.save, or call consolidate_state_dict() on every rank first."
            )
        state_dict = super().state_dict()
        if collector is Collector.SHARDED and not unsharded:  # then it has the keys that the optimizer itself stores
            state_dict["state"] = {key: {} if OWNER_FIELD in one else one for key, one in state_dict["state"].items()}
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """If it lacks the state of a tensor that this rank owns, the next `step` raises on every rank.

        Example:
            optimizer.load_state_dict(torch.load(f"optimizer-{rank}.pt"))
        """
        param_groups = self.param_groups
        super().load_state_dict(state_dict)
        # torch makes new groups, and the delegates have the old ones.
        for param_group, loaded in zip(param_groups, self.param_groups, strict=True):
            param_group.update(options_of(loaded))
        self.param_groups = param_groups
        self.has_stepped = bool(self.state)
        self._is_consolidated = False
