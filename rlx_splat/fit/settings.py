"""What a user chooses about a fit, and what follows from that."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from rlx_splat.capture import View
from rlx_splat.checks import check_integer
from rlx_splat.errors import RlxError
from rlx_splat.fit.recipe import Recipe, preset_recipe
from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.vulkan.adapter import best_adapter

MAX_STEPS = 10_000_000
MAX_SPLATS = 10_000_000  # their SH coefficients fill the largest buffer of Vulkan and Metal
_BYTES_PER_SPLAT = 2000  # values, notes, gradients and lists, and a second copy while refining
_BYTES_PER_PIXEL = 200
_ASSUMED_MEMORY = 8 << 30  # where the system does not say


@dataclass(frozen=True)
class Settings:
    preset: str = "default"
    steps: int | None = None
    max_splats: int | None = None
    holdout: int = 8
    downscale: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        preset_recipe(self.preset)
        limits = {"steps": (1, MAX_STEPS), "max_splats": (1, MAX_SPLATS), "holdout": (0, 2**31)}
        for name, limit in {**limits, "downscale": (1, 2**15), "seed": (0, 2**63)}.items():
            if getattr(self, name) is not None or name not in ("steps", "max_splats"):
                check_integer(name, getattr(self, name), *limit)
                object.__setattr__(self, name, int(getattr(self, name)))

    @classmethod
    def resumed(cls, stored: dict[str, Any], given: dict[str, Any]) -> "Settings":
        """Those of an earlier start. Only `max_splats` may change, to get past a lack of memory."""
        earlier = cls(**{field.name: stored.get(field.name) for field in fields(cls)})  # type: ignore
        for name, value in given.items():
            if name != "max_splats" and value != (before := getattr(earlier, name)):
                was = f"the default {name}" if before is None else f"{name} {before}"
                raise RlxError(
                    f"this fit was started with {was}, and cannot be resumed with {value}; "
                    "leave that option out, or pass --overwrite instead to start again"
                )
        return replace(earlier, **given)

    def stored(self, views: Sequence[View]) -> dict[str, Any]:
        """These settings, and a digest that tells one set of training views from another."""
        digest = hashlib.sha256()
        for view in views:
            digest.update(repr((view.name, view.width, view.height)).encode())
            digest.update((view.camera.viewmat.round(4) + 0.0).astype("<f8").tobytes())
        return {**asdict(self), "capture": digest.hexdigest()[:16]}

    def recipe(self, views: Sequence[View], memory: int) -> Recipe:
        """The preset, scaled to the views, and with no more splats than half of `memory` holds."""
        pixels = [view.width * view.height for view in views]
        recipe = preset_recipe(self.preset).scaled(len(views), float(np.mean(pixels)), self.steps)
        room = max(memory // 2 - _BYTES_PER_PIXEL * max(pixels), memory // 8) // _BYTES_PER_SPLAT
        return replace(
            recipe, splats=min(recipe.splats, self.max_splats or max(room, 1), MAX_SPLATS)
        )


def host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return _ASSUMED_MEMORY
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def device_memory(name: str) -> int:
    """The bytes that a fit may plan with."""
    if name == "cuda":
        return cuda_driver().free_bytes()
    if name == "vulkan":
        return best_adapter().memory_bytes
    return host_memory() // 2  # Metal shares the host's
