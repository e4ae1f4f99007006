"""Undistortion and downscaling of (H, W, 4) uint8 pixels, in calls that release the GIL."""

import threading
from functools import lru_cache

import numpy as np
from PIL import Image

from rlx_splat.errors import RlxError
from rlx_splat.io.capture.lens import Lens, pinhole_crop

# Pixels per NumPy call: few enough to stay in cache, enough that threads seldom meet at the GIL.
CHUNK = 1 << 16
EVEN_BYTES = 0x00FF00FF


class Resampler:
    """Turns photos taken through `lens` into those of `pinhole`, `downscale` times smaller."""

    def __init__(self, lens: Lens, downscale: int) -> None:
        # Undistorting at twice the final size is nearly as sharp as at full size, and quicker.
        self._early = downscale // 2 if downscale % 2 == 0 and not lens.is_pinhole else 1
        self._late = downscale // self._early
        self._lock = threading.Lock()
        self.lens = lens
        if downscale <= min(lens.width, lens.height):
            self._source = lens.reduced(self._early)
            self._crop = pinhole_crop(self._source)
            self.pinhole = self._crop.reduced(self._late)
            if min(self.pinhole.width, self.pinhole.height) >= 1:
                return
        raise RlxError(
            f"downscale={downscale} leaves nothing of a {lens.width:g}x{lens.height:g} photo"
        )

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        pixels = area_average(pixels, self._early)
        if not self._source.is_pinhole:
            with self._lock:  # so that one thread makes the map and the others wait for it
                sampling = _sampling_map(self._source, self._crop)
            pixels = _sample(pixels, *sampling)
        return area_average(pixels, self._late)


def area_average(pixels: np.ndarray, factor: int) -> np.ndarray:
    """The mean of each square block of premultiplied pixels. Partial blocks are dropped."""
    if factor == 1:
        return pixels
    height, width = pixels.shape[:2]
    # As CMYK, the four channels are averaged independently.
    box = 0, 0, width - width % factor, height - height % factor
    return image_pixels(shared_image(pixels, "CMYK").reduce(factor, box))


def shared_image(pixels: np.ndarray, mode: str) -> Image.Image:
    """A four-channel Pillow image on the array's own memory."""
    return Image.frombuffer(mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", mode, 0, 1)


def image_pixels(image: Image.Image) -> np.ndarray:
    """An RGBA or CMYK image as an array. `np.array` would copy three times, holding the GIL."""
    pixels = np.empty((image.height, image.width, 4), np.uint8)
    target = shared_image(pixels, image.mode)
    target.readonly = 0
    target.paste(image)
    return pixels


@lru_cache(maxsize=4)
def _sampling_map(lens: Lens, pinhole: Lens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pinhole pixel: its top left source pixel, and the 256ths past it across and down."""
    shape = int(pinhole.height), int(pinhole.width)
    corners = np.empty(shape, np.int32)
    across, down = np.empty(shape, np.uint16), np.empty(shape, np.uint16)
    x, y = pinhole.rays(*(np.arange(size, dtype=np.float32) + 0.5 for size in shape[::-1]))
    band = max(1, CHUNK // shape[1])
    for top in range(0, shape[0], band):
        rows = slice(top, top + band)
        u, v = lens.project(x, y[rows, None])
        column, across[rows] = _split_coordinate(u, int(lens.width))
        row, down[rows] = _split_coordinate(v, int(lens.height))
        corners[rows] = row * int(lens.width) + column
    return corners, across, down


def _split_coordinate(coordinate: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    fixed = np.rint((coordinate - 0.5).clip(0, size - 1) * 256).astype(np.int32)
    whole = np.minimum(fixed >> 8, size - 2)
    return whole, fixed - (whole << 8)


def _sample(
    pixels: np.ndarray, corners: np.ndarray, across: np.ndarray, down: np.ndarray
) -> np.ndarray:
    """Bilinear sampling, with each pixel held as one 32-bit word."""
    width = pixels.shape[1]
    words = pixels.view(np.uint32).ravel()
    result = np.empty(corners.shape, np.uint32)
    band = max(1, CHUNK // corners.shape[1])
    for top in range(0, len(corners), band):
        rows = slice(top, top + band)
        index = corners[rows].astype(np.intp)
        taps = np.empty((2, 2, *index.shape), np.uint32)
        for column, row in np.ndindex(2, 2):
            words[row * width + column :].take(index, out=taps[column, row], mode="wrap")
        right, lower = across[rows].astype(np.uint32), down[rows].astype(np.uint32)
        odd = _blend(_blend((taps >> 8) & EVEN_BYTES, right), lower)
        taps &= EVEN_BYTES
        result[rows] = _blend(_blend(taps, right), lower) | (odd << 8)
    return result.view(np.uint8).reshape(*corners.shape, 4)


def _blend(pair: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Go `weight` 256ths from pair[0] to pair[1], in place, for two bytes in each word."""
    first, mixed = pair
    mixed -= first
    mixed *= weight
    first <<= 8
    mixed += first
    mixed += 0x00800080
    mixed >>= 8
    mixed &= EVEN_BYTES
    return mixed
