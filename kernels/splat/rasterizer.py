"""Runs the rasterizer's stages on a device."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from rlx_splat.errors import RlxError
from rlx_splat.kernels.arrays import LONG, DeviceArray, on_host
from rlx_splat.kernels.device import MOST_ELEMENTS, Device
from rlx_splat.kernels.splat import (
    blending,
    cpu_blend,
    cpu_project,
    gpu_blend,
    gpu_jobs,
    gpu_order,
    gpu_project,
    gpu_stops,
    layout,
)
from rlx_splat.kernels.splat.layout import Variant
from rlx_splat.kernels.splat.projection import Shading
from rlx_splat.kernels.splat.view import Dialect, pack_settings
from rlx_splat.meta import META_SIZE
from rlx_splat.params import BackwardParams

_BYTES_PER_ENTRY = 12
_MOST_ENTRIES = 2**30 - 1
_OWN_DIALECT = Dialect()
_room: ContextVar[int | None] = ContextVar("room", default=None)


class _Setup:
    """What the renders of one size of scene under one set of parameters share."""

    def __init__(
        self,
        params: BackwardParams,
        dialect: Dialect,
        count: int,
        stored: int,
        depth: bool,
        gpu: bool,
    ) -> None:
        if count > layout.MOST_SPLATS:
            raise RlxError(f"a scene may have {layout.MOST_SPLATS:,} splats, not {count:,}")
        render = params.render
        ray = render.footprint == "ray"
        band = 3 if params.sh_band is None else params.sh_band
        self.params, self.dialect, self.count = params, dialect, count
        self.size = (render.height, render.width)
        self.budget = render.max_list_entries
        self.shading = Shading(
            ray, stored, min(stored, (band + 1) ** 2), not dialect.grey_base, dialect.linear_scales
        )
        stepped = not ray and blending.can_step(render.alpha_cutoff, dialect.blur)
        step_limit = render.max_splat_steps is not None
        # Only training asks for screen gradients, so a backward is sure to follow.
        stops = gpu and params.screen_gradients and not (depth or step_limit)
        self.variant = Variant(ray, depth, step_limit, stepped, stops=stops)
        self.bin_count = math.ceil(render.width / layout.BIN_WIDTH) * math.ceil(
            render.height / layout.BIN_HEIGHT
        )
        self.packed = on_host(pack_settings(params, dialect))
        self.expected_entries = 0

    def expect(self, needed: int) -> None:
        """Leave the next frame a little more room than recent ones have needed."""
        if not needed <= self.expected_entries <= 8 * needed + 4096:
            self.expected_entries = min(
                needed + needed // 8, self.budget or _MOST_ENTRIES, _MOST_ENTRIES
            )


_setup = lru_cache(maxsize=256)(_Setup)


@dataclass
class Lists:
    """The projected splats, and their order in each bin."""

    records: DeviceArray
    boxes: DeviceArray
    bins: DeviceArray
    lists: DeviceArray = field(init=False)
    marks: DeviceArray = field(init=False)  # on the CPU only


@dataclass
class Frame:
    """A render, with what its backward needs."""

    rgba: DeviceArray
    depth: DeviceArray | None
    arrays: Sequence[DeviceArray]
    meta: DeviceArray
    setup: _Setup
    drawn: Lists | None  # the backward frees these, to make room for the gradients


def as_words(arrays: Sequence[DeviceArray], setup: _Setup) -> list[DeviceArray]:
    """A scene or its gradient, as projection takes it."""
    words = list(arrays)
    if setup.shading.paired:
        words[5] = DeviceArray(arrays[5].block, (arrays[5].size // 2,), LONG)
    return words


def _check_entries(needed: int, budget: int | None) -> None:
    if budget is not None and needed > budget:
        raise RlxError(f"this render needs {needed} list entries, and max_list_entries is {budget}")
    if needed > _MOST_ENTRIES:
        raise RlxError(
            f"the splats overlap so much that this render needs {needed:,} list entries "
            f"({needed * _BYTES_PER_ENTRY / 2**30:,.0f} GiB), and the limit is {_MOST_ENTRIES:,}; "
            "render a smaller image, or remove the largest splats"
        )


def _check_loops(device: Device, bins: DeviceArray) -> None:
    if device.software and bins.head(layout.LOOPS_CUT + 1)[layout.LOOPS_CUT]:
        raise RlxError(
            "this render is too heavy for a software Vulkan driver, which cuts long loops short; "
            "use device cpu"
        )


def _draw(device: Device, frame: Frame, drawn: Lists, capacity: int) -> None:
    """Build the lists and blend them. A GPU does neither if they outgrow `capacity`."""
    setup = frame.setup
    entries = device.empty((capacity,), np.int64)
    drawn.lists = device.empty((capacity,), np.int32)
    listing = (
        drawn.records,
        drawn.boxes,
        setup.count,
        setup.packed,
        setup.variant.ray,
        drawn.bins,
        entries,
    )
    shared = (
        *(drawn.records, drawn.bins, drawn.lists, frame.meta, setup.packed),
        *(setup.variant, frame.rgba, frame.depth or frame.rgba),
    )
    if device.is_gpu:
        device.launch(gpu_order.order, *listing, drawn.lists, capacity)
        device.launch(gpu_blend.blend, *shared, capacity)
    else:
        device.launch(cpu_project.emit, *listing)
        cpu_project.sort_lists(
            drawn.bins.host_view(), setup.bin_count, entries.host_view(), drawn.lists.host_view()
        )
        drawn.marks = entries  # their memory is free again
        device.launch(cpu_blend.blend, *shared, drawn.marks)


@contextmanager
def fixed_room(entries: int | None) -> Iterator[None]:
    """Within this, a GPU's renders get room for so many list entries, and read nothing back.

    One that needs more draws nothing, which `layout.lists_fit` tells later kernels.
    """
    token = _room.set(entries and min(entries, _MOST_ENTRIES))
    try:
        yield
    finally:
        _room.reset(token)


def rasterize(
    device: Device,
    arrays: Sequence[DeviceArray],
    meta: DeviceArray,
    params: BackwardParams,
    depth: bool,
    dialect: Dialect = _OWN_DIALECT,
) -> Frame:
    """Render the six scene arrays, shaped or flat."""
    count = arrays[3].size
    stored = arrays[5].size // (3 * count) if count else 1
    setup = _setup(params, dialect, count, stored, depth, device.is_gpu)
    records = device.empty((count, layout.record_size(setup.variant.ray)))
    boxes = device.empty((count,), np.int64)
    rows = layout.HEADER + setup.bin_count * layout.BIN_ROW
    bins = device.empty(
        (rows + gpu_jobs.MOST_EXTRA_PARTS + setup.variant.stops * gpu_stops.ROOM,), np.int32
    )
    report, reported = device.mailbox()
    device.launch(
        (gpu_project if device.is_gpu else cpu_project).project,
        *(*as_words(arrays, setup), count, meta, setup.packed, setup.shading),
        *(records, boxes, bins, report),
    )
    rgba = device.empty((*setup.size, 4))
    drawn = Lists(records, boxes, bins)
    frame = Frame(rgba, device.empty(setup.size) if depth else None, arrays, meta, setup, drawn)
    if device.is_gpu and (room := _room.get()):
        _draw(device, frame, drawn, room)
        _check_loops(device, bins)
        return frame
    # A GPU goes straight on with the room that earlier frames needed, so it never waits for the
    # host to learn the count. The rare frame that needs more is drawn again.
    guess = setup.expected_entries if device.is_gpu else 0
    if guess:
        _draw(device, frame, drawn, guess)
    needed = reported()
    _check_entries(needed, setup.budget)
    setup.expect(needed)
    if needed > guess or not guess:
        _draw(device, frame, drawn, setup.expected_entries)
    _check_loops(device, bins)
    return frame


@cache
def _backward_variant(forward: Variant, depth: bool, screen: bool) -> Variant:
    return forward._replace(depth=depth, screen=screen)


def _blend_backward(
    device: Device,
    frame: Frame,
    variant: Variant,
    d_rgba: DeviceArray,
    d_depth: DeviceArray | None,
    results: tuple[DeviceArray, int, int, DeviceArray],
) -> None:
    """Set each splat's moments. This uses the frame's lists up; a second call builds them again."""
    setup, drawn = frame.setup, frame.drawn
    if drawn is None:
        again = setup.params, setup.variant.depth, setup.dialect
        drawn = rasterize(device, frame.arrays, frame.meta, *again).drawn
        assert drawn is not None
    frame.drawn = None
    shared = (
        *(drawn.records, drawn.bins, drawn.lists, setup.count, setup.packed, variant),
        *(frame.rgba, frame.depth or frame.rgba, d_rgba, d_depth or d_rgba, *results),
    )
    if device.is_gpu:
        device.launch(gpu_blend.blend_backward, *shared, drawn.lists.size)
    else:
        shares = device.empty((drawn.lists.size, layout.moment_count(variant)))
        device.launch(cpu_blend.blend_backward, *shared, drawn.marks, shares)
    _check_loops(device, drawn.bins)


class Moments(NamedTuple):
    """A backward that stops before the projection's, for a caller that fuses that with its own."""

    sums: DeviceArray  # `layout.moment_count(variant)` floats for each splat
    variant: Variant
    frame: Frame
    bins: DeviceArray
    capacity: int  # of the lists


