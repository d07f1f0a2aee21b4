"""`Layout`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch.distributed as dist

from distgroups.base.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How ranks rightly differ. Without one, every rank must have the same model and the same replicas.

    Pass it as ``layout=`` to each collective call and integration. DeepSpeed's own experts and pipeline
    stages are recognised without it.

    Attributes:
        stage: This rank's pipeline stage. Only ranks of one stage must have the same model.
        shared: Ties across ranks: a label that they agree on, and this rank's name for its copy.
        local: A selector of parameters that are different tensors on each rank, such as hand-placed experts.
        group: The process group that takes part. By default, all ranks.
        names: For checkpoints: what this rank's modules or tensors are called in the whole model, as in
            ``{"experts.0": "experts.6"}``. The longest key that begins a name is replaced.
        part: For checkpoints: ``(index, count)``, if each `local` tensor is one of `count` equal parts of a
            larger one, cut along the first dimension. That is how fused experts are placed.

    Example:
        >>> layout = dg.Layout(local=dg.where(role="head"))  # each rank has a head of its own
        >>> dg.verify(plan, model, optimizer, layout=layout).ok
        True
    """

    stage: int | str | None = None
    shared: Mapping[str, str] = dataclasses.field(default_factory=dict)
    local: Callable[[Any], Any] | None = None
    group: dist.ProcessGroup | None = None
    names: Mapping[str, str] | None = None
    part: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shared, Mapping):
            raise ConfigError(
                f'shared maps a label to a parameter\'s name, as in {{"table": "lm_head.weight"}}, not {self.shared!r}.'
            )
        if self.local is not None and not callable(self.local):
            raise ConfigError(f'local is a selector, as in where("*.experts.*"), not {self.local!r}.')
        if self.names is not None and not _maps_text_to_text(self.names):
            raise ConfigError(f'names maps a name to a name, as in {{"experts.0": "experts.6"}}, not {self.names!r}.')
        if self.part is not None and not _is_index_and_count(self.part):
            raise ConfigError(f"part is (index, count) with 0 <= index < count, not {self.part!r}.")
        if self.part is not None and self.local is None:
            raise ConfigError('part needs local= to say which tensors are parts, as in local=where("*.experts.*").')

    def local_names(self, catalog: Iterable[Any]) -> set[str]:
        """The canonical names of the catalog's entries that `local` selects."""
        if self.local is None:
            return set()
        return {entry.name for entry in catalog if self.local(entry)}


def _maps_text_to_text(names: Any) -> bool:
    return isinstance(names, Mapping) and all(isinstance(text, str) for text in [*names, *names.values()])


def _is_index_and_count(part: Any) -> bool:
    if not isinstance(part, tuple | list) or [type(number) for number in part] != [int, int]:
        return False
    index, count = part
    return 0 <= index < count


def resolve_layout(layout: Layout | None) -> Layout:
    if not isinstance(layout, Layout | None):
        raise ConfigError(f"layout must be a distgroups.Layout, not a {type(layout).__name__}.")
    return layout or Layout()
