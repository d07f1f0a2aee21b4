"""Bytes on a disk or at a URL. Nothing here parses them."""
