"""The parity matrix: every case, with every footprint, on every device, against both oracles."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.kernels.devices import DEVICE_NAMES, available_devices
from rlx_splat.meta import VIEWMAT, render_meta
from rlx_splat.params import FOOTPRINTS, BackwardParams
from rlx_splat.reference import backward_reference, borderline_pixels, render_arrays
from rlx_splat.rendering import render, render_backward
from rlx_splat.scene import SCENE_ARRAYS
from rlx_splat.scenes import CASE_NAMES, Case, make_case

# Against the oracles. Depth meets the image's tolerances as a fraction of the greatest depth.
IMAGE_MEAN_TOLERANCE = 1e-5  # mean absolute error
IMAGE_P999_TOLERANCE = 1e-4  # 99.9% of the values are this close
GRADIENT_TOLERANCE = 1e-3  # relative L2 error of each array

# Against other renderers.
RLX_MEAN_TOLERANCE = 1e-5
RLX_REFERENCE_TOLERANCE = 1e-5  # for every value of the reference render
GSPLAT_MEAN_TOLERANCE = 5e-5
GSPLAT_GRADIENT_TOLERANCE = 2e-2

# Depth and the gradients jump where a splat crosses a threshold, and float32 cannot tell on which
# side an alpha this close to one lies. Such pixels (under 1% in any case) are compared in colour
# and alpha only.
BORDERLINE_MARGIN = 2e-4

# The gradients for a splat's rotation and for its log scales are the antisymmetric and the
# diagonal part of one matrix. For a round splat the first cancels to zero, and leaves rounding
# errors in proportion to the second. So it is never measured against less than this share of it.
_ROTATION_FLOOR = 1e-2


@dataclass(frozen=True, eq=False)
class ParityResult:
    """One cell of the matrix. Without a render, the errors are NaN and the pictures are None.

    image_mean, image_p999: the mean and the 99.9th percentile of the absolute error in RGBA.
    depth_mean, depth_p999: the same for depth, as a fraction of the greatest depth.
    gradient_error: the relative L2 error of the worst array, whose name is `gradient_name`.
    message: why the status is not "pass".
    image, reference: (H, W, 4), from the device and from the oracle.
    """

    case: str
    footprint: str
    device: str
    status: Literal["pass", "fail", "absent"]
    message: str = ""
    image_mean: float = math.nan
    image_p999: float = math.nan
    depth_mean: float = math.nan
    depth_p999: float = math.nan
    gradient_error: float = math.nan
    gradient_name: str = ""
    image: np.ndarray | None = None
    reference: np.ndarray | None = None


def run_parity(
    devices: Iterable[str] | None = None, cases: Iterable[str] | None = None
) -> Iterator[ParityResult]:
    """The result for each device, case and footprint. By default, all devices and all cases.

    Devices are the outer loop, as changing device compiles the kernels again.
    """
    device_names = chosen_names("device", devices, DEVICE_NAMES)
    case_names = chosen_names("scene", cases, CASE_NAMES)
    available = available_devices()
    for device in device_names:
        for name in case_names:
            for footprint in FOOTPRINTS:
                if device in available:
                    yield _expectation(name, footprint).check(device)
                else:
                    yield ParityResult(name, footprint, device, "absent", f"{device} is absent")


class Expectation:
    """What the oracles give for one case: the images, and the gradients for a fixed random loss.

    `options` are those of `BackwardParams`.
    """

    def __init__(
        self,
        case: Case,
        *,
        loss_grad_clip: float | None = None,
        sh_band: int | None = None,
        max_anisotropy: float | None = None,
    ) -> None:
        drawn = case.params.for_scene(case.scene.antialiased)
        self.case, self.footprint = case, drawn.footprint or "ewa"
        self.backward_params = BackwardParams(case.params, loss_grad_clip, sh_band, max_anisotropy)
        backward = replace(self.backward_params, render=drawn)
        arrays, meta = case.scene.arrays(), render_meta(case.camera, drawn, case.background)

        self.rgba, self.depth = render_arrays(arrays, meta, drawn)
        self.depth_scale = float(self.depth.max()) or 1.0
        self.settled = np.ones(self.depth.shape, bool)
        for params in {BackwardParams(drawn), backward}:
            self.settled &= ~borderline_pixels(arrays, meta, params, BORDERLINE_MARGIN)

        seeds = np.random.default_rng(0).uniform(-0.7, 1.3, (*self.depth.shape, 5))
        seeds *= self.settled[..., None]
        self.d_rgba = seeds[..., :4].astype(np.float32)
        self.d_depth = (seeds[..., 4] / self.depth_scale).astype(np.float32)
        *gradients, d_meta = backward_reference(arrays, meta, self.d_rgba, backward, self.d_depth)
        self.gradients = dict(zip(SCENE_ARRAYS, gradients, strict=True))
        self.gradients["viewmat"] = d_meta[VIEWMAT].reshape(4, 4)

    def check(self, device: str) -> ParityResult:
        """Render and differentiate on `device`, and judge the outcome."""
        case = self.case
        seen = case.scene, case.camera
        try:
            rgba, depth = render(*seen, case.params, case.background, device, depth=True)
            found = render_backward(
                *seen,
                self.backward_params,
                self.d_rgba,
                case.background,
                device,
                d_depth=self.d_depth,
            )
        except RlxError as error:
            return ParityResult(case.name, self.footprint, device, "fail", str(error))
        gradients = {name: getattr(found, name) for name in self.gradients}
        return self.judge(device, rgba, depth, gradients)

    def judge(
        self, device: str, rgba: np.ndarray, depth: np.ndarray, gradients: Mapping[str, np.ndarray]
    ) -> ParityResult:
        """Hold a device's output to the tolerances."""
        image_mean, image_p999 = image_errors(rgba, self.rgba)
        # A product, so that a NaN at a borderline pixel still counts.
        weights = self.settled / self.depth_scale
        with np.errstate(invalid="ignore"):
            depth_mean, depth_p999 = image_errors(depth * weights, self.depth * weights)
        errors = gradient_errors(gradients, self.gradients)
        worst = max(errors, key=errors.__getitem__)
        measures = [
            ("mean image error", image_mean, IMAGE_MEAN_TOLERANCE),
            ("99.9% image error", image_p999, IMAGE_P999_TOLERANCE),
            ("mean depth error", depth_mean, IMAGE_MEAN_TOLERANCE),
            ("99.9% depth error", depth_p999, IMAGE_P999_TOLERANCE),
            *((f"{name} gradient error", e, GRADIENT_TOLERANCE) for name, e in errors.items()),
        ]
        faults = [
            f"{what} {error:.2g} is over {limit:g}"
            for what, error, limit in measures
            if not error <= limit
        ]
        return ParityResult(
            case=self.case.name,
            footprint=self.footprint,
            device=device,
            status="fail" if faults else "pass",
            message="; ".join(faults),
            image_mean=image_mean,
            image_p999=image_p999,
            depth_mean=depth_mean,
            depth_p999=depth_p999,
            gradient_error=errors[worst],
            gradient_name=worst,
            image=rgba,
            reference=self.rgba,
        )


