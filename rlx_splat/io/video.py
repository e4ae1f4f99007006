"""Writing a run of pictures as a GIF or an MP4."""

import importlib.util
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.checks import check_real
from rlx_splat.errors import RlxError
from rlx_splat.io.files import PathLike, as_path, atomic_write
from rlx_splat.io.images import to_bytes
from rlx_splat.io.threads import map_ahead

VIDEO_SUFFIXES = (".gif", ".mp4")
MAX_GIF_PIXELS = 1 << 29  # over all frames, as the encoder holds them in memory
MAX_GIF_FPS = 50  # browsers slow down anything faster
_PALETTE_SAMPLES = 1 << 15


def check_video(path: PathLike, fps: float, pixels: int = 0) -> None:
    """Refuse a video that cannot be written. `pixels` is the total over its frames."""
    suffix = as_path(path).suffix.lower()
    check_real("fps", fps, 0.1, 1000)
    if suffix not in VIDEO_SUFFIXES:
        raise RlxError(f"a video's name must end in {' or '.join(VIDEO_SUFFIXES)}")
    if suffix == ".mp4" and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise RlxError("MP4 needs the video extra: pip install imageio-ffmpeg. Or write a .gif")
    if suffix == ".gif" and fps > MAX_GIF_FPS:
        raise RlxError(f"a GIF plays at most {MAX_GIF_FPS} frames a second; write an .mp4")
    if suffix == ".gif" and pixels > MAX_GIF_PIXELS:
        raise RlxError(
            f"a GIF may hold {MAX_GIF_PIXELS:,} pixels over all its frames; "
            "use fewer or smaller frames, or write an .mp4"
        )


def write_video(path: PathLike, frames: Iterable[ArrayLike], fps: float = 25) -> None:
    """Write (H, W) or (H, W, 3) frames of one size, as bytes or as floats from 0 to 1."""
    check_video(path, fps)
    write = _write_gif if as_path(path).suffix.lower() == ".gif" else _write_mp4
    with atomic_write(path) as file:
        write(file, _checked_frames(frames, path, fps), fps)


def _checked_frames(
    frames: Iterable[ArrayLike], path: PathLike, fps: float
) -> Iterator[np.ndarray]:
    shape = None
    for count, frame in enumerate(map_ahead(to_bytes, frames), 1):
        rgb = np.dstack([frame] * 3) if frame.ndim == 2 else frame
        shape = shape or rgb.shape
        if rgb.shape != shape or shape[2:] != (3,) or not rgb.size:
            raise RlxError(f"frames must be RGB and of one size, but frame {count} is {rgb.shape}")
        check_video(path, fps, count * shape[0] * shape[1])
        yield rgb
    if shape is None:
        raise RlxError("there are no frames")


def _write_gif(file: BinaryIO, frames: Iterator[np.ndarray], fps: float) -> None:
    """One palette serves all frames: a palette for each is many times slower, and flickers."""
    from PIL import Image

    held = list(frames)
    rng, share = np.random.default_rng(0), max(1, _PALETTE_SAMPLES // len(held))
    sample = np.concatenate([rng.choice(frame.reshape(-1, 3), share) for frame in held])
    palette = Image.fromarray(sample[None]).quantize(method=Image.Quantize.MEDIANCUT, kmeans=1)
    images = (
        Image.fromarray(frame).quantize(palette=palette, dither=Image.Dither.NONE) for frame in held
    )
    duration = 10 * round(100 / fps)
    next(images).save(
        file, "GIF", save_all=True, append_images=images, duration=duration, loop=0, optimize=False
    )


def _write_mp4(file: BinaryIO, frames: Iterator[np.ndarray], fps: float) -> None:
    import imageio.v2 as imageio

    first = next(frames)
    padding = ((0, first.shape[0] % 2), (0, first.shape[1] % 2), (0, 0))  # H.264 needs even sides
    with tempfile.TemporaryDirectory() as folder:  # ffmpeg needs a name to write to
        video = Path(folder, "video.mp4")
        try:
            with imageio.get_writer(video, fps=fps, quality=7, macro_block_size=1) as writer:
                for frame in chain([first], frames):
                    writer.append_data(np.pad(frame, padding, mode="edge"))
        except RuntimeError as error:
            raise RlxError(f"ffmpeg failed: {error}") from None
        with open(video, "rb") as encoded:
            shutil.copyfileobj(encoded, file)
