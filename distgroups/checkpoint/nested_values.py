"""Import these from `distgroups.checkpoint.format.values`."""

from distgroups.checkpoint.format.values import UnstorableError, decode, encode, tensor_keys

__all__ = ["UnstorableError", "decode", "encode", "tensor_keys"]
