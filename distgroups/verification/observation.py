"""All that one rank sees, gathered without talking to the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from distgroups._checksum import by_holders, checksums
from distgroups._errors import ConfigError
from distgroups._exchange import Ranks, short_hash
from distgroups._pieces import Piece, dtype_name
from distgroups._text import name_list
from distgroups.backends import LiveModel, LiveOptimizer
from distgroups.catalog import Catalog, Entry
from distgroups.catalog.changes import Outline
from distgroups.catalog.ties import is_unset
from distgroups.planning import Plan, catalog_of
from distgroups.verification import optimizers, structure
from distgroups.verification.codes import Fault


class Observation:
    """`outlines` must agree between the ranks that have the same key; `faults` are wrong on their own."""

    def __init__(self, ranks: Ranks, subject: Plan | Catalog, stage: int | str | None) -> None:
        self._ranks = ranks
        self.catalog = catalog_of(subject)
        self.plan = subject if isinstance(subject, Plan) else None
        self.stage = self.catalog.stage if stage is None else stage
        self.outlines: dict[str, Outline] = {}
        self.faults: dict[str, list[Fault]] = defaultdict(list)
        self.skipped: list[str] = []
        self.shared: dict[str, dict[str, Any]] = {}
        self.outlines[f"catalog/{self.stage}"] = self.catalog.outline()
        if self.plan is None:
            self.skipped.append("options and groups (a catalog was given, not a plan)")
        else:
            self.outlines[f"plan/{self.stage}"] = {
                name: {**dict(sorted(group.options.items())), "group": group.id}
                for group in self.plan.layout
                for name in group.names
            }

    def summary(self) -> dict[str, Any]:
        """Its size does not depend on the number of tensors."""
        return {
            "hashes": {key: short_hash(outline) for key, outline in self.outlines.items()},
            "faults": {code: short_hash(faults) for code, faults in self.faults.items()},
            "skipped": self.skipped,
            "shared": self.shared,
            "stage": self.stage,
        }

    def look(
        self, model: nn.Module | None, optimizer: Any, values: bool, local: Callable[[Entry], Any] | None,
        shared: Mapping[str, str],
    ) -> None:  # fmt: skip
        given = {"plan": self.plan, "model": model, "optimizer": optimizer}
        self.outlines["arguments"] = {"": {**{f"{k} given": v is not None for k, v in given.items()}, "values": values}}
        if model is None:
            if optimizer is not None or shared:
                raise ConfigError("verify needs the model to check an optimizer or shared tensors.")
            self.skipped.append("ties, values and the optimizer (no model was given)")
            return
        live = LiveModel(model)
        self._add(structure.check_structure(self.catalog, live))
        self.outlines[f"model/{self.stage}"] = {
            name: {"dtype": dtype_name(site.tensor.dtype)} if site.persistent else {}
            for name, site in (live.parameters | live.buffers).items()
        }
        if "catalog-stale" in self.faults:
            self.skipped.append("values and the optimizer (the catalog does not describe this model)")
            return
        params = {entry.name: live.parameters[entry.name].tensor for entry in self.catalog}
        opened = live.optimizers(optimizer)
        # The other half of a broken tie has been reported; do not report it again as a stranger.
        names = {id(site.tensor): name for name, site in live.parameters.items()}
        names.update({id(param): name for name, param in params.items()})
        self._look_at_optimizers(live, names, opened)
        pieces: dict[str, Piece] = {}
        if values:
            pieces = self._look_at_values(live, names, opened, local)
        else:
            self.skipped.append("replicas, shared memory, meta tensors and master weights (values=False)")
        declared = {label: names[id(tensor)] for label, (tensor, _) in live.tied_across_stages().items()}
        for label, name in (declared | {label: self.catalog[name].name for label, name in shared.items()}).items():
            self._share(label, name, pieces.get(name))

    def _add(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self.faults[fault.code].append(fault)

    def _look_at_optimizers(self, live: LiveModel, names: dict[int, str], opened: list[LiveOptimizer]) -> None:
        if not opened:
            self.skipped.append("the optimizer (none was given)")
            return
        self._add(optimizers.check_members(self.catalog, self.plan, names, opened))
        outline = self.outlines[f"optimizer/{self.stage}"] = {}
        for optimizer in opened:
            self._add(optimizers.check_suitability(live, names, optimizer))
            options = [dict(sorted(optimizer.options(index).items())) for index in range(len(optimizer.groups))]
            outline.update({names[id(s.param)]: options[s.group] for s in optimizer.slots if id(s.param) in names})
        if self.plan is not None:
            self._add(optimizers.check_options(self.plan, names, opened))
            self._add(optimizers.check_excluded(self.plan, live))
            if not any(options.get("lr") or "initial_lr" in options for options in outline.values()):
                self.skipped.append("the ratios of the learning rates (all are 0; verify again during the warm-up)")

    def _look_at_values(
        self,
        live: LiveModel,
        names: dict[int, str],
        opened: list[LiveOptimizer],
        local: Callable[[Entry], Any] | None,
    ) -> dict[str, Piece]:
        self._add(
            Fault("on-meta", (name,)) for name, site in (live.parameters | live.buffers).items() if site.tensor.is_meta
        )
        unsaved = (site for site in live.buffers.values() if not site.persistent and not site.tensor.is_meta)
        self._add(Fault("buffer-unset", (site.name,)) for site in unsaved if is_unset(site.tensor))
        tensors = {entry.name: live.parameters[entry.name].tensor for entry in self.catalog}
        pieces = {name: live.piece(tensor) for name, tensor in tensors.items() if not tensor.is_meta}
        self._add(structure.check_memory({name: piece.data for name, piece in pieces.items()}))
        for optimizer in live.masters(opened):
            if optimizer.unreachable or (optimizer.masters_ahead and live.before_first_step):
                self.skipped.append(f"master weights ({optimizer.unreachable or 'they settle at the first step'})")
            else:
                self._add(optimizers.check_masters(live, names, optimizer))
        if len(self._ranks.members) == 1:
            self.skipped.append("agreement between ranks (there is only one)")
            return {}
        if buffers := [buffer.name for buffer in self.catalog.buffers if buffer.persistent]:
            self.skipped.append(f"the values of {name_list(buffers, 2)} (buffers may rightly differ by rank)")
        own = {entry.name for entry in self.catalog.select(local)} if local is not None else set()
        if own:
            self.skipped.append(f"replicas of {name_list(sorted(own), 2)} (declared local)")
        alone = {name for name, piece in pieces.items() if not piece.is_replicated}
        if alone:
            self.skipped.append("replicas of sharded tensors and experts that no second rank holds")
        compared = {name: piece for name, piece in pieces.items() if name not in own and name not in alone}
        for key, sums in by_holders(compared).items():
            self.outlines[f"replicas/{self.stage}/{key}"] = {name: {"checksum": n} for name, n in sums.items()}
        return pieces

    def _share(self, label: str, name: str, piece: Piece | None) -> None:
        planned = self.plan.options(name) if self.plan else {}
        current = self.outlines.get(f"optimizer/{self.stage}", {}).get(name, {})
        options = {key: current.get(key, value) for key, value in planned.items()}
        options.update({key: current[key] for key in ("lr", "weight_decay") if key in current})
        self.shared[label] = {"name": name, "options": sorted(options.items()), "copy": None, "checksum": 0}
        if piece is not None and piece.region.numel:
            # The pieces of one sharded copy add up. A whole copy stands alone.
            rank = self._ranks.rank
            copy = (
                f"rank {rank}" if piece.region.is_whole else f"{self.stage}/{sorted(piece.holders or ()).index(rank)}"
            )
            self.shared[label].update(copy=copy, checksum=checksums([piece])[0])
