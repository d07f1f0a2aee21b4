"""Read pickles, and the archives of `torch.save`, through an allow-list.

Nothing that a file names is imported or called. The list gives plain containers, and functions of ours that note
where a tensor lies. Any other class becomes a `StandIn`, which only keeps its fields. A call of any other
function refuses the file.

`torch.load(weights_only=True)` cannot do this job. It refuses pickle's protocol 4, in which DCP writes its metadata,
and any subclass of dict or list, such as Lightning's hyperparameters. It also checks no CRC.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from fsspec.spec import AbstractBufferedFile
from zlib_ng import zlib_ng  # its CRC is ten times as fast as the standard library's

from distgroups.base.errors import CheckpointError
from distgroups.checkpoint.storage.interface import StoredFile, require_small
from distgroups.checkpoint.storage.locations import FileLocation
from distgroups.checkpoint.stored.blocks import Block, Extent, fill_blocks
from distgroups.checkpoint.stored.files import File, damaged_file
from distgroups.checkpoint.stored.tensors import BLOCK_BYTES, StoredTensor
from distgroups.ranks.heartbeat import beat
from distgroups.sharding.pieces import host_memory

# Data is often made by calling these. They get a stand-in, as a class does.
_CONSTRUCTORS = (
    "builtins.bytearray",
    "builtins.bytes",
    "builtins.complex",
    "builtins.getattr",  # some releases of Python store an enum's member so
    "builtins.range",
    "builtins.slice",
    "collections.deque",
    "copyreg._reconstructor",
    "datetime.",
    "functools.partial",
    "numpy.",
    "torch._utils._rebuild_",
    "torch.device",
    "torch.serialization._get_layout",
)
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # torch.save writes protocol 2
_NO_CRC = 0  # what torch writes after `set_crc32_options(False)`
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member. It ends with the lengths of two fields that follow it.
_HEAD_BYTES = 512  # room for that header and those fields, and for a few numbers after them


class StandIn:
    """An object whose class is not on the list. It has the object's fields, and none of its behaviour."""

    title = ""  # the full name of its class
    arguments: tuple[Any, ...] = ()
    fields: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> StandIn:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *arguments: Any) -> None:
        is_class = self.title.rpartition(".")[2].lstrip("_")[:1].isupper()
        if not (is_class or self.title.startswith(_CONSTRUCTORS)):
            raise _UnsupportedError(
                f"more than tensors and plain data: it would call {self.title}. So it is not opened. "
                "If you trust it, load it with torch and save it again without that object."
            )

    def __setstate__(self, fields: Any) -> None:
        self.fields = fields

    # What pickle calls to fill a subclass of dict or list.

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _UnsupportedError(pickle.UnpicklingError):
    """What a sound file holds that is not read, and the remedy."""


class _Member(File):
    """The bytes of one storage in an archive. All of them are compared with their CRC when the first is read."""

    def __init__(self, location: FileLocation, info: zipfile.ZipInfo, head: Block) -> None:
        """`head` has been read from the start of its local header."""
        super().__init__(location)
        read = bytearray(host_memory(head.data))
        skipped = _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack_from(read))
        self.start = head.extent.start + skipped
        self.nbytes = info.file_size
        self.tensors: dict[tuple[Any, ...], StoredTensor] = {}  # so that a tie's names get one object
        self._first_bytes = read[skipped : skipped + self.nbytes]
        self._crc = info.CRC
        self._needs_check = info.CRC != _NO_CRC

    def view(self, start: int, end: int) -> memoryview:
        """Each parameter's step count is a member, and must not cost a request."""
        if self.start <= start and end <= self.start + len(self._first_bytes):
            return memoryview(self._first_bytes)[start - self.start : end - self.start]
        return super().view(start, end)

    def require_sound(self, start: int, content: memoryview) -> None:
        if not self._needs_check:
            return
        end = self.start + self.nbytes
        if start <= self.start and end <= start + len(content):
            crc = zlib_ng.crc32(content[self.start - start : end - start])
        else:
            crc = 0
            for part in range(self.start, end, BLOCK_BYTES):
                crc = zlib_ng.crc32(self.view(part, min(part + BLOCK_BYTES, end)), crc)
                beat()
        if crc != self._crc:
            raise damaged_file(self.location, "a tensor in it does not match its CRC")
        self._needs_check = False


class _Storage(NamedTuple):
    member: _Member
    dtype: torch.dtype


