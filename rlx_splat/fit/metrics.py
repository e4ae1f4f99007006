"""How alike two pictures are."""

import numpy as np

from rlx_splat.kernels.fit.layout import SSIM_C1, SSIM_C2, SSIM_RADIUS, SSIM_SIGMA

_LEAST_ERROR = 1e-10  # equal pictures score 100 dB, since JSON has no infinity


def blur(picture: np.ndarray) -> np.ndarray:
    """SSIM's window on an (H, W, C) picture, with zeros beyond its edges."""
    from scipy import ndimage

    return ndimage.gaussian_filter(
        picture, SSIM_SIGMA, mode="constant", radius=SSIM_RADIUS, axes=(0, 1)
    )


def ssim_with_slopes(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, ...]:
    """SSIM at each pixel, and its derivatives by the blurred x, x^2 + y^2 and x y."""
    mean_x, mean_y = blur(x), blur(y)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    light, structure = 2 * product + SSIM_C1, 2 * (blur(x * y) - product) + SSIM_C2
    energy, spread = squares + SSIM_C1, blur(x * x + y * y) - squares + SSIM_C2
    ssim = light * structure / (energy * spread)
    by_mean = 2 * mean_y * (structure - light) / (energy * spread)
    by_mean -= 2 * mean_x * ssim * (1 / energy - 1 / spread)
    return ssim, by_mean, -ssim / spread, 2 * light / (energy * spread)


def compare(render: np.ndarray, photo: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    """PSNR and SSIM of two (H, W, 3) pictures from 0 to 1, over the known pixels.

    SSIM counts the windows that lie wholly inside the picture, if there are any.
    """
    x, y = render * known[..., None], photo * known[..., None]
    error = np.square(x - y).sum(dtype=np.float64) / (3 * known.sum())
    inner = np.zeros_like(known)
    inner[SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS] = True
    counted = known & inner if (known & inner).any() else known
    ssim = ssim_with_slopes(x, y)[0].mean(dtype=np.float64, where=counted[..., None])
    return float(-10 * np.log10(max(error, _LEAST_ERROR))), float(ssim)
