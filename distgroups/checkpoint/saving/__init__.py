"""`save`, and what `convert` and `Checkpoints` share with it."""
