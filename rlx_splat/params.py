"""Settings for a render and for its gradient."""

from dataclasses import dataclass, field, replace

import numpy as np

from rlx_splat.checks import check_integer, check_real, check_type
from rlx_splat.errors import RlxError

FOOTPRINTS = ("ewa", "ewa_antialiased", "ray")
MAX_IMAGE_SIDE = 16384


def _unbox_numbers(params: object) -> None:
    """NumPy's scalars become Python's, which do not overflow in products of sizes."""
    for name, value in vars(params).items():
        if isinstance(value, np.generic):
            object.__setattr__(params, name, value.item())


@dataclass(frozen=True)
class RenderParams:
    """How to draw a scene.

    footprint: one of `FOOTPRINTS`. By default `ewa`, or `ewa_antialiased` for a scene so marked.
    radius_scale: multiplies every standard deviation.
    alpha_cutoff: a splat is skipped at pixels where its alpha is below this.
    transmittance_threshold: a pixel stops once its transmittance is below this.
    max_splat_steps: a pixel stops after blending this many splats.
    tile_size: a tuning hint, which never changes the picture.
    max_list_entries: a budget for splat-tile pairs; a render that needs more is an error.
    """

    width: int = 640
    height: int = 360
    footprint: str | None = None
    radius_scale: float = 1.0
    alpha_cutoff: float = 1 / 255
    transmittance_threshold: float = 1e-4
    max_splat_steps: int | None = None
    tile_size: int | None = None
    max_list_entries: int | None = None

    def __post_init__(self) -> None:
        check_integer("width", self.width, 1, MAX_IMAGE_SIDE)
        check_integer("height", self.height, 1, MAX_IMAGE_SIDE)
        if self.footprint is not None and self.footprint not in FOOTPRINTS:
            raise RlxError(
                f"footprint must be one of {', '.join(FOOTPRINTS)}, not {self.footprint!r}"
            )
        check_real("radius_scale", self.radius_scale, 0, above=True)
        check_real("alpha_cutoff", self.alpha_cutoff, 0, 1)
        check_real("transmittance_threshold", self.transmittance_threshold, 0, 1)
        for name in ("max_splat_steps", "tile_size", "max_list_entries"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        _unbox_numbers(self)

    def for_scene(self, antialiased: bool) -> "RenderParams":
        """These settings, with the footprint that a marked scene asks for if none was chosen."""
        if antialiased and self.footprint is None:
            return replace(self, footprint="ewa_antialiased")
        return self


@dataclass(frozen=True)
class BackwardParams:
    """How to differentiate a render. All options are off by default; three change the gradient.

    loss_grad_clip: each element of the incoming gradient is clamped to plus or minus this.
    sh_band: the highest SH degree used; higher coefficients are ignored and get zero gradient.
    max_anisotropy: a splat's short axes are raised to its longest divided by this.
    screen_gradients: also give an (N, 4) array, which densification reads: the gradient by each
        projected centre in pixels (x, y), then the sums over pixels of its absolute values (x, y).
    """

    render: RenderParams = field(default_factory=RenderParams)
    loss_grad_clip: float | None = None
    sh_band: int | None = None
    max_anisotropy: float | None = None
    screen_gradients: bool = False

    def __post_init__(self) -> None:
        check_type("render", self.render, RenderParams)
        if self.loss_grad_clip is not None:
            check_real("loss_grad_clip", self.loss_grad_clip, 0, above=True)
        if self.sh_band is not None:
            check_integer("sh_band", self.sh_band, 0, 3)
        if self.max_anisotropy is not None:
            check_real("max_anisotropy", self.max_anisotropy, 1)
        _unbox_numbers(self)
