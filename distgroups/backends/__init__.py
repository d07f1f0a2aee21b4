"""The only code that knows a wrapper or reads another library's private attributes.

`LiveModel` answers questions about a model's tensors, and `open_optimizers` gives the adapters that
answer questions about its optimizers. Neither is collective.
"""

from distgroups.backends.models.adapter import ModuleNode, TensorRef
from distgroups.backends.models.live import LiveModel
from distgroups.backends.optimizers import OptimizerAdapter, OptimizerParam, open_optimizers

__all__ = ["LiveModel", "ModuleNode", "OptimizerAdapter", "OptimizerParam", "TensorRef", "open_optimizers"]
