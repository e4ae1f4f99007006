"""Recognises a stage as a batch of matrix products, whichever op it came from."""

from collections.abc import Sequence
from typing import NamedTuple

from rlx_splat.kernels.tensor import terms
from rlx_splat.kernels.tensor.stage import Axis, Stage, extents, stride
from rlx_splat.kernels.tensor.terms import FLOAT, Term
from rlx_splat.symbolic import Dim, product


class Factor(NamedTuple):
    """One side of a product, and the axes that only it depends on."""

    value: Term
    axes: tuple[Axis, ...]

    @property
    def size(self) -> Dim:
        return product(extents(self.axes))


class Product(NamedTuple):
    """The stage's one reduction sums `left * right`. Its result is stored along `right`'s axes."""

    batch: tuple[Axis, ...]
    left: Factor
    right: Factor


def as_product(stage: Stage) -> Product | None:
    if len(stage.reductions) != 1 or not stage.over:
        return None
    (total,), (body,) = stage.reductions, stage.reductions[0].args
    if (total.op, total.dtype, body.op) != ("sum", FLOAT, "mul"):
        return None
    used = [terms.names_in(side) for side in body.args]
    left, right = (
        Factor(side, tuple(axis for axis in stage.axes if axis.name in mine - theirs))
        for side, mine, theirs in zip(body.args, used, used[::-1], strict=True)
    )
    own = [axis for axis in stage.axes if axis in left.axes + right.axes]
    if own and own[-1] in left.axes:
        left, right = right, left
    return Product(tuple(axis for axis in stage.axes if axis not in own), left, right)


def run_length(value: Term, axes: Sequence[Axis]) -> Dim:
    """How many steps along the last of these axes stay with neighbouring elements in memory."""
    offsets = [part.args[1] for part in terms.walk([value]) if part.op == "load"]
    close = axes and any(stride(offset, axes[-1]) in (-1, 1, 2) for offset in offsets)
    return axes[-1].extent if close else 1
