"""The `meta` that `rasterization` returns. Its tensors are made when one is first asked for."""

import weakref
from collections import UserDict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx_splat.errors import RlxError
from rlx_splat.kernels.splat.tensors import COLUMNS, describe
from rlx_splat.torch.bridge import on_device, unwrap
from rlx_splat.torch.function import Watcher

_IDS = ("batch_ids", "camera_ids", "gaussian_ids")
_PENDING = object()
_NOTHING_MADE = dict.fromkeys((*COLUMNS, *_IDS), _PENDING)
_NOTHING_MADE_DENSE = _NOTHING_MADE | dict.fromkeys(_IDS)


class _ForReading(torch.autograd.Function):
    """Lets a tensor hold a gradient, and refuses to pass one on."""

    @staticmethod
    def forward(ctx: Any, name: str, make: Callable[[str], Tensor], anchor: Tensor) -> Tensor:
        ctx.key = name
        return make(name)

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
    for k, name in enumerate(("grad", "absgrad")[: 1 + absgrad]):
        part, total = screen.narrow(1, 2 * k, 2), getattr(means2d, name, None)
        if total is None and part.numel() == means2d.numel():
            setattr(means2d, name, part.contiguous().view_as(means2d))
            continue
        if total is None:
            setattr(means2d, name, total := torch.zeros_like(means2d))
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
        self.data.update(_NOTHING_MADE if packed else _NOTHING_MADE_DENSE)
        if absgrad:
            self["means2d"]

    def __getitem__(self, key: str) -> Any:
        if self.data[key] is _PENDING:
            if key in _IDS:
                view, splat = self._seen
                cameras = self._shape[-2]
                self.data.update(zip(_IDS, (view // cameras, view % cameras, splat), strict=True))
            else:
                self.data[key] = self._values(key) if key == "radii" else self._column(key)
        return self.data[key]

    def _dense(self, key: str) -> Tensor:
        count, row = self._shape[-1], COLUMNS[key]
        dtype = np.int32 if key == "radii" else np.float32
        with on_device(self._anchor.device) as device:
            shape = (count, *row) if len(self._views) > 1 else (*self._shape, *row)
            parts = [device.tensor(shape, dtype) for _ in self._views]
            for (_, (records, boxes, settings)), part in zip(self._views, parts, strict=True):
                device.launch(describe, records, boxes, count, settings, key, part)
        if len(parts) == 1:
            return unwrap(parts[0])
        return torch.stack(list(map(unwrap, parts))).view(*self._shape, *row)

    @cached_property
    def _radii(self) -> Tensor:
        return self._dense("radii")

    @cached_property
    def _seen(self) -> tuple[Tensor, ...]:
        """The view and the splat of each row in the packed layout."""
        return self._radii[..., 0].flatten(0, -2).nonzero(as_tuple=True)

    def _values(self, key: str) -> Tensor:
        values = self._radii if key == "radii" else self._dense(key)
        return values.flatten(0, len(self._shape) - 2)[self._seen] if self._packed else values

    def _column(self, key: str) -> Tensor:
        with torch.set_grad_enabled(self._anchor.requires_grad):
            column: Tensor = _ForReading.apply(key, self._values, self._anchor)
        if key == "means2d" and column.requires_grad:
            column.retain_grad()
            ids = None
            if self._packed:
                views, splats = self._seen
                edges = torch.arange(len(self._views) + 1, device=views.device)
                ids = torch.searchsorted(views.contiguous(), edges).tolist(), splats
            for view, (watcher, _) in enumerate(self._views):
                watcher.take = partial(
                    _add_gradients, weakref.ref(column), self._absgrad, view, ids
                )
        return column
