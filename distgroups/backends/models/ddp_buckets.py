"""The order of the gradients in DDP's buckets, which decides how their sums are rounded on three ranks or more.

DDP sorts its buckets after its first backward pass. So the first step of a resumed run would be rounded in another way
than that step of an unbroken one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distgroups.backends.upstream import reads


class BucketOrder:
    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = ddp

    @reads("torch")
    def state_dict(self) -> dict[str, str]:
        """The numbers of the parameters, with spaces between them. Only DDP's log shows them."""
        ddp = self._ddp
        if not self._can_replay():
            return {"order": ""}
        if not ddp._get_ddp_logging_data().get("has_rebuilt_buckets"):
            ddp.logger.set_runtime_stats_and_log()  # the log is a step behind
        log = ddp._get_ddp_logging_data()
        order = log.get("rebuilt_per_bucket_param_indices") or log.get("prev_iteration_grad_ready_order_indices", "")
        return {"order": order.replace(",", "")}

    @reads("torch")
    def load_state_dict(self, state: Mapping[str, str]) -> None:
        """Collective. It shows DDP a backward pass in that order, which costs one all-reduce of zeros."""
        ddp = self._ddp
        order = [int(number) for number in state["order"].split()]
        embeddings = [module for module in ddp.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        if not order or not self._can_replay() or any(embedding.sparse for embedding in embeddings):
            return
        has_run = bool(self.state_dict()["order"])
        if has_run or sorted(order) != list(range(ddp._get_ddp_logging_data()["num_parameter_tensors"])):
            return
        params = list(ddp.module.parameters())
        gradients = [param.grad for param in params]
        for param in params:
            param.grad = None
        self._replay(order)
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient

    def _can_replay(self) -> bool:
        """Not where it changes nothing, and not where a hook would count it as a step."""
        ddp = self._ddp
        sorts_after_one_pass = not (ddp.find_unused_parameters or ddp.static_graph)
        is_plain = not (ddp._comm_hooks or ddp._use_python_reducer or ddp._delay_all_reduce_params)
        return ddp.process_group.size() > 2 and sorts_after_one_pass and is_plain

    @torch.enable_grad()
    def _replay(self, order: list[int]) -> None:
        """The reducer works only inside a backward pass. This one reaches no parameter, and so no hook on one."""
        reducer = self._ddp.reducer

        def report_gradients(_: torch.Tensor) -> None:
            for number in order:
                reducer._autograd_hook(number)

        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        trigger = torch.zeros((), device=self._ddp.device, requires_grad=True)
        trigger.register_hook(report_gradients)
        trigger.backward()


def bucket_orders(model: nn.Module) -> dict[str, BucketOrder]:
    """By names that checkpoints store."""
    wrappers = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    return {f"the buckets of DDP wrapper {number}": BucketOrder(ddp) for number, ddp in enumerate(wrappers)}
