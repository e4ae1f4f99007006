"""How alike a render and a photo are."""

import math

import numpy as np

from rlx_splat.capture import Photo
from rlx_splat.fit.photos import pack_photo
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit.layout import SSIM_RADIUS
from rlx_splat.kernels.fit.loss import score_sums

_LEAST_ERROR = 1e-10  # equal pictures score 100 dB, since JSON has no infinity


def compare(
    device: Device, rgba: DeviceArray, photo: Photo, background: np.ndarray
) -> tuple[float, float] | None:
    """PSNR and SSIM over the known pixels, if there are any. The render is clipped to 0..1.

    SSIM counts the windows that lie wholly inside the picture, if there are any.
    """
    mask = np.ones(photo.pixels.shape[:2], bool) if photo.mask is None else photo.mask
    known = np.count_nonzero(mask)
    inner = np.count_nonzero(mask[SSIM_RADIUS:-SSIM_RADIUS, SSIM_RADIUS:-SSIM_RADIUS])
    if not known:
        return None
    words, behind = device.borrow(pack_photo(photo)), device.borrow(background)
    error, ssim = score_sums(device, rgba, words, behind, SSIM_RADIUS if inner else 0)
    psnr = -10 * math.log10(max(error / (3 * known), _LEAST_ERROR))
    return psnr, float(ssim / (3 * (inner or known)))
