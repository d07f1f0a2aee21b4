"""The `distgroups` command."""

from distgroups.cli.app import main

__all__ = ["main"]
