"""DeepSpeed's, DCP's and torch's files to a `Checkpoint`. Start at `opening.py`."""
