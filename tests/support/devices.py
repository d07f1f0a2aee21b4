"""A fake CUDA card whose tensors have values. torch's own fake tensors have none, so nothing could be saved from them.

Its memory is the host's, with a mark on the storage. It refuses what CUDA and NCCL refuse, as far as Python can see.
It is card 1 of a process that never called `set_device`, so whatever lands on the current card is a mistake too.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _pytree

CARD = torch.device("cuda", 1)
_HOST = torch.device("cpu")
_MAY_MIX = {"copy_", "__getitem__", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"}
_COLLECTIVES = (dist.all_reduce, dist.all_to_all_single, dist.broadcast)


def _is_on_card(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_on_card", False)


def _tensors_in(values):
    return [leaf for leaf in _pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _put_on_card(values):
    for tensor in _tensors_in(values):
        tensor.untyped_storage().is_on_card = True
    return values


def _names_card(device):
    device = torch.device(device)
    assert device.type != "cuda" or device == CARD, f"{device} is not the card of this rank"
    return device == CARD


class FakeCard(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.current_device = torch.device("cuda", 0)
        self.pinned = {}  # sizes, by address
        self.can_pin = True
        self.largest_collective = 0  # in bytes
        self.peers = set()  # the ranks that NCCL would have connected this one to, for sends
        self._queued_copies = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in ("to", "cpu"):
            return self._move(args[0], *(args[1:] if name == "to" else [_HOST]), **kwargs)
        if function in _device._device_constructors() and kwargs.get("device") is None:
            kwargs["device"] = _device.CURRENT_DEVICE
        if kwargs.get("device") is not None:
            if not _names_card(kwargs["device"]):
                return function(*args, **kwargs)
            return _put_on_card(function(*args, **kwargs | {"device": _HOST}))
        return self._compute(function, args, kwargs)

    def _attribute(self, getter, tensor):
        if not _is_on_card(tensor):
            return getter(tensor)
        shown = {"device": CARD, "is_cuda": True, "is_cpu": False}
        name = getter.__self__.__name__
        return shown[name] if name in shown else _put_on_card(getter(tensor))  # autograd does not mark a gradient

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor) and _is_on_card(args[0]):
            device = CARD
        goes_to_card = _is_on_card(tensor) if device is None else _names_card(device)
        moved = tensor.to(dtype=dtype, copy=copy or goes_to_card != _is_on_card(tensor))
        return _put_on_card(moved) if goes_to_card else moved

    def _compute(self, function, args, kwargs):
        name, tensors = function.__name__, _tensors_in([args, kwargs])
        on_host = [tensor for tensor in tensors if not _is_on_card(tensor)]
        if function in _COLLECTIVES:
            assert not on_host, f"NCCL cannot {name} a tensor on the host"
            self.largest_collective = max(self.largest_collective, *(tensor.nbytes for tensor in tensors))
        if function is dist.all_to_all_single:  # whatever the sizes
            self.peers |= set(range(dist.get_world_size())) - {dist.get_rank()}
        if len(on_host) == len(tensors):
            return function(*args, **kwargs)
        assert name != "numpy", "numpy cannot read the card"
        if name == "copy_" and kwargs.get("non_blocking") and not _is_on_card(args[0]):
            self._queued_copies.append((args[0], args[1].clone()))
            return args[0]
        if name in _MAY_MIX:
            return function(*args, **kwargs)
        writes_to_host = name.endswith("_") and not name.endswith("__") and not _is_on_card(tensors[0])
        assert not writes_to_host, f"{name} got tensors on two devices"
        assert not any(one.ndim for one in on_host), f"{name} got tensors on two devices"
        result = function(*args, **kwargs)
        return result if name.endswith("_") else _put_on_card(result)

    def batch_isend_irecv(self, calls):
        assert _names_card(self.current_device)
        for call in calls:
            assert _is_on_card(call.tensor), "NCCL cannot send a tensor on the host"
            self.largest_collective = max(self.largest_collective, call.tensor.nbytes)
            self.peers.add(call.peer)
        return [call.op(call.tensor, call.peer, call.group) for call in calls]

    def synchronize(self, device=None):
        assert _names_card(device or self.current_device)
        for target, values in self._queued_copies:
            target.copy_(values)
        self._queued_copies.clear()

    @contextlib.contextmanager
    def device(self, device):
        with mock.patch.object(self, "current_device", device):
            yield

    def cudaHostRegister(self, address, size, flags):
        assert _names_card(self.current_device)
        if self.can_pin:
            self.pinned[address] = size
        return 0 if self.can_pin else 2

    def cudaHostUnregister(self, address):
        assert _names_card(self.current_device)
        del self.pinned[address]
        return 0


@contextlib.contextmanager
def fake_card():
    """In this thread. The process group, if there is one, passes for NCCL."""
    card = FakeCard()
    cuda = {
        "cudart": lambda: card,
        "device": card.device,
        "synchronize": card.synchronize,
        "current_stream": lambda device: SimpleNamespace(synchronize=lambda: card.synchronize(device)),
        "get_rng_state": lambda device: torch.zeros(16, dtype=torch.uint8, device=_HOST),
        "set_rng_state": lambda state, device: state.numpy(),
    }
    as_nccl = mock.patch.multiple(
        dist, get_backend_config=lambda group=None: "cuda:nccl", batch_isend_irecv=card.batch_isend_irecv
    )
    with mock.patch.multiple(torch.cuda, **cuda), as_nccl, card:
        yield card
