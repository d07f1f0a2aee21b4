"""Turn a planned group into the dicts that a torch optimizer takes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from distgroups.backends import LiveModel
from distgroups.backends.models.adapter import TensorKind
from distgroups.backends.optimizers import suitability
from distgroups.planning.grouping import Group, numbered_if_repeated
from distgroups.planning.options import LABEL
from distgroups.sharding.pieces import dtype_name


def make_param_groups(
    planned: Group, params: Mapping[str, torch.Tensor], live: LiveModel, takes_flat_shards: bool
) -> list[dict[str, Any]]:
    """`params` are the members to include, by name."""
    label = planned.options.get(LABEL)
    if label is not None and not takes_flat_shards:
        is_flat = any(live.handling(param).is_flat for param in params.values())
        suitability.require_suitable([label], flat_shards=is_flat)
    param_groups = []
    for group_id, names in _split_for_backend(planned.id, params, live).items():
        members = [params[name] for name in names]
        param_group = {"params": members, "param_names": names, "group_id": group_id, "name": group_id}
        param_group.update(live.adapter(members[0]).kind(members[0]).options)
        param_group.update(planned.options)
        param_groups.append(param_group)
    return param_groups


def _split_for_backend(group_id: str, params: Mapping[str, torch.Tensor], live: LiveModel) -> dict[str, list[str]]:
    """The names in each part, by its id.

    Fused kernels take one dtype and one mesh at a time, and DeepSpeed wants experts apart.
    """
    alike: dict[tuple[torch.dtype, TensorKind], list[str]] = defaultdict(list)
    for name, param in params.items():
        alike[param.dtype, live.adapter(param).kind(param)].append(name)
    dtypes = {dtype for dtype, _ in alike}
    kind_labels = {kind.label for _, kind in alike}
    names_by_id = {}
    seen = Counter[str]()
    for (dtype, kind), names in alike.items():
        parts = [group_id]
        if len(dtypes) > 1:
            parts.append(dtype_name(dtype))
        if len(kind_labels) > 1:
            parts.append(kind.label)
        part_id = numbered_if_repeated("@".join(parts), seen, "@")
        names_by_id[part_id] = names
    return names_by_id
