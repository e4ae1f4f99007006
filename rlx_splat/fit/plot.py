"""The picture of a fit's loss."""

import numpy as np
from numpy.typing import ArrayLike

_WIDTH, _HEIGHT = 800, 450
_LEFT, _TOP, _RIGHT, _BOTTOM = 80, 40, 770, 395
_SMOOTHNESS = 2  # drawn this many times larger, then shrunk
_MOST_POINTS = 200
_INK, _GRID, _LINE, _BAND = "#333333", "#e3e3e3", "#1f5fbf", "#c9dbf5"


def plot_losses(losses: np.ndarray) -> np.ndarray:
    """RGB bytes: the mean loss and its range over each run of steps, on a logarithmic axis."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (_WIDTH * _SMOOTHNESS, _HEIGHT * _SMOOTHNESS), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(14 * _SMOOTHNESS)

    def scaled(xs: ArrayLike, ys: ArrayLike) -> list[float]:
        return (np.column_stack([xs, ys]) * _SMOOTHNESS).ravel().tolist()

    def label(x: float, y: float, text: str, anchor: str) -> None:
        draw.text((x * _SMOOTHNESS, y * _SMOOTHNESS), text, _INK, font, anchor)

    values = np.nan_to_num(losses, nan=1, posinf=1).clip(1e-9) if len(losses) else np.ones(1)
    runs = np.array_split(values, min(len(values), _MOST_POINTS))
    low, high = np.log(values.min()) - 0.05, np.log(values.max()) + 0.05

    def height_of(loss: ArrayLike) -> np.ndarray:
        return np.interp(np.log(np.asarray(loss)), (low, high), (_BOTTOM, _TOP))

    for loss in np.exp(np.linspace(low, high, 6)):
        y = float(height_of(loss))
        draw.line(scaled([_LEFT, _RIGHT], [y, y]), _GRID, _SMOOTHNESS)
        label(_LEFT - 8, y, f"{loss:.3g}", "rm")
    for share in np.linspace(0, 1, 5):
        label(_LEFT + share * (_RIGHT - _LEFT), _BOTTOM + 8, f"{share * len(losses):,.0f}", "mt")
    label((_LEFT + _RIGHT) / 2, _BOTTOM + 30, "step", "mt")
    label(_LEFT, _TOP - 12, "training loss", "ls")
    if len(runs) > 1:
        xs = np.linspace(_LEFT, _RIGHT, len(runs))
        least, mean, most = height_of([(run.min(), run.mean(), run.max()) for run in runs]).T
        draw.polygon(scaled(np.r_[xs, xs[::-1]], np.r_[least, most[::-1]]), _BAND)
        draw.line(scaled(xs, mean), _LINE, 2 * _SMOOTHNESS, "curve")
    return np.asarray(image.reduce(_SMOOTHNESS))
