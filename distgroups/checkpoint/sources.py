"""Earlier spellings of `distgroups.checkpoint.stored.source`, until their callers have changed."""

from typing import Any

from distgroups.checkpoint.stored.source import Source, TensorFile

__all__ = ["FileSource", "MemorySource", "Source", "TensorFile", "TiledSource"]


class _Spelling:
    """A call goes to one of `Source`'s constructors, and an attribute is `Source`'s."""

    def __init__(self, make: Any, is_instance: Any = lambda source: False) -> None:
        vars(self).update(make=make, is_instance=is_instance)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.make(*args, **keywords)

    def __instancecheck__(self, source: Source) -> bool:
        return self.is_instance(source)

    def __getattr__(self, name: str) -> Any:
        return getattr(Source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(Source, name, value)


FileSource: Any = _Spelling(Source.of_files)
MemorySource: Any = _Spelling(Source.given, lambda source: source.is_in_memory)
TiledSource: Any = _Spelling(Source.retiled)
