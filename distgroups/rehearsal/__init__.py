"""Train a few steps under each backend through a real launch, and compare with one process."""
