"""The outcome of `watch` or `compare` as one record, and the files that show it. Nothing here imports torch."""
