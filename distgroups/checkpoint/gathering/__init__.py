"""Whole tensors by name, out of a live model and into one."""
