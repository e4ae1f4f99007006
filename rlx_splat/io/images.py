"""Writing pictures."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.checks import real_array
from rlx_splat.errors import RlxError
from rlx_splat.io.files import PathLike, as_path, atomic_write
from rlx_splat.io.threads import map_ahead

_OPTIONS: dict[str, dict[str, Any]] = {
    ".png": {"format": "PNG", "compress_level": 3},
    ".jpg": {"format": "JPEG", "quality": 95},
    ".jpeg": {"format": "JPEG", "quality": 95},
    ".webp": {"format": "WEBP", "lossless": True},
    ".tif": {"format": "TIFF"},
    ".tiff": {"format": "TIFF"},
    ".npy": {},
}
IMAGE_SUFFIXES = tuple(_OPTIONS)
OPAQUE_SUFFIXES = (".jpg", ".jpeg")


def to_bytes(image: ArrayLike) -> np.ndarray:
    """Display values from 0 to 1 as uint8, clipped and rounded. Bytes pass through."""
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        return image
    values = np.fmax(np.atleast_1d(real_array("image", image, np.float32)), 0)
    np.fmin(values, 1, out=values)
    values *= 255
    values += 0.5
    return values.astype(np.uint8)


def write_image(path: PathLike, array: ArrayLike) -> None:
    """Write an (H, W), (H, W, 3) or (H, W, 4) array of bytes, or of floats from 0 to 1.

    A fourth channel is stored as straight alpha. A render's colour is already blended with its
    background, so pass `rgba[..., :3]` to save what was rendered. `.npy` keeps the exact values.
    """
    from PIL import Image

    suffix = as_path(path).suffix.lower()
    with atomic_write(path) as file:
        if suffix not in _OPTIONS:
            raise RlxError(f"a picture's name must end in one of {', '.join(IMAGE_SUFFIXES)}")
        if suffix == ".npy":
            np.save(file, np.asarray(array), allow_pickle=False)
            return
        pixels = to_bytes(array)
        if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)) or not pixels.size:
            raise RlxError(f"a picture has shape (H, W) or (H, W, 1, 3 or 4), not {pixels.shape}")
        if pixels.shape[2:] == (1,):
            pixels = pixels[..., 0]
        if pixels.shape[2:] == (4,) and suffix in OPAQUE_SUFFIXES:
            raise RlxError("JPEG cannot hold transparency; use .png or .webp")
        encoded = io.BytesIO()
        try:
            Image.fromarray(pixels).save(encoded, **_OPTIONS[suffix])
        except ValueError as error:
            raise RlxError(str(error)) from None
        file.write(encoded.getbuffer())


def write_images(paths: Iterable[PathLike], arrays: Iterable[ArrayLike]) -> None:
    """`write_image` for each pair, several at a time: encoding takes far longer than a render."""
    list(map_ahead(lambda pair: write_image(*pair), zip(paths, arrays, strict=True)))
