"""The `meta` that `rasterization` returns. Its tensors are made when one is first asked for."""

import weakref
from collections import UserDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx_splat.errors import RlxError
from rlx_splat.kernels.splat.describe import COLUMNS, WIDTH, describe
from rlx_splat.torch.bridge import on_device, unwrap
from rlx_splat.torch.function import Watcher

_IDS = ("batch_ids", "camera_ids", "gaussian_ids")
_PENDING = object()


class _ForReading(torch.autograd.Function):
    """Lets a tensor hold a gradient, and refuses to pass one on."""

    @staticmethod
    def forward(ctx: Any, name: str, values: Tensor, anchor: Tensor) -> Tensor:
        ctx.key = name
        return values.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise RlxError(
            f"a loss on meta[{ctx.key!r}] is not supported: compute it from the means and cameras"
        )


def _add_gradients(
    target: "weakref.ref[Tensor]", absgrad: bool, view: int, ids: Any, screen: Tensor
) -> None:
    """Add one camera's screen gradients to those of `means2d`.

    For the packed layout, `ids` holds where each camera's rows start, and each row's splat.
    """
    means2d = target()
    if means2d is None:
        return
    rows: Any = view
    if ids is not None:
        rows = slice(ids[0][view], ids[0][view + 1])
        screen = screen[ids[1][rows]]
    for name, part in zip(("grad", "absgrad")[: 1 + absgrad], screen.split(2, -1), strict=False):
        if getattr(means2d, name, None) is None:
            setattr(means2d, name, torch.zeros_like(means2d))
        total = getattr(means2d, name)
        (total.view(-1, *part.shape) if ids is None else total)[rows] += part


class Info(UserDict[str, Any]):
    """`views` holds each camera's watcher and projected splats; `shape` is (..., C, N)."""

    def start(
        self,
        views: Sequence[tuple[Watcher, Any]],
        shape: tuple[int, ...],
        anchor: Tensor,
        packed: bool,
        absgrad: bool,
    ) -> None:
        self._views, self._shape, self._anchor = views, shape, anchor
        self._packed, self._absgrad = packed, absgrad
        self.data.update(dict.fromkeys(("radii", *COLUMNS, *_IDS), _PENDING))
        if absgrad:
            self["means2d"]

    def __getitem__(self, key: str) -> Any:
        if self.data[key] is _PENDING:
            if self.data["radii"] is _PENDING:
                self._describe()
            if key in COLUMNS:
                self.data[key] = self._column(key)
        return self.data[key]

    def _describe(self) -> None:
        with on_device(self._anchor.device) as device:
            count, found = self._shape[-1], []
            for _, (records, boxes, settings) in self._views:
                found.append((device.empty((count, 2), np.int32), device.empty((count, WIDTH))))
                device.launch(describe, records, boxes, count, settings, *found[-1])
        self._watchers, self._views = [watcher for watcher, _ in self._views], ()
        radii, values = (
            torch.stack(list(map(unwrap, arrays))) for arrays in zip(*found, strict=True)
        )
        self._ids = None
        if self._packed:
            view, splat = radii[..., 0].nonzero(as_tuple=True)
            radii, self._values = radii[view, splat], values[view, splat]
            starts = torch.searchsorted(view, torch.arange(len(found) + 1, device=view.device))
            self._ids = starts.tolist(), splat
            cameras = self._shape[-2]
            self.data.update(zip(_IDS, (view // cameras, view % cameras, splat), strict=True))
        else:
            radii, self._values = radii.view(*self._shape, 2), values.view(*self._shape, WIDTH)
            self.data.update(dict.fromkeys(_IDS))
        self.data["radii"] = radii

    def _column(self, key: str) -> Tensor:
        with torch.set_grad_enabled(self._anchor.requires_grad):
            column: Tensor = _ForReading.apply(key, self._values[..., COLUMNS[key]], self._anchor)
        if key == "means2d" and column.requires_grad:
            column.retain_grad()
            target = weakref.ref(column)
            for view, watcher in enumerate(self._watchers):
                watcher.take = partial(_add_gradients, target, self._absgrad, view, self._ids)
        return column
