"""Every number that steers a fit, and how they follow the capture's size."""

import math
from dataclasses import dataclass, replace

from rlx_splat.errors import RlxError

_USUAL_PHOTOS, _USUAL_PIXELS = 90, 500_000


@dataclass(frozen=True)
class Recipe:
    """Times are shares of the whole run. A pair is a value at the start and at the end.

    These suit about 90 photos of half a megapixel; `scaled` fits them to a capture.
    """

    steps: int = 8000
    splats: int = 500_000  # a ceiling
    stereo_points: int = 30_000
    first_opacity: float = 0.3

    quarter_size_until: float = 0.18
    half_size_until: float = 0.55
    sh_from: float = 0.15
    sh_interval: float = 0.1  # from one degree to the next

    least_light: float = 2e-3  # a step blends no splat behind this transmittance
    l1: float = 0.7
    l2: tuple[float, float] = (0.5, 60.0)  # light while errors are large, or they drown the rest
    ssim: float = 0.3
    exposure_rate: float = 0.3
    hand_over_at: float = 0.15  # see exposure.py
    exposure_slack: float = 0.06

    haste: float = 1.0  # multiplies every rate, so that a short fit gets as far
    position_rate: tuple[float, float] = (1e-3, 3e-5)  # times the splat's distance
    scale_rate: tuple[float, float] = (0.03, 0.012)
    rotation_rate: tuple[float, float] = (0.01, 0.002)
    opacity_rate: tuple[float, float] = (0.04, 0.015)
    color_rate: tuple[float, float] = (0.003, 0.0008)
    sh_rate: tuple[float, float] = (0.01, 0.003)
    betas: tuple[float, float] = (0.9, 0.995)
    ease_from: float = 0.8  # then all rates fall to zero

    opacity_penalty: float = 0.03  # on the mean opacity at the ceiling, for the splats in view
    sh_decay: float = 0.0  # times the SH rate
    dropout: float = 0.1  # the share of splats hidden from each step
    dropout_until: float = 0.9
    smallest_pixels: float = 0.05  # a splat's standard deviation, in its nearest photo
    # The same over its distance. Projected, a larger splat beside a camera veils the whole picture.
    largest: float = 0.2
    clearance: float = 0.25  # no splat is nearer a camera than this share of its nearest surface

    refinements: int = 50
    grow_from: float = 0.03
    grow_until: float = 0.6
    prune_until: float = 0.85
    least_pull: float = 5e-4  # the mean absolute gradient, by half pictures, that splits a splat
    faintest: float = 0.02
    split: tuple[float, float, float, float] = (1.2, 0.55, 0.9, 0.65)  # see refine.settle

    def scaled(self, photos: int, pixels: float, steps: int | None = None) -> "Recipe":
        """For this many photos of this mean size, and perhaps a given number of steps."""
        more_photos, more_pixels = photos / _USUAL_PHOTOS, pixels / _USUAL_PIXELS
        usual_steps = self.steps * _clip(more_photos, 0.25, 40) ** 0.5
        steps = steps or int(round(usual_steps, -2))
        detail = math.sqrt(more_pixels) * max(more_photos * more_pixels, more_pixels**0.5) ** 0.25
        detail *= min(1.0, steps / usual_steps) ** 0.25  # a short fit cannot use as many splats
        scarcity = _clip((60 - photos) / 35, 0, 1)  # few photos are easily learnt by heart
        return replace(
            self,
            steps=steps,
            splats=max(2000, round(self.splats * detail)),
            stereo_points=round(self.stereo_points * _clip(detail, 0.1, 3)),
            hand_over_at=_clip(3 * photos / steps, self.hand_over_at, 0.4),
            haste=self.haste * _clip((12_000 / steps) ** 0.4, 0.8, 4.5),
            sh_decay=self.sh_decay + 0.5 * scarcity,
            dropout=self.dropout * (1 + scarcity),
            least_pull=self.least_pull / more_pixels**0.25,
        )


PRESETS = {
    "fast": Recipe(
        steps=5400,
        splats=150_000,
        stereo_points=10_000,
        quarter_size_until=0.25,
        half_size_until=0.72,
    ),
    "default": Recipe(),
    # A longer fit learns its photos by heart, unless it hides and prunes more splats.
    "quality": Recipe(
        steps=16_000,
        splats=1_000_000,
        stereo_points=60_000,
        least_pull=4e-4,
        dropout=0.2,
        opacity_penalty=0.2,
    ),
}


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def preset_recipe(name: str) -> Recipe:
    if not isinstance(name, str) or name not in PRESETS:
        raise RlxError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
    return PRESETS[name]


def between(ends: tuple[float, float], time: float) -> float:
    """From the first to the second by equal ratios, as `time` goes from 0 to 1."""
    first, last = ends
    return first * (last / first) ** time


def ramp(time: float, start: float, end: float) -> float:
    """0 at `start` and 1 at `end`, and level beyond them."""
    return _clip((time - start) / (end - start), 0.0, 1.0)
