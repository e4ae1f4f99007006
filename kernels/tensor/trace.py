"""Writes terms and loops into the Taichi kernel that is being compiled.

The functions here run once, at compile time. They use the builder that Taichi's own front end
uses, because a stage is data and has no Python source for that front end to read.
"""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from rlx_splat.kernels.block import shared as block_shared
from rlx_splat.kernels.lanes import target
from rlx_splat.kernels.language import Value, ti
from rlx_splat.kernels.tensor import scalars, terms
from rlx_splat.kernels.tensor.scalars import COMPUTED_AS, STORED_AS, Expr, hold
from rlx_splat.kernels.tensor.source import function_for
from rlx_splat.kernels.tensor.stage import Axis, Store
from rlx_splat.kernels.tensor.terms import FLOAT, TRUE, Term
from rlx_splat.symbolic import Atom, Dim, Symbolic, ceil_div, never_negative, terms_of

MOST_ELEMENTS = 1 << 30
_HUGE = 1000
_MASK = "mask.0"  # where this is known and zero, loads read the first element instead


def _builder() -> Any:
    return ti.lang.impl.get_runtime().compiling_callable.ast_builder()


def _nowhere() -> Any:
    return ti._lib.core.DebugInfo("")


def assign(variable: Value, value: Value) -> None:
    _builder().expr_assign(variable.ptr, Expr(value).ptr, _nowhere())


def element(array: Value, index: Value) -> Value:
    return ti.lang.impl.subscript(None, array, index)


def array_kind(dtype: np.dtype) -> Any:
    number = STORED_AS[dtype.base]
    return ti.types.ndarray(ti.types.vector(*dtype.shape, number) if dtype.shape else number, 1)


class _Retyped(ti.lang.any_array.AnyArray):
    """A kernel's array of numbers, for a function that takes it as an array of vectors."""

    def __init__(self, array: Value, kind: Any) -> None:
        super().__init__(array.ptr)
        self._element = kind.dtype.tensor_type

    def get_type(self) -> Any:
        return ti.types.ndarray_type.NdarrayTypeMetadata(self._element, None, False)


