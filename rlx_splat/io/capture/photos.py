"""Reading photos and masks from image files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from rlx_splat.capture import Photo, unit_range
from rlx_splat.errors import RlxError
from rlx_splat.io.capture.resample import Resampler, image_pixels

Size = tuple[float, float]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RlxError(f"cannot read the image {path}: {error}") from None


def stored_size(path: Path) -> tuple[int, int]:
    """An image's width and height, from its header alone."""
    with _opened(path) as image:
        return image.size


def camera_of(path: Path) -> tuple[object, ...]:
    """What tells one camera from another, as far as a photo's header says."""
    with _opened(path) as image:
        exif = image.getexif()
        focal_length = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.FocalLength)
        return image.size, exif.get(ExifTags.Base.Model), str(focal_length)


def check_same_shape(path: Path, size: Size, expected: Size, source: str) -> None:
    """Require that an image of `size` can be a resized copy of one of the `expected` size."""
    (width, height), (full_width, full_height) = size, expected
    stretch = width / full_width * full_height / height
    rounding = 1 / min(width, full_width) + 1 / min(height, full_height)
    if abs(stretch - 1) > 0.02 + rounding:
        turned = (width - height) * (full_width - full_height) < 0
        raise RlxError(
            f"{path} is {width:g}x{height:g}, but {source} is {full_width:g}x{full_height:g}; "
            f"was it {'rotated' if turned else 'cropped'}?"
        )


def read_pixels(path: Path) -> tuple[np.ndarray, bool]:
    """The stored pixels as premultiplied RGBA bytes, and whether any is less than opaque."""
    with _opened(path) as image:
        may_be_transparent = image.has_transparency_data
        rgba = (_deep_grey(path, image) if image.mode[0] in "IF" else image).convert("RGBA")
    pixels = image_pixels(rgba)
    has_alpha = may_be_transparent and bool(pixels[..., 3].min() < 255)
    if has_alpha:
        alpha = pixels[..., 3].astype(np.uint16)
        for channel in range(3):
            pixels[..., channel] = (alpha * pixels[..., channel] + 127) // 255
    return pixels, has_alpha


def _deep_grey(path: Path, image: Image.Image) -> Image.Image:
    """16-bit or float grey as 8-bit. Pillow's own conversion clips where it should scale."""
    values = np.asarray(image)
    if values.dtype.kind != "f":
        values = values.clip(0, 65535).astype(np.uint16)
    grey = Image.fromarray((unit_range(str(path), values) * 255 + 0.5).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def read_mask(path: Path, size: tuple[int, int]) -> np.ndarray:
    """True where a mask is bright or, if it has transparency, opaque; resized to `size`."""
    with _opened(path) as image:
        check_same_shape(path, image.size, size, "its photo")
        resized = image.resize(size, Image.Resampling.NEAREST)
        if resized.has_transparency_data:
            alpha = np.asarray(resized.convert("RGBA").getchannel("A"))
            if alpha.min() < 255:
                return alpha > 127
        if resized.mode[0] in "IF":
            levels = np.asarray(resized)
        else:
            levels = np.asarray(resized.convert("L"))
    # Relative to the brightest, so that masks of 0 and 1 read like masks of 0 and 255.
    return levels > levels.max() / 2


def load_photo(
    path: Path, resample: Resampler, mask_path: Path | None, mask_is_inverted: bool
) -> Photo:
    """Decode, undistort and downscale one photo and its mask."""
    pixels, has_alpha = read_pixels(path)
    height, width = pixels.shape[:2]
    if (width, height) != (resample.lens.width, resample.lens.height):
        raise RlxError(f"{path} has changed size since the capture was loaded")
    mask = None
    if mask_path is not None:
        known = read_mask(mask_path, (width, height)) ^ mask_is_inverted
        words = known * np.uint32(0xFFFFFFFF)
        # A pixel that takes any colour from an ignored one is ignored too.
        mask = resample(words.view(np.uint8).reshape(pixels.shape))[..., 0] == 255
    return Photo(resample(pixels), has_alpha, mask)
