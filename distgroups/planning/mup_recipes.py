"""The muP family. These cover the optimizer's side only; docs/recipes.md says what the model must do.

Each factor is derived from the options that the whole plan sets, so `muon()` may stand before or after them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal

from distgroups.base.errors import PlanError
from distgroups.catalog import Catalog, Entry
from distgroups.planning import muon_scaling
from distgroups.planning.common_recipes import is_vector, power, refuse_entries, require_positive, require_targets
from distgroups.planning.muon_recipes import hidden_matrices
from distgroups.planning.muon_scaling import MATCH_RMS, ORIGINAL, Settings, assume_adjustment, is_for_muon
from distgroups.planning.options import LABEL, check_factor, is_rate
from distgroups.planning.rules import Recipe, Rule
from distgroups.planning.selectors import Selector, where

Family = Literal["adam", "adamw", "sgd"]
_MUP_TYPES = ("weight", "bias", "norm", "output")


def _is_sgd(optimizer: str) -> bool:
    if optimizer not in ("adam", "adamw", "sgd"):
        raise PlanError(f'optimizer is "adam", "adamw" or "sgd", not {optimizer!r}.')
    return optimizer == "sgd"


def _refuse_sgds_rate_for_adamw(entry: Entry, settings: Settings) -> None:
    if settings.get(LABEL) == "adamw":
        raise PlanError(
            f"{entry.name} is planned for AdamW, and would get SGD's rate. "
            'Leave out "sgd", or give the tensors that SGD steps another optimizer label.'
        )


def _has_no_inputs(entry: Entry) -> bool:
    return _umup_fan_in(entry) == 0


def _umup_fan_in(entry: Entry) -> int:
    return entry.shape[0] if entry.ndim == 1 else math.prod(entry.shape[1:])


def _umup_width_factor(entry: Entry, output_scale: bool) -> float:
    if entry.tags["mup_type"] == "weight":
        return _umup_fan_in(entry) ** (0.5 if output_scale else -0.5)
    if output_scale and entry.tags["mup_type"] != "output":
        return entry.shape[0] if entry.shape else 1
    return 1


def _check_umup_tags(catalog: Catalog, allow_untagged: bool) -> None:
    tagged = where(tag="mup_type")
    if not allow_untagged:
        remedy = "Tag them (distgroups.Parameter, or overrides), or pass allow_untagged=True."
        refuse_entries(catalog.select(~tagged), "have no mup_type tag", remedy)
    require_targets(catalog, tagged, "tensors with a mup_type tag")
    strange = (entry for entry in catalog.select(tagged) if entry.tags["mup_type"] not in _MUP_TYPES)
    refuse_entries(strange, "have an unknown mup_type", f"It is one of {', '.join(_MUP_TYPES)}.")
    depthless = (entry for entry in catalog.select(tagged) if not is_rate(entry.tags.get("mup_scaling_depth") or 1))
    refuse_entries(depthless, "have a mup_scaling_depth that is not a depth", "It is a number above zero, or None.")
    shapeless = where(tag={"mup_type": "weight"}) & (~where(ndim=(1, 2, 3)) | where(test=_has_no_inputs))
    refuse_entries(catalog.select(shapeless), "have no fan-in in u-muP", "A weight has 1, 2 or 3 dimensions.")


def umup(
    optimizer: Literal["adam", "adamw", "sgd", "muon"] = "adam",
    independent_decay: bool = True,
    *,
    readout_constraint: Literal["to_output_scale"] | None = None,
    allow_untagged: bool = False,
    experts: bool = False,
) -> Recipe:
    """u-muP, from the `mup_type` and `mup_scaling_depth` tags, as the `unit-scaling` package computes it.

    With `independent_decay`, each group's weight decay is divided by its final lr.

    Matrices that are planned for Muon get the depth factor, and take the steps of ``adjust_lr_fn="match_rms_adamw"``
    whichever `adjust_lr_fn` the plan has. "muon" is "adam" that also labels the hidden matrices, and `experts`, for it.

    Example:
        >>> layer = nn.Linear(16, 4, bias=False)
        >>> layer.weight = dg.Parameter(layer.weight.data, mup_type="weight", mup_scaling_depth=None)
        >>> dg.Plan(dg.Catalog.of(layer), dg.recipes.umup(), lr=1.0).options("weight")["lr"]
        0.25
    """
    if readout_constraint not in (None, "to_output_scale"):
        raise PlanError(f'readout_constraint is None or "to_output_scale", not {readout_constraint!r}.')
    if optimizer not in ("adam", "adamw", "sgd", "muon"):
        raise PlanError(f'optimizer is "adam", "adamw", "sgd" or "muon", not {optimizer!r}.')
    if experts and optimizer != "muon":
        raise PlanError('experts=True says that Muon steps the experts, so it needs optimizer="muon".')
    output_scale = optimizer == "sgd" and readout_constraint is not None
    tagged = where(tag="mup_type")
    for_muon = hidden_matrices(experts)

    def factors(entry: Entry, settings: Settings) -> Settings:
        depth = (entry.tags.get("mup_scaling_depth") or 1) ** -0.5
        if is_for_muon(settings):
            return {"lr": depth * muon_scaling.umup_factor(entry, settings)}
        if optimizer == "sgd":
            _refuse_sgds_rate_for_adamw(entry, settings)
        return {"lr": depth * _umup_width_factor(entry, output_scale)}

    def write(catalog: Catalog) -> Iterator[Rule]:
        _check_umup_tags(catalog, allow_untagged)
        if optimizer == "muon":
            require_targets(catalog, tagged & for_muon, "hidden matrices")
            yield (tagged & for_muon).set(optimizer="muon")
        yield assume_adjustment(tagged, MATCH_RMS)
        yield Rule(tagged, "scale", {}, derive=factors)
        if independent_decay:
            yield Rule(where(), "per_lr", {"weight_decay": None})

    # As in unit-scaling. AdamW's own default of 0.01 would be neither asked for nor independent.
    return Recipe("umup()" if optimizer == "adam" else f"umup({optimizer!r})", write, {"weight_decay": 0.0})


def _width_ratios(entry: Entry, base: Entry) -> list[float]:
    return [size / base_size for size, base_size in zip(entry.shape, base.shape, strict=True) if size != base_size]


def _has_counterpart(entry: Entry, base_catalog: Catalog) -> bool:
    if entry.name not in base_catalog:
        return False
    base = base_catalog[entry.name]
    is_empty_in_one = base.shape != entry.shape and 0 in (base.numel, entry.numel)
    return base.ndim == entry.ndim and not is_empty_in_one


def _check_against_base(entries: list[Entry], base_catalog: Catalog) -> None:
    unmatched = [entry for entry in entries if not _has_counterpart(entry, base_catalog)]
    refuse_entries(unmatched, "have no counterpart in the base model", "It must differ in width alone.")
    widths = {entry.name: len(_width_ratios(entry, base_catalog[entry.name])) for entry in entries}
    too_wide = [entry for entry in entries if widths[entry.name] > 2]
    refuse_entries(too_wide, "have over two widths", "muP covers at most two.")
    matrices = [entry for entry in entries if widths[entry.name] == 2]
    unknown = [entry for entry in matrices if not entry.fan_in or not base_catalog[entry.name].fan_in]
    refuse_entries(unknown, "have two widths and an unknown fan_in", "Give it through overrides, in both catalogs.")


def _mup_factor(entry: Entry, base: Entry, sgd: bool) -> float:
    ratios = _width_ratios(entry, base)
    if len(ratios) < 2:
        return math.prod(ratios) if sgd else 1.0
    fan_in_ratio = entry.fan_in / base.fan_in  # type: ignore[operator]
    fan_out_ratio = math.prod(ratios) / fan_in_ratio
    return fan_out_ratio / fan_in_ratio if sgd else 1 / fan_in_ratio


def _usually_scaled(sgd: bool) -> Selector:
    """What `mup` scales in a model whose hidden sizes all grow alike, as far as the roles tell."""
    hidden = where(component="backbone", kind="weight") & ~where(test=is_vector)
    hidden &= ~where(role=("embedding", "head", "normalization", "router", "adapter"))
    return ~hidden & ~where(role=("head", "router"), kind="bias") if sgd else hidden


def mup(base_catalog: Catalog, optimizer: Family = "adam", *, scale_decay: bool = True) -> Recipe:
    """muP, against the catalog of a base model of the same depth. A dimension that differs is a width.

    Decay is scaled against the lr, which keeps their product; ``scale_decay=False`` leaves it alone. Matrices that are
    planned for Muon get the factor that suits the plan's `adjust_lr_fn`. At the base width every factor is 1.

    Example:
        >>> base, wide = (dg.Catalog.of(nn.Linear(width, width)) for width in (8, 32))
        >>> dg.Plan(wide, dg.recipes.mup(base, scale_decay=False), lr=1.0).options("weight")["lr"]
        0.25
    """
    sgd = _is_sgd(optimizer)
    if not isinstance(base_catalog, Catalog):
        raise PlanError("mup takes the base model's catalog: mup(Catalog.of(base_model)).")

    def factors(entry: Entry, settings: Settings) -> Settings:
        if is_for_muon(settings):
            lr = muon_scaling.mup_factor(entry, base_catalog[entry.name], settings)
        else:
            if sgd:
                _refuse_sgds_rate_for_adamw(entry, settings)
            lr = _mup_factor(entry, base_catalog[entry.name], sgd)
        return {"lr": lr, "weight_decay": 1 / lr} if scale_decay else {"lr": lr}

    def write(catalog: Catalog) -> Iterator[Rule]:
        entries = [entry for entry in catalog if entry.trainable]
        _check_against_base(entries, base_catalog)
        if all(entry.shape == base_catalog[entry.name].shape for entry in entries):
            # Nothing shows which dimensions are widths, but a sweep's runs are easier to compare with like groups.
            yield Rule(_usually_scaled(sgd), "set_apart", {"base_width": None})
        yield assume_adjustment(where(), ORIGINAL)
        yield Rule(where(), "scale", {}, derive=factors)

    return Recipe(f"mup({optimizer!r})", write)


def completep(width_ratio: float, depth_ratio: float, alpha: float = 1) -> Recipe:
    """CompleteP (arXiv 2505.01618) for AdamW. It scales eps, so the plan needs a default for that.

    Matrices that are planned for Muon get the width factor that suits the plan's `adjust_lr_fn`.

    Example:
        >>> recipe = dg.recipes.completep(width_ratio=4, depth_ratio=2)
        >>> plan = dg.Plan(dg.Catalog.of(encoder), recipe, lr=1.0, weight_decay=0.1, eps=1e-8)
        >>> plan.options("layers.0.linear1.weight")["lr"]
        0.25
    """
    require_positive("width_ratio", width_ratio)
    require_positive("depth_ratio", depth_ratio)
    check_factor("alpha", alpha)
    blocks = where(test=lambda entry: entry.layer is not None)
    matrices = blocks & ~where(test=is_vector) & ~where(kind="bias") & ~where(role=("normalization", "embedding"))

    def width_factors(entry: Entry, settings: Settings) -> Settings:
        if is_for_muon(settings):
            lr = muon_scaling.factor_for_growth(entry, settings, width_ratio)
            return {"lr": lr, "weight_decay": 1 / lr}
        return {"lr": 1 / width_ratio, "weight_decay": width_ratio} if matrices(entry) else {}

    def write(catalog: Catalog) -> Iterator[Rule]:
        require_targets(catalog, blocks, "repeated blocks. Give the parameters a layer through overrides")
        yield blocks.scale(lr=power(depth_ratio, alpha - 1), eps=power(depth_ratio, -alpha) / width_ratio)
        yield assume_adjustment(where(), ORIGINAL)
        yield Rule(where(), "scale", {}, derive=width_factors)

    return Recipe(f"completep({width_ratio:g}, {depth_ratio:g}, alpha={alpha:g})", write)
