"""Lets the kernels work in PyTorch's memory, in order with its streams."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.memory import Block

_TORCH_TYPES = {np.float32: torch.float32, np.int32: torch.int32, np.int64: torch.int64}
_NUMPY_TYPES = {theirs: np.dtype(ours) for ours, theirs in _TORCH_TYPES.items()}
_MOST_POOLED = 1 << 21  # elements


class TorchDevice:
    """Stands in for a device, and works on tensors."""

    def __init__(self, device: Any, place: torch.device) -> None:
        self.is_gpu, self.software = device.is_gpu, device.software
        self.launch, self.mailbox = device.launch, device.mailbox
        self._pooled, self._memory, self._place = device.empty, device.memory, place

    def empty(self, shape: tuple[int, ...], dtype: Any = np.float32) -> DeviceArray:
        """A large buffer shares PyTorch's GPU memory. Our own pool is quicker for the rest."""
        if self.is_gpu and math.prod(shape) > _MOST_POOLED:
            return self.tensor(shape, dtype)
        array: DeviceArray = self._pooled(shape, dtype)
        return array

    def tensor(self, shape: tuple[int, ...], dtype: Any = np.float32) -> DeviceArray:
        """A new array that `unwrap` can turn into a tensor."""
        return self.wrap(torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=self._place))

    def wrap(self, tensor: torch.Tensor) -> DeviceArray:
        """The memory of a tensor from `ready`, for kernels only."""
        address = tensor.data_ptr()
        block = Block(self._memory, address if self.is_gpu else (None, address), 0, tensor)
        return DeviceArray(block, tensor.shape, _NUMPY_TYPES[tensor.dtype])


def ready(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, contiguous and aligned to 8 bytes. It is copied only if it is not."""
    if tensor.is_contiguous() and not tensor.data_ptr() % 8:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def unwrap(array: DeviceArray) -> torch.Tensor:
    tensor: torch.Tensor = array.block.owner
    return tensor


@contextlib.contextmanager
def on_device(place: torch.device) -> Iterator[Any]:
    """Launch kernels after the current stream's work so far, and before all that follows.

    Kernels run on the default stream, so the block must queue no PyTorch work of its own.
    """
    with use_device(place.type) as device:
        if not device.is_gpu or not torch._C._cuda_getCurrentRawStream(0):
            yield TorchDevice(device, place)
            return
        current, default = torch.cuda.current_stream(place), torch.cuda.default_stream(place)
        default.wait_stream(current)
        try:
            yield TorchDevice(device, place)
        finally:
            current.wait_stream(default)
