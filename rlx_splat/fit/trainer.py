"""The training step. Every random choice follows from the seed and the step's number.

A step reads nothing back, so the host runs ahead of a GPU. Its lists get room to spare. If they
still do not fit, the device stalls: that step and all later ones change nothing. The host finds
out when it next catches up, and goes back to that step.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx_splat.capture import View
from rlx_splat.fit.densify import Densifier, SplitAndPrune
from rlx_splat.fit.exposure import find_neighbours, kept_from_scene
from rlx_splat.fit.loss import step_executable
from rlx_splat.fit.photos import DevicePhotos
from rlx_splat.fit.recipe import Recipe, between, ramp
from rlx_splat.fit.splats import Splats
from rlx_splat.fit.state import FitState
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.kernels.device import Device
from rlx_splat.kernels.fit import adam, layout
from rlx_splat.kernels.fit.views import begin_step, end_step
from rlx_splat.kernels.splat.rasterizer import fixed_room
from rlx_splat.meta import META_SIZE, render_meta
from rlx_splat.params import RenderParams
from rlx_splat.scene import SH_COUNTS

_SMALLEST_SIDE = 64  # photos are not shrunk below this
_BLEND = 0.12  # the share of the run over which a change is brought in
_ALWAYS_IDLE = 128 << 20  # bytes that the device's pool may keep
_LOOK_AHEAD = 32  # photos that are decoded before their turn


def _room_for(entries: int) -> int:
    """The list entries that steps get, if none so far has needed more than these."""
    return 2 * entries + (1 << 21)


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
        status = np.zeros(layout.STATUS_SIZE, np.int32)
        status[layout.SKIPPED] = state.skipped
        self._status = device.upload(status)
        self._room = 0
        self._waits_at = state.step  # this step waits to learn the room that it needs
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
        skipped = int(self.catch_up()[layout.SKIPPED])
        splats = Splats(*(array.numpy() for array in self.splats.everything()))
        exposures, losses = self._exposures.numpy(), self.losses.numpy()
        return FitState(self.step, splats, exposures, self._clearances, losses, skipped, seconds)

    def catch_up(self) -> np.ndarray:
        """Wait for the device, and set `step` to the number that it took. Returns its status."""
        status = self._status.numpy()
        self._room = _room_for(int(status[layout.ENTRIES]))
        if status[layout.STALLED]:
            self.step = self._waits_at = int(status[layout.STALLED]) - 1
            status[layout.STALLED] = 0
            self._status.write(status)
        return status

    def advance(self, device: Device) -> None:
        """Queue one step. If that fails, the state is still that of before."""
        recipe = self.recipe
        hand_over = round(recipe.hand_over_at * recipe.steps)
        if self.densify.is_due(self.step) or self.step == hand_over:
            self.catch_up()
        splats = self.splats
        if self.densify.is_due(self.step):
            memory = device.memory
            if memory.held_bytes - memory.used_bytes() > max(memory.peak_bytes // 2, _ALWAYS_IDLE):
                memory.trim()  # the buffers of earlier counts of splats would pile up
            # This step must not stall, or it would be taken again from the new splats.
            splats, self._waits_at = self.densify(device, splats, self.step), self.step
        if self.step == hand_over:
            exposures = self._exposures.numpy()
            exposures[:, 1] = kept_from_scene(exposures[:, 0], self._neighbours.numpy())
            self._exposures.write(exposures)
        waits = self.step == self._waits_at
        with fixed_room(None if waits else self._room):
            self._descend(device, splats)
        self.splats = splats
        self.step += 1
        if waits:
            self.catch_up()

    def _descend(self, device: Device, splats: Splats[DeviceArray]) -> None:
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
        share = ramp(time, recipe.hand_over_at, recipe.hand_over_at + _BLEND)
        device.launch(
            begin_step,
            *(self._cameras, self._exposures, self._neighbours, index, shrink, share),
            *(recipe.exposure_slack, *background, recipe.l1, between(recipe.l2, time), recipe.ssim),
            *(self._meta, self._terms),
        )
        moments: Any
        graph = step_executable(device.name, width, height, recipe.least_light)
        totals, moments = graph.compiled.run(
            device, [*splats.arrays(), self._meta, photo, self._terms]
        )
        device.launch(
            end_step,
            *(moments.bins, moments.capacity, self._status, totals, self._terms),
            *(self.losses, self.step, self._exposures, index, recipe.exposure_rate),
        )
        schedule = self._schedule(time, math.sqrt(width * height) / 2)
        adam.descend(device, moments, splats.notes, self._status, schedule)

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

    def _schedule(self, time: float, half_side: float) -> adam.Schedule:
        recipe = self.recipe
        beta1, beta2 = recipe.betas
        ease = ramp(time, 1, recipe.ease_from)
        unbiased = math.sqrt(1 - beta2 ** (self.step + 1)) / (1 - beta1 ** (self.step + 1))
        pace = recipe.haste * ease * unbiased
        degree = min(3, max(1, 1 + int((time - recipe.sh_from) / recipe.sh_interval)))
        dropout = recipe.dropout * ramp(time, recipe.dropout_until, recipe.dropout_until - _BLEND)
        return adam.Schedule(
            sh_used=SH_COUNTS[degree],
            position_rate=pace * between(recipe.position_rate, time),
            scale_rate=pace * between(recipe.scale_rate, time),
            rotation_rate=pace * between(recipe.rotation_rate, time),
            opacity_rate=pace * between(recipe.opacity_rate, time),
            color_rate=pace * between(recipe.color_rate, time),
            sh_rate=pace * between(recipe.sh_rate, time),
            sh_decay=recipe.sh_decay * ease * between(recipe.sh_rate, time),
            beta1=beta1,
            beta2=beta2,
            opacity_penalty=recipe.opacity_penalty / recipe.splats,
            smallest=recipe.smallest_pixels / self._focal,
            largest=recipe.largest,
            pull_scale=half_side,
            dropout=dropout if self.step + 1 < recipe.steps else 0.0,
            seed=(self.seed * 7919 + self.step) * 0x2545F491 % 2**31,
        )
