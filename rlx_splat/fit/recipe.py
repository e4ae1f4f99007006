"""Every number that steers a fit, and how they follow the capture's size."""

import math
from dataclasses import dataclass, replace

from rlx_splat.errors import RlxError


@dataclass(frozen=True)
class Recipe:
    """Times are shares of the whole run. A pair is a rate at the start and at the end.

    `steps`, `splats` and `stereo_points` suit about 90 photos of half a megapixel; `scaled` fits
    them to a capture.
    """

    steps: int = 8000
    splats: int = 500_000
    stereo_points: int = 30_000
    first_opacity: float = 0.3

    half_size_until: float = 0.5
    quarter_size_until: float = 0.15
    sh_from: float = 0.15
    sh_interval: float = 0.1

    l1: float = 0.7
    l2: tuple[float, float] = (0.5, 15.0)
    ssim: tuple[float, float] = (0.3, 0.3)
    exposure_rate: float = 0.3
    hand_over_at: float = 0.25

    haste: float = 1.0  # multiplies every rate, so that a short fit gets as far
    position_rate: tuple[float, float] = (1e-3, 3e-5)  # times the splat's distance
    scale_rate: tuple[float, float] = (0.03, 0.012)
    rotation_rate: tuple[float, float] = (0.01, 0.002)
    opacity_rate: tuple[float, float] = (0.04, 0.012)
    color_rate: tuple[float, float] = (0.003, 0.0006)
    sh_rate: tuple[float, float] = (0.01, 0.003)
    sh_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.995)
    ease_from: float = 0.7
    ease_powers: tuple[float, float] = (1.0, 1.0)

    opacity_penalty: float = 0.015
    scale_penalty: float = 0.0
    smallest_pixels: float = 0.05
    dropout: float = 0.1
    dropout_until: float = 0.9
    clearance: float = 0.5

    refinements: int = 50
    grow_from: float = 0.03
    grow_until: float = 0.6
    prune_until: float = 0.85
    least_pull: float = 5e-4
    faintest: float = 0.02
    split: tuple[float, float, float, float] = (1.2, 0.55, 0.9, 0.65)

    def scaled(self, photos: int, pixels: float, steps: int | None = None) -> "Recipe":
        """For this many photos of this mean size."""
        more_photos, more_pixels = photos / 90, pixels / 500_000
        detail = math.sqrt(more_pixels) * max(more_photos * more_pixels, more_pixels**0.5) ** 0.25
        usual_steps = self.steps * min(max(more_photos, 0.25), 40) ** 0.5
        steps = steps or int(round(usual_steps, -2))
        detail *= min(1.0, steps / usual_steps) ** 0.25  # a short fit cannot use as many splats
        return replace(
            self,
            steps=steps,
            splats=max(2000, round(self.splats * detail)),
            stereo_points=round(self.stereo_points * min(max(detail, 0.1), 3)),
            haste=self.haste * min(max(4000 / steps, 1), 40) ** 0.4,
            least_pull=self.least_pull / more_pixels**0.25,
        )


PRESETS = {
    "fast": Recipe(steps=3500, stereo_points=10_000, splats=300_000),
    "default": Recipe(),
    "quality": Recipe(steps=30_000, splats=1_000_000),
}


def preset_recipe(name: str) -> Recipe:
    if not isinstance(name, str) or name not in PRESETS:
        raise RlxError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
    return PRESETS[name]


def between(ends: tuple[float, float], time: float) -> float:
    """From the first to the second by equal ratios, as `time` goes from 0 to 1."""
    first, last = ends
    return first * (last / first) ** time if first else 0.0
