"""Lets the kernels work in PyTorch's memory, in order with its streams."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch

from rlx_splat.kernels.arrays import DeviceArray, as_bytes
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.memory import Block

_TORCH_TYPES = {np.float32: torch.float32, np.int32: torch.int32, np.int64: torch.int64}
_NUMPY_TYPES = {theirs: np.dtype(ours) for ours, theirs in _TORCH_TYPES.items()}


class TorchDevice:
    """Stands in for a device, and takes all its arrays from PyTorch's allocator."""

    def __init__(self, device: Any, place: torch.device) -> None:
        self.is_gpu, self.software, self.launch = device.is_gpu, device.software, device.launch
        self._memory, self._place = device.memory, place

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> DeviceArray:
        return self.wrap(torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=self._place))

    def wrap(self, tensor: torch.Tensor) -> DeviceArray:
        """The memory of a tensor from `ready`."""
        stored = tensor if tensor.numel() else _placeholder(self._place)
        handle: Any = stored.data_ptr()
        if not self.is_gpu:
            handle = as_bytes(stored.detach().numpy()), handle
        block = Block(self._memory, handle, 0, tensor)
        return DeviceArray(block, tuple(tensor.shape), _NUMPY_TYPES[tensor.dtype])


@cache
def _placeholder(place: torch.device) -> torch.Tensor:
    """An address for empty tensors, which have none."""
    return torch.empty(2, device=place)


def ready(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, contiguous and aligned to 8 bytes. It is copied only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 8 else tensor


def unwrap(array: DeviceArray) -> torch.Tensor:
    tensor: torch.Tensor = array.block.owner
    return tensor


@contextlib.contextmanager
def on_device(place: torch.device) -> Iterator[Any]:
    """Launch kernels after the current stream's work so far, and before all that follows.

    Kernels run on the default stream, so the block must queue no PyTorch work of its own.
    """
    with use_device(place.type) as device:
        current = torch.cuda.current_stream(place) if device.is_gpu else None
        if current is None or not current.cuda_stream:
            yield TorchDevice(device, place)
            return
        default = torch.cuda.default_stream(place)
        default.wait_stream(current)
        try:
            yield TorchDevice(device, place)
        finally:
            current.wait_stream(default)
