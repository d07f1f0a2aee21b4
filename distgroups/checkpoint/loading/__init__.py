"""`load` and `update`."""
