"""transformers' original format, PEFT's files, and their keys."""
