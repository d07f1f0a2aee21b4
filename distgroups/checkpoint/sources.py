"""Import these from `distgroups.checkpoint.stored.source`, and call `Source`'s constructors."""

from distgroups.checkpoint.stored.source import Source, TensorFile

FileSource = Source.of_files
MemorySource = Source.given

__all__ = ["FileSource", "MemorySource", "Source", "TensorFile"]
