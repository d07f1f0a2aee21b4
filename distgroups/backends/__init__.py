"""The only code that knows a wrapper or reads another library's private attributes."""

from distgroups.backends.adapter import LiveOptimizer, Slot
from distgroups.backends.live import LiveModel, Node, Site

__all__ = ["LiveModel", "LiveOptimizer", "Node", "Site", "Slot"]
