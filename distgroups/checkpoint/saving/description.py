"""What a manifest says of a job, and the config files that go with it. `save` and `Checkpoints` share both."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from distgroups.backends.libraries import transformers_internals
from distgroups.checkpoint.format.manifest import FORMAT_VERSION, Description, Manifest, SavedOptimizer
from distgroups.checkpoint.split.agreement import Agreement, WholeState
from distgroups.checkpoint.split.totals import Total
from distgroups.checkpoint.state.inventory import Records


def make_description(
    agreement: Agreement, records: Records, own_keys: list[str], extra: Mapping[str, Any]
) -> Description:
    """`records` are those of all ranks."""
    optimizer = SavedOptimizer(groups=records.groups, state=records.param_states) if agreement.has_optimizer else None
    return Description(
        version=FORMAT_VERSION,
        catalog=json.loads(agreement.view.whole.to_json()),
        plan=agreement.plan,
        trainable_only=agreement.trainable_only,
        subgroup=agreement.subgroup,
        is_joined=not agreement.view.has_whole_model,
        optimizer=optimizer,
        schedulers=records.schedulers,
        extra=extra,
        entries=records.module_values,
        entries_left_out=records.left_out,
        adapter_scaling=records.adapter_scaling,
        own_keys=own_keys,
    )


def make_manifest(
    description: Description, weights: Mapping[str, Total], state: Mapping[str, Total], **of_files: Any
) -> Manifest:
    """`weights` and `state` have the totals of the tensors. `of_files` are the fields that say where those are."""
    return Manifest(
        **{name: getattr(description, name) for name in Description.model_fields},
        digests={key: total.digest for key, total in weights.items()},
        optimizer_digests={key: total.digest for key, total in state.items()},
        nan_keys=[key for key, total in {**weights, **state}.items() if total.has_nan],
        **of_files,
    )


def config_files(whole: WholeState) -> dict[str, str]:
    """The text of each file that `from_pretrained` wants beside the weights."""
    if whole.agreement.trainable_only:  # with a config, from_pretrained would fill the rest with random values
        return {}
    bytes_by_dtype = Counter[torch.dtype]()
    for spec in whole.agreement.weights.values():
        if spec.dtype.is_floating_point:
            bytes_by_dtype[spec.dtype] += spec.nbytes
    main_dtype = bytes_by_dtype.most_common(1)[0][0] if bytes_by_dtype else None
    return transformers_internals.config_files(whole.state.live, main_dtype)
