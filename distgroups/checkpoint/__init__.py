"""Checkpoints by canonical name, in safetensors."""

from distgroups.checkpoint.gathering.gather import gather
from distgroups.checkpoint.gathering.update import update
from distgroups.checkpoint.inspecting.digest import digest
from distgroups.checkpoint.loading.load import LoadResult, load
from distgroups.checkpoint.running.checkpoints import Checkpoints
from distgroups.checkpoint.saving.save import save

__all__ = ["Checkpoints", "LoadResult", "digest", "gather", "load", "save", "update"]
