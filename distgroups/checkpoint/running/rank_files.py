"""Import these from `distgroups.checkpoint.stored.rank_files`."""

from distgroups.checkpoint.stored.rank_files import RankFiles

__all__ = ["RankFiles"]
