"""`digest` and `diff`, which read and change nothing."""
