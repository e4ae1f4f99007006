"""The training photos on the device."""

from collections.abc import Iterable

import numpy as np

from rlx_splat.capture import Photo
from rlx_splat.io.capture.cache import PhotoCache
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit.layout import UNKNOWN_PIXEL
from rlx_splat.kernels.fit.views import shrink_photo


def pack_photo(photo: Photo) -> np.ndarray:
    """(H, W) words, as the loss reads them."""
    words = np.ascontiguousarray(photo.pixels).view(np.int32)[..., 0]
    return words if photo.mask is None else np.where(photo.mask, words, np.int32(UNKNOWN_PIXEL))


class DevicePhotos:
    """Keeps the first photos that fit `max_bytes`, and uploads the others at each use.

    Every photo is used once in each pass, so no other choice would miss less often.
    """

    def __init__(self, source: PhotoCache, max_bytes: int) -> None:
        self.source = source
        self._room = max_bytes
        self._kept: dict[int, DeviceArray] = {}
        self._shrunk: dict[int, tuple[int, DeviceArray]] = {}  # a kept photo at its latest size

    def expect(self, indices: Iterable[int]) -> None:
        """Start to decode those of these photos that are not on the device."""
        self.source.prefetch(index for index in indices if index not in self._kept)

    def get(self, device: Device, index: int, shrink: int) -> DeviceArray:
        """The photo, `shrink` times smaller."""
        latest = self._shrunk.pop(index, None)
        if latest and latest[0] == shrink:
            self._shrunk[index] = latest
            return latest[1]
        words = self._kept.get(index)
        if words is None:
            words = device.borrow(pack_photo(self.source.get(index)))
            if (needed := words.nbytes * 5 // 4) <= self._room:
                self._room -= needed
                self._kept[index] = words
        if shrink == 1:
            return words
        height, width = (side // shrink for side in words.shape)
        small = device.empty((height, width), np.int32)
        device.launch(shrink_photo, words, words.shape[1], shrink, small, width, height)
        if index in self._kept:
            self._shrunk[index] = shrink, small
        return small
