"""Large products on the CPU go to NumPy's BLAS, which uses vector units that Taichi does not."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.host_matmul import matmul
from rlx_splat.kernels.tensor.product import Factor, Product
from rlx_splat.kernels.tensor.source import cpu_cores
from rlx_splat.kernels.tensor.stage import (
    Axis,
    Stage,
    Store,
    extents,
    flat_position,
    make_axes,
    spread,
    stride,
)
from rlx_splat.kernels.tensor.terms import FLOAT, Buffer, Term
from rlx_splat.symbolic import Dim, Shape, never_negative, product, substitute, symbols_in, value_of


class View(NamedTuple):
    """A stack of matrices within a buffer."""

    buffer: Buffer
    start: Dim
    shape: Shape
    strides: Shape

    def opener(self, sizes: Mapping[str, int]) -> Callable[[np.ndarray], np.ndarray]:
        shape = [value_of(dim, sizes) for dim in self.shape]
        start, *strides = (value_of(dim, sizes) * 4 for dim in (self.start, *self.strides))
        if 0 in shape:
            return lambda data: np.empty(shape, FLOAT)
        return lambda data: np.ndarray(shape, FLOAT, data, start, strides)


class BlasProduct(NamedTuple):
    left: View
    right: View
    result: View

    @property
    def reads(self) -> list[Buffer]:
        return [self.left.buffer, self.right.buffer]

    @property
    def writes(self) -> list[Buffer]:
        return [self.result.buffer]

    def runner(self, sizes: Mapping[str, int]) -> Callable[..., None]:
        """A function of the three buffers' host arrays."""
        left, right, result = (view.opener(sizes) for view in self)
        cores = cpu_cores()
        return lambda a, b, out: matmul(left(a), right(b), result(out), cores)


def as_view(value: Term, batch: Sequence[Axis], *groups: Sequence[Axis]) -> View | None:
    """`value` as matrices whose two axes are the two groups, if BLAS can read it where it is."""
    if value.op != "load":
        return None
    (buffer, offset), axes = value.args, list(batch)
    for number, group in enumerate(groups):
        axes.append(Axis(f"matrix.{number}", product(extents(group))))
        offset = substitute(offset, spread(axes[-1].position, group))
    strides = tuple(stride(offset, axis) for axis in axes)
    start = offset - sum(step * axis.position for step, axis in zip(strides, axes, strict=True))
    fixed = all(atom.name.isidentifier() for dim in (start, *strides) for atom in symbols_in(dim))
    (rows, columns), (down, across) = extents(axes[-2:]), strides[-2:]
    by_rows = (across == 1 or columns == 1) and (rows == 1 or never_negative(down - columns))
    by_columns = (down == 1 or rows == 1) and (columns == 1 or never_negative(across - rows))
    return (
        View(buffer, start, extents(axes), strides) if fixed and (by_rows or by_columns) else None
    )


class BlasPlanner:
    """A factor that is no matrix in memory is written out first, and once for all its products."""

    def __init__(self, along_depth: Callable[[Factor, Stage], bool]) -> None:
        self._along_depth = along_depth
        self._written: dict[tuple[Term, Shape], Buffer] = {}

    def plan(self, stage: Stage, found: Product) -> list[Stage | BlasProduct]:
        batch, left, right = found
        work: list[Stage | BlasProduct] = []
        views = []
        for factor, groups in ((left, (left.axes, stage.over)), (right, (stage.over, right.axes))):
            view = as_view(factor.value, batch, *groups)
            views.append(view or as_view(self._write(stage, batch, factor, work), batch, *groups))
        (total,), store = stage.reductions, stage.stores[0]
        direct = len(stage.stores) == 1 and store.value is total
        if direct and (result := as_view(store.place, batch, left.axes, right.axes)):
            return [*work, BlasProduct(*views, result)]  # type: ignore[arg-type, call-arg]
        place = terms.load(
            Buffer(FLOAT, stage.size), flat_position((*batch, *left.axes, *right.axes))
        )
        result = as_view(place, batch, left.axes, right.axes)
        epilogue = stage.rewritten({}, lambda part: place if part is total else part, over=())
        return [*work, BlasProduct(*views, result), epilogue]  # type: ignore[arg-type, call-arg]

    def _write(self, stage: Stage, batch: Sequence[Axis], factor: Factor, work: list) -> Term:
        depth_last = self._along_depth(factor, stage)
        order = (*batch, *(factor.axes + stage.over if depth_last else stage.over + factor.axes))
        axes = make_axes("i", extents(order))
        renamed = {old.name: new.position for old, new in zip(order, axes, strict=True)}
        key = terms.rewriter(renamed)(factor.value), extents(axes)
        if key not in self._written:
            self._written[key] = Buffer(FLOAT, product(extents(axes)))
            place = terms.load(self._written[key], flat_position(axes))
            work.append(Stage(axes, (), (Store(place, key[0]),)))
        return terms.load(self._written[key], flat_position(order))
