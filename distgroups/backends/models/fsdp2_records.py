"""FSDP2's record of each parameter: the modules that it serves, and the shard that it gathers for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from distgroups.backends.libraries.torch_internals import is_dtensor


class Record(NamedTuple):
    fsdp_param: Any
    fsdp_group: Any  # the parameters that are gathered together

    @property
    def has_run(self) -> bool:
        """Whether its unit has begun a forward pass."""
        return self.fsdp_group._reset_sharded_params

    @property
    def slots(self) -> list[tuple[nn.Module, str]]:
        """Each module that it puts the parameter on, and the attribute."""
        info = self.fsdp_param._module_info
        return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]

    @property
    def batch_mesh(self) -> Any:
        """The mesh that it reduces the gradient over."""
        return self.fsdp_param.mesh_info.mesh

    @property
    def is_gathered(self) -> bool:
        return self.fsdp_param.sharded_state.name != "SHARDED"

    @property
    def parameter(self) -> Any:
        """The one that it trains. Its first forward pass adopts whichever is then on the first module."""
        if self.has_run or self.is_gathered:
            return self.fsdp_param.sharded_param
        module, attribute = self.slots[0]
        return module._parameters.get(attribute)

    def can_share(self, tensor: Any) -> bool:
        """Whether it trains `tensor` rightly while other records do too.

        Each record then gathers from the same memory, and adds to the same gradient. But each in turn moves a short
        shard into a padded buffer of its own, so that all but the last go on to gather a stale copy.
        """
        record = self.fsdp_param
        if self.parameter is not tensor or not is_dtensor(tensor):
            return False
        is_sharded_alike = tensor.device_mesh == record._spmd_mesh and tensor.placements == record._spmd_placements
        is_padded = 0 < record.sharded_size.numel() < record.padded_sharded_param_size.numel()
        return is_sharded_alike and not is_padded


def records_of(unit: Any) -> Iterator[Record]:
    state = unit._get_fsdp_state()
    has_several = hasattr(state, "_fsdp_param_groups")  # older releases have one at most
    fsdp_groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
    for fsdp_group in filter(None, fsdp_groups):
        for fsdp_param in fsdp_group.fsdp_params:
            yield Record(fsdp_param, fsdp_group)
