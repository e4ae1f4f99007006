"""Shapes, axes and element types: what shape rules share, and how symbols get their sizes."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from rlx_splat.checks import real_array
from rlx_splat.errors import RlxError
from rlx_splat.ir.node import DTYPES, Invalid, Node, Type
from rlx_splat.symbolic import Dim, Shape, Symbolic, substitute, symbol, symbols_in

ShapeLike: TypeAlias = Dim | str | Sequence[Dim | str]
Axes: TypeAlias = int | Sequence[int] | None

_KIND_NAMES = {"f": "float32", "i": "int32 or int64", "b": "bool"}


def as_shape(shape: ShapeLike, lowest: float = 0) -> Shape:
    """A tuple of whole numbers and symbols. A string names a symbol."""
    listed = isinstance(shape, Iterable) and not isinstance(shape, str)
    dims: list[Dim] = []
    for dim in shape if listed else [shape]:  # type: ignore[union-attr]
        if isinstance(dim, Symbolic):
            dims.append(dim)
        elif isinstance(dim, str) and dim.isidentifier():
            dims.append(symbol(dim))
        elif isinstance(dim, Integral) and not isinstance(dim, bool) and int(dim) >= lowest:
            dims.append(int(dim))
        else:
            raise RlxError(f'a dimension is a size or a name such as "N", not {dim!r} in {shape}')
    return tuple(dims)


def as_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        if np.dtype(dtype) in DTYPES:
            return np.dtype(dtype)
    except TypeError:
        pass
    raise RlxError(f"the element type must be float32, int32, int64 or bool, not {dtype!r}")


def as_array(name: str, value: ArrayLike, dtype: np.dtype) -> np.ndarray:
    """`value` as a contiguous array of `dtype`. Floats are rounded; other values must fit."""
    array = real_array(name, value, dtype if dtype.kind == "f" else None)
    if array.dtype == dtype:
        return array
    if array.size and (array.dtype.kind == "f" or not np.array_equal(array.astype(dtype), array)):
        raise RlxError(f"{name} must hold {dtype} values, and these {array.dtype} ones do not fit")
    return array.astype(dtype)


def as_axes(op: str, x: Node, axes: Axes, ndim: int | None = None) -> tuple[int, ...]:
    """Distinct axes counted from 0, in the order given. None stands for all."""
    ndim = x.ndim if ndim is None else ndim
    given = range(ndim) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    if all(isinstance(axis, Integral) and -ndim <= axis < ndim for axis in given):
        found = tuple(int(axis) % ndim for axis in given)
        if len(set(found)) == len(found):
            return found
    raise RlxError(f"{op}({x.type}): axis {axes} is repeated or not among {ndim} axes")


def as_axis(op: str, x: Node, axis: int, ndim: int | None = None) -> int:
    return as_axes(op, x, [axis], ndim)[0]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Invalid(problem)


def common_dtype(types: Sequence[Type], kinds: str = "fib") -> np.dtype:
    """The element type that all of `types` must share."""
    dtype = types[0].dtype
    require(all(t.dtype == dtype for t in types), "the element types differ; use cast")
    require(dtype.kind in kinds, f"needs {' or '.join(_KIND_NAMES[k] for k in kinds)}; use cast")
    return dtype


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbol matches only itself and 1."""
    ndim = max(map(len, shapes))
    result = []
    for dims in zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True):
        sizes = set(dims) - {1}
        require(len(sizes) <= 1, "the shapes do not broadcast")
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def is_negative(dim: Dim) -> bool:
    """Known to be below zero. A symbolic size is judged once its symbols have sizes."""
    return isinstance(dim, int) and dim < 0


def with_axis(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with one axis replaced by any number of them."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def resolve(value: Any, sizes: Mapping[str, Dim]) -> Any:
    """A dimension, type, or nest of tuples and dictionaries, with its symbols replaced."""
    if isinstance(value, Symbolic):
        return substitute(value, sizes)
    if isinstance(value, Type):
        return Type(resolve(value.shape, sizes), value.dtype)
    if isinstance(value, tuple):
        return tuple(resolve(item, sizes) for item in value)
    if isinstance(value, dict):
        return {key: resolve(item, sizes) for key, item in value.items()}
    return value


def symbols_used(node: Node) -> set[str]:
    """The names of the symbols in a node's types and attributes."""

    def names(value: Any) -> set[str]:
        if isinstance(value, tuple):
            return set().union(*map(names, value))
        return {atom.name for atom in symbols_in(value)} if isinstance(value, Symbolic) else set()

    return names((*node.types, *node.attrs.values()))


def bind(leaves: Sequence[Node], shapes: Sequence[Shape]) -> dict[str, Any]:
    """The size of each symbol, from the shapes given for a graph's inputs and parameters."""
    sizes: dict[str, Dim] = {}
    pairs = [
        pair
        for leaf, shape in zip(leaves, shapes, strict=True)
        for pair in zip(leaf.shape, shape, strict=False)
    ]
    for declared, given in sorted(pairs, key=lambda pair: len(symbols_in(pair[0]))):
        unknown = [atom.name for atom in symbols_in(declared) if atom.name not in sizes]
        if len(unknown) == 1:  # solved as if linear, and checked below
            at_0, at_1 = (substitute(declared, sizes | {unknown[0]: n}) for n in (0, 1))
            if at_0 != at_1 and not is_negative(size := (given - at_0) // (at_1 - at_0)):
                sizes[unknown[0]] = size
    for leaf, shape in zip(leaves, shapes, strict=True):
        if resolve(leaf.shape, sizes) != tuple(shape):
            names = sorted({atom.name for dim in leaf.shape for atom in symbols_in(dim)})
            known = ", ".join(f"{name} = {sizes[name]}" for name in names if name in sizes)
            raise RlxError(
                f"{leaf.op.name} {leaf.name!r} must have shape {leaf.shape}"
                f"{f' with {known}' if known else ''}, not {tuple(shape)}"
            )
    return sizes