def read_archive(location: FileLocation, start: int = 0, length: int | None = None) -> Any:
    """What `torch.save` wrote to a file, or to a range of it, with a `StoredTensor` for each tensor."""
    with _unpickling(location) as file:
        window = _Window(file, start, file.size - start if length is None else length)
        if window.read(2) != b"PK":
            raise ValueError("it is not the zip archive that torch.save has written since torch 1.6")
        archive = zipfile.ZipFile(window)
        infos = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "byteorder" in infos and _read_member(archive, infos["byteorder"]) != b"little":
            raise ValueError("it was written on a big-endian machine")
        members = _find_members(File(location, file), file.size, start, infos)

        def find_storage(saved_id: Any) -> _Storage:
            _, dtype, key, *_ = saved_id
            return _Storage(members[f"data/{key}"], dtype)

        unpickler = _Unpickler(io.BytesIO(_read_member(archive, infos["data.pkl"])))
        unpickler.persistent_load = find_storage  # type: ignore[method-assign,assignment]
        return unpickler.load()


def _find_members(file: File, file_size: int, start: int, infos: Mapping[str, zipfile.ZipInfo]) -> dict[str, _Member]:
    """Only a local header tells where the bytes begin. All are read together, so that neighbours share a request."""
    heads = {}
    for name, info in infos.items():
        if name.startswith("data/"):
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it has been compressed since torch.save wrote it")
            extent = Extent(file, start + info.header_offset, torch.uint8, strides=(1,))
            data = torch.empty(min(_HEAD_BYTES, file_size - extent.start), dtype=torch.uint8, device="cpu")
            heads[name] = Block(extent, torch.uint8, data)
    fill_blocks(heads.values())
    return {name: _Member(file.location, infos[name], head) for name, head in heads.items()}


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    require_small(info.filename, info.file_size)
    if info.CRC == _NO_CRC:
        del info.CRC  # zipfile compares the CRC of each member that has one
    return archive.read(info)


def read_pickle(location: FileLocation) -> Any:
    """What `pickle.dump` wrote."""
    with _unpickling(location) as file:
        return _Unpickler(io.BytesIO(file.read_whole())).load()


@contextlib.contextmanager
def _unpickling(location: FileLocation) -> Iterator[StoredFile]:
    try:
        with contextlib.closing(location.storage.open(location.name)) as file:
            yield file
    except _UnsupportedError as error:
        raise CheckpointError(f"{location.path} holds {error}") from error
    except CheckpointError:
        raise
    except Exception as error:  # a damaged pickle may raise anything
        raise damaged_file(location, error) from error


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            with contextlib.suppress(KeyError):  # for any name but a storage's class, such as FloatStorage
                return torch.serialization.StorageType(name).dtype
        title = f"{_OLD_MODULES.get(module, module)}.{name}"
        return _ALLOWED[title] if title in _ALLOWED else _stand_in_class(title)


@functools.lru_cache(maxsize=256)
def _stand_in_class(title: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"title": title})


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> StoredTensor:
    flags = dict(*rest[2:])  # they follow requires_grad and the hooks
    if any(flags.values()):
        raise _UnsupportedError(
            "a conjugated or negated view of a tensor. "
            "Load it with torch, and save it again after resolve_conj() and resolve_neg()."
        )
    member, dtype = storage
    shape, strides = tuple(shape), tuple(strides)
    extent = Extent(member, member.start + offset * dtype.itemsize, dtype, strides)
    end = (offset + extent.span(shape)) * dtype.itemsize
    is_inside = min([offset, *shape, *strides]) >= 0 and (0 in shape or end <= member.nbytes)
    if len(shape) != len(strides) or not is_inside:
        raise ValueError("a tensor lies outside its storage")
    return member.tensors.setdefault((extent, shape), StoredTensor.whole(shape, extent))


def _tensor_with_dtype(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> StoredTensor:
    requires_grad, hooks, dtype, *flags = rest
    return _tensor(storage._replace(dtype=dtype), offset, shape, strides, requires_grad, hooks, *flags)


def _parameter(data: Any, *ignored: Any) -> Any:
    return data


def _tensor_with_attributes(rebuild: Callable[..., Any], cls: Any, arguments: Any, attributes: Any) -> Any:
    return rebuild(*arguments)


def _numpy_number(dtype: StandIn, data: bytes) -> Any:
    """A schedule that is worked out with NumPy leaves its numbers in the optimizer's groups."""
    return np.frombuffer(data, dtype=str(dtype.arguments[0])).item()


def _plain_dict(*default_factory: Any) -> dict[Any, Any]:
    return {}


def _bytes(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


_ALLOWED: dict[str, Any] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": _plain_dict,
    "_codecs.encode": _bytes,
    "numpy.core.multiarray.scalar": _numpy_number,
    "numpy._core.multiarray.scalar": _numpy_number,
    "torch.Size": tuple,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch.storage.UntypedStorage": torch.uint8,
    **{str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)},
}


class _Window(AbstractBufferedFile):
    """A range of a stored file, as the file object that `zipfile` wants. Its many short reads share a few requests."""

    def __init__(self, file: StoredFile, start: int, length: int) -> None:
        self._file = file
        self._offset = start
        super().__init__(fs=None, path="", block_size=io.DEFAULT_BUFFER_SIZE, size=length)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._file.read(self._offset + start, end - start)