def blend_moments(device: Device, frame: Frame, d_rgba: DeviceArray) -> Moments:
    setup, drawn = frame.setup, frame.drawn
    assert drawn is not None
    variant = _backward_variant(setup.variant, False, setup.params.screen_gradients)
    sums = device.empty((setup.count, layout.moment_count(variant)))
    results = sums, 0, sums.shape[1], device.empty((META_SIZE,))
    _blend_backward(device, frame, variant, d_rgba, None, results)
    return Moments(sums, variant, frame, drawn.bins, drawn.lists.size)


def _room_for_moments(
    device: Device, setup: _Setup, variant: Variant, d_sh: DeviceArray
) -> tuple[DeviceArray, int, int]:
    """Their buffer, with its origin and spacing; see `layout.moments_place`."""
    size, spacing = layout.moment_count(variant), 3 * setup.shading.stored
    if spacing < size:
        return device.empty((setup.count, size)), 0, size
    if d_sh.size <= MOST_ELEMENTS:
        return d_sh, 0, spacing
    middle = setup.count // 2 & -layout.MOMENT_GROUP
    return d_sh.after(middle * spacing), middle, spacing


def rasterize_backward(
    device: Device,
    frame: Frame,
    d_rgba: DeviceArray,
    d_depth: DeviceArray | None,
    screen: bool = False,
    new: Callable[[tuple[int, ...]], DeviceArray] | None = None,
) -> tuple[DeviceArray, ...]:
    """The gradients of the six scene arrays, of meta, and if asked, on the screen.

    `new` makes their arrays, in place of the device.
    """
    setup, new = frame.setup, new or device.empty
    screen = screen or setup.params.screen_gradients
    variant = _backward_variant(setup.variant, d_depth is not None, screen)
    d_meta, d_sh = new((META_SIZE,)), new(frame.arrays[5].shape)
    moments = _room_for_moments(device, setup, variant, d_sh)
    _blend_backward(device, frame, variant, d_rgba, d_depth, (*moments, d_meta))
    gradients = [new(array.shape) for array in frame.arrays[:5]]
    gradients += [d_sh, d_meta, new((setup.count, 4)) if screen else d_meta]
    device.launch(
        (gpu_project if device.is_gpu else cpu_project).project_backward,
        *(*as_words(frame.arrays, setup), setup.count, frame.meta, setup.packed),
        *(setup.shading, variant, *moments, *as_words(gradients, setup)),
        *([] if device.is_gpu else [cpu_project.room_for_cameras(device, setup.count)]),
    )
    return tuple(gradients[: 7 + screen])
