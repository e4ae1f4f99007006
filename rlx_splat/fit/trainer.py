"""The training step. Every random choice follows from the seed and the step's number."""

import math
from collections.abc import Sequence

import numpy as np

from rlx_splat.capture import View
from rlx_splat.fit.densify import Densifier, SplitAndPrune
from rlx_splat.fit.exposure import find_neighbours, kept_from_scene
from rlx_splat.fit.loss import step_executable
from rlx_splat.fit.photos import DevicePhotos
from rlx_splat.fit.recipe import Recipe, between, ramp
from rlx_splat.fit.splats import Splats
from rlx_splat.fit.state import FitState
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit import adam, layout
from rlx_splat.kernels.fit.views import begin_step, end_step
from rlx_splat.meta import META_SIZE, render_meta
from rlx_splat.params import RenderParams
from rlx_splat.scene import SH_COUNTS

_SMALLEST_SIDE = 64  # photos are not shrunk below this
_BLEND = 0.12  # the share of the run over which a change is brought in
_LOOK_AHEAD = 32  # photos that are decoded before their turn


class Trainer:
    """A fit's state on a device. Use it only while holding that device."""

    def __init__(
        self,
        device: Device,
        views: Sequence[View],
        photos: DevicePhotos,
        origin: np.ndarray,
        recipe: Recipe,
        seed: int,
        state: FitState,
    ) -> None:
        self.views, self.photos, self.recipe, self.seed = views, photos, recipe, seed
        self.step = state.step
        self.splats = Splats(*map(device.upload, state.splats.everything()))
        self.losses = device.upload(state.losses)
        self.densify: Densifier = SplitAndPrune(device, recipe, views, origin, state.clearances)
        self._clearances = state.clearances
        self._exposures = device.upload(state.exposures)
        self._neighbours = device.upload(find_neighbours(views))
        self._skipped = device.upload(np.array([state.skipped], np.int32))
        cameras = [
            render_meta(view.camera.relative_to(origin), RenderParams(view.width, view.height))
            for view in views
        ]
        self._cameras = device.upload(np.array(cameras))
        self._meta, self._terms = device.empty((META_SIZE,)), device.empty((layout.TERMS_SIZE,))
        self._focal = max(view.camera.pinhole(view.width, view.height)[0] for view in views)
        self._pass = -1
        self._order: list[int] = []
        self._backgrounds: list[list[float]] = []

    def state(self, seconds: float) -> FitState:
        """A copy on the host."""
        splats = Splats(*(array.numpy() for array in self.splats.everything()))
        exposures, losses = self._exposures.numpy(), self.losses.numpy()
        skipped = int(self._skipped.numpy()[0])
        return FitState(self.step, splats, exposures, self._clearances, losses, skipped, seconds)

    def advance(self, device: Device) -> None:
        """Take one step. If it fails, the state is still that of before."""
        recipe = self.recipe
        time = self.step / recipe.steps
        index, background = self._next_view()
        view = self.views[index]
        shrink = (
            4 if time < recipe.quarter_size_until else 2 if time < recipe.half_size_until else 1
        )
        while shrink > 1 and min(view.width, view.height) < _SMALLEST_SIDE * shrink:
            shrink //= 2
        photo = self.photos.get(device, index, shrink)
        height, width = photo.shape
        splats = self.densify(device, self.splats, self.step)

        if self.step == round(recipe.hand_over_at * recipe.steps):
            exposures = self._exposures.numpy()
            exposures[:, 1] = kept_from_scene(exposures[:, 0], self._neighbours.numpy())
            self._exposures.write(exposures)
        share = ramp(time, recipe.hand_over_at, recipe.hand_over_at + _BLEND)
        device.launch(
            begin_step,
            *(self._cameras, self._exposures, self._neighbours, index, shrink, share),
            *background,
            *(
                recipe.l1,
                between(recipe.l2, time),
                recipe.ssim,
                self._meta,
                self._terms,
            ),
        )
        totals, *gradients = step_executable(device.name, width, height).compiled.run(
            device, [*splats.arrays(), self._meta, photo, self._terms]
        )
        sh_count = splats.sh_coeffs.shape[1]
        device.launch(
            adam.update,
            *(*splats.arrays(), *gradients, splats.notes, self._skipped, len(splats), sh_count),
            *self._schedule(time, math.sqrt(width * height) / 2),
        )
        device.launch(
            end_step,
            *(totals, self._terms, self.losses, self.step),
            *(self._exposures, index, recipe.exposure_rate),
        )
        self.splats = splats
        self.step += 1

    def _next_view(self) -> tuple[int, list[float]]:
        """Each pass takes all views in a new order.

        A random background shows through any hole, so surfaces become opaque and cut-outs clean.
        """
        number, place = divmod(self.step, len(self.views))
        if number != self._pass:
            rng = np.random.default_rng([self.seed, number])
            self._order = rng.permutation(len(self.views)).tolist()
            self._backgrounds = rng.random((len(self.views), 3)).tolist()
            self._pass = number
        if place % (_LOOK_AHEAD // 4) == 0:
            self.photos.expect(self._order[place : place + _LOOK_AHEAD])
        return self._order[place], self._backgrounds[place]

    def _schedule(self, time: float, half_side: float) -> tuple[float, ...]:
        """The update's arguments, from `sh_used` on."""
        recipe = self.recipe
        beta1, beta2 = recipe.betas
        ease = ramp(time, 1, recipe.ease_from)
        unbiased = math.sqrt(1 - beta2 ** (self.step + 1)) / (1 - beta1 ** (self.step + 1))
        rates = recipe.position_rate, recipe.scale_rate, recipe.rotation_rate
        more_rates = recipe.opacity_rate, recipe.color_rate, recipe.sh_rate
        degree = min(3, max(1, 1 + int((time - recipe.sh_from) / recipe.sh_interval)))
        dropout = recipe.dropout * ramp(time, recipe.dropout_until, recipe.dropout_until - _BLEND)
        return (
            SH_COUNTS[degree],
            *[recipe.haste * ease * unbiased * between(rate, time) for rate in rates + more_rates],
            recipe.sh_decay * ease * between(recipe.sh_rate, time),
            *(beta1, beta2),
            recipe.opacity_penalty / recipe.splats,
            recipe.smallest_pixels / self._focal,
            half_side,
            dropout if self.step + 1 < recipe.steps else 0.0,
            (self.seed * 7919 + self.step) * 0x2545F491 % 2**31,
        )
