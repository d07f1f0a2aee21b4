"""From bytes to a `Checkpoint`, whose tensors are tiles over ranges of files."""
