"""Recipes for decay, depth and adapters."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from distgroups.base.errors import PlanError, warn
from distgroups.base.text import name_list
from distgroups.catalog import Catalog, Entry, Registration
from distgroups.catalog.stacks import is_inside
from distgroups.catalog.tags import NO_DECAY
from distgroups.planning import conditions, options
from distgroups.planning.rules import Recipe, Rule
from distgroups.planning.selectors import Selector, where


def require_positive(name: str, number: Any) -> None:
    if not options.is_rate(number) or number == 0:
        raise PlanError(f"{name} must be a finite number above zero, not {number!r}.")


def power(base: float, exponent: float) -> float:
    try:
        return float(base) ** exponent
    except OverflowError:
        raise PlanError(f"The factor {base:g} to the power {exponent} is too large for a float.") from None


def require_targets(catalog: Catalog, selector: Selector, what: str) -> None:
    if not any(entry.trainable and selector(entry) for entry in catalog):
        raise PlanError(f"the model has no trainable {what}.")


def refuse_entries(entries: Iterable[Entry], problem: str, remedy: str) -> None:
    """Raise if any of the entries is trainable."""
    names = [entry.name for entry in entries if entry.trainable]
    if names:
        raise PlanError(f"{name_list(names)} {problem}. {remedy}")


def is_vector(entry: Entry) -> bool:
    """True also of a (1, 1, n) gain, but not of a layer's weight that happens to have one output."""
    return entry.ndim < 2 or (entry.fan_in is None and entry.numel == max(entry.shape))


def no_decay(embeddings: bool = False) -> Recipe:
    """No weight decay for biases, norms, other vectors and scalars, and whatever the model exempts itself.

    Example:
        >>> dg.Plan(catalog, dg.recipes.no_decay(), lr=0.1, weight_decay=0.1).options("norm.weight")
        {'lr': 0.1, 'weight_decay': 0.0}
    """
    exempt = where(kind="bias") | where(role="normalization") | where(test=is_vector) | where(tag=NO_DECAY)
    if embeddings:
        exempt |= where(role="embedding")
    name = "no_decay(embeddings=True)" if embeddings else "no_decay()"
    return Recipe(name, lambda catalog: [exempt.set(weight_decay=0.0)])


def layer_decay(
    rate: float, min_scale: float = 0, *, num_layers: int | None = None, stack: str | None = None
) -> Recipe:
    """Multiply lr by `rate` for each step down from the head, but by no less than `min_scale` in all.

    The input side has id 0, block k has k + 1, and the head is last. A tensor between or after the blocks,
    such as the final norm, joins the block before it. A pipeline stage needs the whole `num_layers`.

    With `stack`, such as "language_model", it counts that module's blocks alone, and changes nothing outside it.

    Example:
        >>> plan = dg.Plan(dg.Catalog.of(encoder), dg.recipes.layer_decay(0.5), lr=1.0)
        >>> [plan.options(f"layers.{layer}.linear1.weight")["lr"] for layer in range(2)]
        [0.25, 0.5]
    """
    require_positive("rate", rate)
    options.check_factor("min_scale", min_scale)
    if not isinstance(num_layers, int | None):
        raise PlanError(f"num_layers is a whole number, not {num_layers!r}.")
    if not isinstance(stack, str | None):
        raise PlanError(f"stack is one module's path, not {stack!r}. For several, use the recipe once for each.")

    def write(catalog: Catalog) -> Iterator[Rule]:
        if stack is None:
            _warn_of_towers(catalog)
            registrations = {entry.name: entry.registrations[0] for entry in catalog}
        else:
            registrations = _registrations_in_stack(catalog, stack)
        found = 1 + max((one.layer for one in registrations.values() if one.layer is not None), default=-1)
        if num_layers is None and catalog.stage is not None:
            raise PlanError("a pipeline stage cannot tell how deep the whole model is. Pass num_layers.")
        blocks = found if num_layers is None else num_layers
        if not blocks:
            raise PlanError("no repeated blocks were found. Give the parameters a layer through overrides.")
        if blocks < found:
            raise PlanError(f"num_layers is {num_layers}, but the model has {found}.")
        refuse_entries(
            (catalog[name] for name, one in registrations.items() if one.layer is None and one.component is None),
            "have neither a layer nor a component",
            'Say where they belong, as in overrides={"name": {"component": "output"}}.',
        )
        depths = _depths(registrations, blocks)
        head_depth = blocks + 1
        yield where(stack=stack).scale(lr=lambda entry: max(min_scale, power(rate, head_depth - depths[entry.name])))

    arguments = [f"{rate:g}"]
    if min_scale:
        arguments.append(f"min_scale={min_scale:g}")
    if stack is not None:
        arguments.append(f"stack={stack!r}")
    return Recipe(f"layer_decay({', '.join(arguments)})", write)


def _warn_of_towers(catalog: Catalog) -> None:
    """A decoder sits on top of its encoder, so counting on through it is meant. Towers stand side by side."""
    deep = [stack for stack in catalog.stacks if len(stack.layers) > 1]
    for lower, upper in itertools.pairwise(deep):
        is_beside = lower.name.rpartition(".")[0] != upper.name.rpartition(".")[0] and "decoder" not in upper.name
        if is_beside and upper.layers.start >= lower.layers.stop:
            warn(
                f"layer_decay counts through {lower.name} and then {upper.name}, as if they were one stack. "
                "For a model with towers, use it once for each, with stack=."
            )
            return


def _registrations_in_stack(catalog: Catalog, path: str) -> dict[str, Registration]:
    """By canonical name: each entry's first registration inside the module, with layers counted from 0 there."""
    inside: dict[str, Registration] = {}
    for entry in catalog:
        for registration in entry.registrations:
            if is_inside(registration.name, path):
                inside.setdefault(entry.name, registration)
    starts = [one.stack_start for one in inside.values() if one.layer is not None]
    if not starts:
        raise PlanError(f"there are no blocks in {path!r}.{conditions.hint('stack', path, catalog)}")
    first_layer = min(starts)
    return {
        name: one if one.layer is None else one._replace(layer=one.layer - first_layer) for name, one in inside.items()
    }


def _depths(registrations: Mapping[str, Registration], num_blocks: int) -> dict[str, int]:
    depths = {}
    latest_block_depth = num_blocks  # some models register the final norm before the blocks
    for name, one in registrations.items():
        if one.layer is not None:
            latest_block_depth = one.layer + 1
            depths[name] = latest_block_depth
        elif one.component == "input":
            depths[name] = 0
        elif one.component == "output":
            depths[name] = num_blocks + 1
        else:
            depths[name] = latest_block_depth
    return depths


def lora_plus(ratio: float) -> Recipe:
    """LoRA+: multiply the lr of every adapter's B matrix by `ratio`. Decay is untouched.

    Example:
        >>> adapter = nn.ModuleDict({"lora_A": nn.Linear(8, 2, bias=False), "lora_B": nn.Linear(2, 8, bias=False)})
        >>> dg.Plan(dg.Catalog.of(adapter), dg.recipes.lora_plus(16), lr=0.5).options("lora_B.weight")
        {'lr': 8.0}
    """
    require_positive("ratio", ratio)

    def write(catalog: Catalog) -> Iterator[Rule]:
        require_targets(catalog, where(role="adapter.b"), "adapter.b tensors. Take the catalog after applying PEFT")
        yield where(role="adapter.b").scale(lr=ratio)

    return Recipe(f"lora_plus({ratio:g})", write)
