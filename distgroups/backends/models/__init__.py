"""One adapter for each wrapper of a model."""