class Trace:
    """The state of one kernel's tracing: what has been computed in the enclosing blocks."""

    def __init__(self, arrays: Mapping[Any, Value], sizes: Mapping[str, Value]) -> None:
        self.arrays = arrays
        self.known: ChainMap[Any, Value] = ChainMap(dict(sizes))

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def _range(self, end: Value, start: Value = 0) -> Iterator[Value]:
        index = Expr(_builder().make_id_expr(""))
        _builder().begin_frontend_range_for(index.ptr, Expr(start).ptr, Expr(end).ptr, _nowhere())
        with self.scope():
            yield index
        _builder().end_frontend_range_for()

    @contextmanager
    def loop(self, axis: Axis) -> Iterator[None]:
        """A serial loop."""
        with self._range(self.index(axis.extent)) as index:
            self.known[axis.name] = index
            yield

    @contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as nest:
            for axis in axes:
                nest.enter_context(self.loop(axis))
            yield

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        if condition is TRUE:
            yield
            return
        _builder().begin_frontend_if((self.value(condition) != 0).ptr, _nowhere())
        _builder().begin_frontend_if_true()
        with self.scope():
            yield
        _builder().pop_scope()
        _builder().begin_frontend_if_false()
        _builder().pop_scope()

    def apart(
        self, description: bytes, work: Callable[["Trace"], None], **numbers: Value
    ) -> Callable[[], None]:
        """`work` as a function of its own. The result traces a call of it.

        A kernel fetches an array's address again after every store, which keeps loops from being
        vectorised. A function holds its arguments in registers.
        """
        numbers = {**self.known.maps[-1], **numbers}
        kinds = [*(array_kind(array.dtype) for array in self.arrays), *[ti.i32] * len(numbers)]

        def emit(arguments: Sequence[Value]) -> None:
            arrays = dict(zip(self.arrays, arguments, strict=False))
            work(Trace(arrays, dict(zip(numbers, arguments[len(arrays) :], strict=True))))

        arrays = [
            _Retyped(array, kind) if argument.dtype.shape else array
            for (argument, array), kind in zip(self.arrays.items(), kinds, strict=False)
        ]
        return partial(function_for(description, kinds, emit), *arrays, *numbers.values())

    def blocks(
        self,
        block: Axis,
        thread: Axis,
        shared: Sequence[tuple[int, np.dtype]],
        work: Callable[..., None],
    ) -> None:
        """A GPU launch of `work(trace, *shared_arrays)`.

        A grid whose size depends on an argument would cost a second launch.
        """
        assert isinstance(thread.extent, int)
        fixed = isinstance(block.extent, int)
        grid = block.extent if fixed else target.blocks

        def each_range_for(
            trace: Trace, index: Value
        ) -> None:  # `shared` tells loops apart by this name
            arrays = [block_shared(size, COMPUTED_AS[dtype]) for size, dtype in shared]
            trace.known[thread.name] = hold(_unsigned(ti.raw_mod, index, thread.extent))
            first = trace.known[block.name] = hold(_unsigned(ti.raw_div, index, thread.extent))
            if fixed:
                return work(trace, *arrays)
            turns = ti.raw_div(trace.index(block.extent + grid - 1) - first, grid)
            with trace._range(turns) as turn:
                trace.known[block.name] = hold(first + turn * grid)
                work(trace, *arrays)

        ti.loop_config(block_dim=thread.extent)
        with self._range(grid * thread.extent) as index:
            each_range_for(self, index)

    def cores(
        self, axis: Axis, workers: int, apart: bytes | None, work: Callable[["Trace"], None]
    ) -> None:
        """A CPU loop, in equal runs on this many threads.

        Given the stage's description as `apart`, it is traced so that it can be vectorised.
        """

        def each_worker(trace: Trace) -> None:
            run = trace.index(ceil_div(axis.extent, workers))
            first = hold(trace.known["worker.0"] * run)
            with trace._range(ti.min(first + run, trace.index(axis.extent)), first) as position:
                trace.known[axis.name] = position
                work(trace)

        ti.loop_config(serialize=workers == 1, block_dim=1)
        with self._range(workers) as number:
            # LLVM must not know the bounds. It would write many small stages out as one block of
            # code, on which its back end can work for ever.
            worker = self.known["worker.0"] = number + self.hidden_zero()
            if apart:
                self.apart(apart, each_worker, **{"worker.0": worker})()
            else:
                each_worker(self)

    def index(self, dim: Dim) -> Value:
        """An index expression. Its leading terms are shared with others that begin alike."""
        if not isinstance(dim, Symbolic):
            return dim
        if dim not in self.known:
            pieces = sorted(dim.terms, key=lambda piece: not piece[0])
            atoms, value = pieces[-1]
            for atom in atoms:
                value = self._atom(atom) * value
            if len(pieces) > 1:
                value = self.index(Symbolic(tuple(pieces[:-1]))) + value
            self.known[dim] = hold(value)
        return self.known[dim]

    def named(self, name: str, position: Dim, extent: Dim) -> Dim:
        """A new index for a position that is known to lie below `extent`."""
        self.known[name] = hold(self.index(position))
        return Axis(name, extent).position

    def offset(self, dim: Dim) -> Value:
        """An index into an array.

        The mask changes nothing, but shows LLVM that adding the constant cannot overflow. Only then
        does it see that neighbouring elements have neighbouring addresses. On the CPU it would
        keep loops from being vectorised.
        """
        constant = dict(terms_of(dim)).get((), 0)
        if target.name == "cpu" or isinstance(dim, int) or not never_negative(dim - constant):
            return self.index(dim)
        key = "offset", dim - constant
        if key not in self.known:
            self.known[key] = hold(self.index(dim - constant) & (MOST_ELEMENTS - 1))
        return self.known[key] + constant

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "symbol":
            return self.known[atom.name]
        if atom not in self.known:
            dividend, divisor = self.index(atom.dividend), self.index(atom.divisor)
            if isinstance(atom.divisor, Symbolic):
                divisor = ti.max(divisor, 1)
            if never_negative(atom.dividend):
                value = _unsigned(
                    ti.raw_div if atom.kind == "//" else ti.raw_mod, dividend, divisor
                )
            else:
                value = dividend // divisor if atom.kind == "//" else dividend % divisor
            self.known[atom] = hold(value)
        return self.known[atom]

    def value(self, term: Term) -> Value:
        if term.op == "literal":
            return scalars.constant(terms.literal_value(term), term.dtype)
        if term not in self.known:
            self.known[term] = hold(self._compute(term))
        return self.known[term]

    def _compute(self, term: Term) -> Value:
        match term.op, term.args:
            case "integer", (dim,):
                return self.index(dim)
            case "at_least", (dim, low):
                return ti.select(self.index(dim) >= low, 1, 0)
            case "load", _:
                return ti.cast(self._place(term), COMPUTED_AS[term.dtype])
            case "let", (name, position, body):
                index = self.value(position)
                with self.scope():
                    self.known[name] = index
                    return self.value(body)
            case "guard", (condition, chosen, otherwise) if (
                otherwise.op == "literal" and target.name != "cpu"
            ):
                # Without a branch, a thread can have many such loads on their way at once.
                holds = self.value(condition)
                with self.scope():
                    self.known[_MASK] = hold(holds & self.known.get(_MASK, 1))
                    return ti.select(holds != 0, self.value(chosen), self.value(otherwise))
            case "guard", (condition, chosen, otherwise):
                simple = otherwise.op == "literal"
                result = self.variable(otherwise if simple else terms.literal(0, term.dtype), term)
                with self.when(condition):
                    assign(result, self.variable(chosen, term))
                if not simple:
                    with self.when(terms.term("logical_not", terms.BOOL, condition)):
                        assign(result, self.variable(otherwise, term))
                return result
        args = list(map(self.value, term.args))
        if target.name in ("vulkan", "metal") and _needs_hiding(term):
            zero, floats = self.hidden_zero(), [arg.dtype == FLOAT for arg in term.args]
            args = [
                hold(scalars.hidden(x, zero)) if f else x for x, f in zip(args, floats, strict=True)
            ]
        return self.apply(term.op, term.args[-1].dtype, term.dtype, *args)

    def variable(self, start: Term, holds: Term) -> Value:
        """A variable that is set to `start`, and that can take the values of `holds`."""
        return hold(self.value(start))

    def apply(self, op: str, given: np.dtype, result: np.dtype, *args: Value) -> Value:
        return scalars.apply(op, given, result, *args)

    def hidden_zero(self) -> Value:
        """Zero, but not to the compiler."""
        return next(iter(self.arrays.values())).shape[0] >> 31

    def _place(self, load: Term) -> Value:
        argument, offset = load.args
        index = self.offset(offset)
        if _MASK in self.known:
            index = ti.select(self.known[_MASK] != 0, index, 0)
        return element(self.arrays[argument], index)

    def store(self, stores: Sequence[Store]) -> None:
        """All values come first, as every store makes Taichi fetch each array's address again."""
        for store in stores:
            if not store.adds:
                self.value(store.value)
        for place, value, where, adds in stores:
            with self.when(where), self.scope():
                stored = ti.cast(self.value(value), STORED_AS[value.dtype])
                while place.op == "let":
                    self.known[place.args[0]], place = self.value(place.args[1]), place.args[2]
                if adds:
                    hold(ti.atomic_add(self._place(place), stored))
                else:
                    assign(self._place(place), stored)


def _needs_hiding(term: Term) -> bool:
    """Whether an op works on constants alone, or on one that is huge, as a mask's is.

    Shader compilers always use fast math. They take an infinity that they can see for undefined,
    and multiply `(1 - keep) * -1e38` out, which wipes out whatever is added to it.
    """
    known = [terms.literal_value(x) for x in term.args if x.op == "literal" and x.dtype == FLOAT]
    return len(known) == len(term.args) or not all(abs(number) < _HUGE for number in known)


def _unsigned(divide: Any, a: Value, b: Value) -> Value:
    """Unsigned division needs no correction for negative numbers."""
    return ti.cast(divide(ti.cast(a, ti.u32), ti.cast(b, ti.u32)), ti.i32)