def image_errors(image: np.ndarray, reference: np.ndarray) -> tuple[float, float]:
    """The mean and the 99.9th percentile of the absolute error.

    Both are infinite if the shape is wrong or any value is not finite.
    """
    if not _comparable(image, reference):
        return math.inf, math.inf
    errors = np.abs(image - reference.astype(np.float64))
    return float(errors.mean()), float(np.quantile(errors, 0.999, method="inverted_cdf"))


def gradient_errors(
    gradients: Mapping[str, np.ndarray], reference: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """The relative L2 error of each array in `reference`.

    It is infinite if the shape is wrong, a value is not finite, or an array should be all zeros
    and is not.
    """
    floors = {"rotations": _ROTATION_FLOOR * _norm(reference["scales"])}
    errors = dict.fromkeys(reference, math.inf)
    for name, expected in reference.items():
        if _comparable(gradients[name], expected):
            error = _norm(gradients[name] - expected)
            size = max(_norm(expected), floors.get(name, 0))
            errors[name] = error / size if size else math.inf if error else 0.0
    return errors


def _norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.float64)))


def _comparable(found: np.ndarray, expected: np.ndarray) -> bool:
    finite = np.isfinite(found).all() and np.isfinite(expected).all()
    return found.shape == expected.shape and bool(finite)


@cache
def _expectation(name: str, footprint: str) -> Expectation:
    case = _case(name)
    return Expectation(replace(case, params=replace(case.params, footprint=footprint)))


_case = cache(make_case)


def chosen_names(kind: str, names: Iterable[str] | None, known: tuple[str, ...]) -> tuple[str, ...]:
    """`names`, each of which must be known; or by default, all that are."""
    chosen = known if names is None else (names,) if isinstance(names, str) else tuple(names)
    for name in chosen:
        if name not in known:
            raise RlxError(f"there is no {kind} named {name!r}; the names are {', '.join(known)}")
    return chosen
