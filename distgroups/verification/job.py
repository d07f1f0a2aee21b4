"""What the checks look at on one rank."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch import nn

from distgroups.backends import LiveModel, OptimizerAdapter, OptimizerParam, TensorRef, open_optimizers
from distgroups.backends.optimizers import open_master_keepers
from distgroups.base.errors import ConfigError
from distgroups.catalog import Catalog, changes
from distgroups.planning import Plan, catalog_of
from distgroups.ranks.collectives import Ranks
from distgroups.ranks.hashes import replicas_key
from distgroups.sharding.layout import Layout
from distgroups.sharding.pieces import Piece, is_made_of_others
from distgroups.verification import averages, values
from distgroups.verification.coverage import NotChecked
from distgroups.verification.training.look import Look
from distgroups.verification.training.peers import Peers

CATALOG_STALE_NAME = "catalog-stale"


class Needs(enum.Flag):
    """What a check cannot run without."""

    NOTHING = 0
    PLAN = enum.auto()  # and not only a catalog
    MODEL = enum.auto()
    PARAMS = enum.auto()  # a model that the catalog still describes
    OPTIMIZER = enum.auto()  # as PARAMS, with optimizers whose parameters are known
    VALUES = enum.auto()  # as PARAMS, with leave to read the weights
    PEERS = enum.auto()  # more ranks than one
    TRAINING = enum.auto()  # as OPTIMIZER, just before a step of a watched job


class Job:
    """The arguments of `verify`, and what several checks work out from them. Nothing here is collective.

    `has` says which members a check may use. `not_checked` says in words what it lacks.
    """

    def __init__(
        self,
        plan_or_catalog: Plan | Catalog,
        model: nn.Module | None,
        optimizer: Any,
        read_values: bool,
        ignored: frozenset[str],
        layout: Layout,
        ranks: Ranks,
        peers: Peers | None = None,
    ) -> None:
        """With `peers`, only the ranks and the tensors that a wrapper joins are expected to agree."""
        if model is None and (optimizer is not None or layout.shared):
            raise ConfigError("verify needs the model to check an optimizer or shared tensors.")
        self.catalog = catalog_of(plan_or_catalog)
        self.ignored = ignored
        self.layout = layout
        self.ranks = ranks
        self.stage = self.catalog.stage if layout.stage is None else layout.stage
        # Equal on the ranks that must have the same model. Beyond its peers there may be other stages, or other jobs.
        self.scope = str(self.stage) if peers is None else f"{self.stage}/{replicas_key(peers.ranks)}"
        self.replaced_names: frozenset[str] = frozenset()  # of ties that to_empty() or the like was seen to break
        self._peers = peers
        self.arguments = {
            "plan given": isinstance(plan_or_catalog, Plan),
            "model given": model is not None,
            "optimizer given": optimizer is not None,
            "values": read_values,
            "ignore": sorted(ignored),
        }
        self._plan_or_catalog = plan_or_catalog
        self._averaged_copy = averages.copy_inside(self.catalog, model)
        self._model = model if self._averaged_copy is None else self._averaged_copy
        self._optimizer = optimizer
        self.has = Needs.PEERS if ranks.size > 1 else Needs.NOTHING
        self.not_checked = [NotChecked(code, "ignored") for code in sorted(ignored)]
        self._take_stock(read_values)

    def add_training(self, look: Look) -> None:
        self._look = look
        self.has |= Needs.TRAINING

    @property
    def training(self) -> Look:
        assert Needs.TRAINING in self.has, "the check must declare Needs.TRAINING"
        return self._look

    def _take_stock(self, read_values: bool) -> None:
        if isinstance(self._plan_or_catalog, Plan):
            self.has |= Needs.PLAN
        elif self._peers is None:  # a watched job has a plan if there is anything to plan
            self.not_checked.append(NotChecked("options and groups", "a catalog was given, not a plan"))
        if self._model is None:
            self.not_checked.append(NotChecked("ties, values and the optimizer", "no model was given"))
            return
        self.has |= Needs.MODEL
        if self.stale_changes and CATALOG_STALE_NAME not in self.ignored:
            self.not_checked.append(NotChecked("values and the optimizer", "the catalog does not describe this model"))
            return
        self.has |= Needs.PARAMS
        why_no_optimizer = self._why_no_optimizer()
        if why_no_optimizer is None:
            self.has |= Needs.OPTIMIZER
        else:
            self.not_checked.append(NotChecked("the optimizer", why_no_optimizer))
        if read_values:
            self.has |= Needs.VALUES
        else:
            self.not_checked.append(
                NotChecked("replicas, NaN and inf, shared memory, meta tensors and master weights", "values=False")
            )

    def _why_no_optimizer(self) -> str | None:
        if not self.optimizers:
            return "none was given"
        if self._averaged_copy is not None:
            return "it does not step an AveragedModel"
        reasons = (optimizer.why_params_unknown() for optimizer in self.optimizers)
        return next((reason for reason in reasons if reason is not None), None)

    @property
    def plan(self) -> Plan:
        assert isinstance(self._plan_or_catalog, Plan), "the check must declare Needs.PLAN"
        return self._plan_or_catalog

    @functools.cached_property
    def live(self) -> LiveModel:
        assert self._model is not None, "the check must declare Needs.MODEL"
        return LiveModel(self._model)

    @functools.cached_property
    def stale_changes(self) -> list[changes.Change]:
        """How the model has changed since it was cataloged, broken ties aside."""
        found = averages.changes_beside_averages(self.catalog, self.live)
        return [change for change in found if not change.untied]

    @functools.cached_property
    def params(self) -> dict[str, torch.Tensor]:
        """The live parameters, by canonical name. If a stale catalog is ignored, some of its names may be missing."""
        refs: dict[int, TensorRef] = {}
        for entry in self.catalog:
            ref = self.live.parameters.get(entry.name)
            if ref is not None:
                refs.setdefault(id(ref.tensor), ref)
        return {ref.name: ref.tensor for ref in refs.values()}

    @functools.cached_property
    def averaged_names(self) -> set[str]:
        return averages.averaged_names(self.live)

    @functools.cached_property
    def local_names(self) -> set[str]:
        """The parameters of which each rank has its own. Whatever is uncoupled from the peers may be hand-placed."""
        declared = self.layout.local_names(self.catalog)
        if self._peers is None:
            return declared
        return declared | {entry.name for entry in self.catalog if entry.name in self._peers.uncoupled_names}

    @functools.cached_property
    def rank_specific_names(self) -> set[str]:
        """The parameters that may rightly differ by rank: local ones, and averages, which one rank may keep."""
        return self.local_names | self.averaged_names

    @functools.cached_property
    def pieces(self) -> dict[str, Piece]:
        """This rank's piece of each parameter that has values to read."""
        return {name: piece for name, piece in self._all_pieces.items() if not is_made_of_others(piece.data)}

    @functools.cached_property
    def opaque_names(self) -> list[str]:
        """The parameters whose values cannot be read, such as those that torchao has quantized."""
        return [name for name in self._all_pieces if name not in self.pieces]

    @functools.cached_property
    def _all_pieces(self) -> dict[str, Piece]:
        return {name: self.live.piece(param) for name, param in self.params.items() if not param.is_meta}

    @functools.cached_property
    def optimizers(self) -> list[OptimizerAdapter]:
        return open_optimizers(self.live, self._optimizer)

    @functools.cached_property
    def weight_scans(self) -> values.WeightScans:
        replicated = [name for name, piece in self.pieces.items() if piece.is_replicated and Needs.PEERS in self.has]
        return values.scan_weights(self.pieces, [name for name in replicated if name not in self.rank_specific_names])

    @functools.cached_property
    def masters(self) -> values.Masters:
        found = values.Masters([], [], {}, [])
        for optimizer in open_master_keepers(self.live, self.optimizers):
            why_unreadable = optimizer.why_state_unreadable()
            if why_unreadable is not None:
                found.why_not_compared.append(why_unreadable)
                continue
            copies = {name: held for name, held in self.named_params(optimizer) if held.has_master}
            if not optimizer.masters_match_weights():
                found.why_not_compared.append("they settle at the first step")
                found.unconfirmed.update({name: held.stepped_piece() for name, held in copies.items()})
                continue
            found.compared.extend(copies)
            for name, held in copies.items():
                if not values.rounds_to(held.stepped_piece(), self.live.piece(held.param)):
                    found.differing.append(name)
                    found.unconfirmed[name] = held.stepped_piece()
        return found

    def name_of(self, tensor: torch.Tensor) -> str | None:
        """The canonical name of a live parameter. None if the model does not use the tensor."""
        return self._names.get(id(tensor))

    def named_params(self, optimizer: OptimizerAdapter) -> list[tuple[str, OptimizerParam]]:
        """Those of an optimizer's parameters that are the model's."""
        return [(self._names[id(held.param)], held) for held in optimizer.params if id(held.param) in self._names]

    @functools.cached_property
    def live_options(self) -> dict[str, dict[str, Any]]:
        """The current options of each parameter's optimizer group, by name."""
        found = {}
        for optimizer in self.optimizers:
            indices = range(len(optimizer.param_groups))
            by_group = [dict(sorted(optimizer.options(index).items())) for index in indices]
            found.update({name: by_group[held.group_index] for name, held in self.named_params(optimizer)})
        return found

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        # The other half of a broken tie is reported as that, so it keeps a name here and is no stranger.
        aliases = {id(ref.tensor): name for name, ref in self.live.parameters.items()}
        return aliases | {id(param): name for name, param in self.params.items()}
