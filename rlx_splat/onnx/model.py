"""An ONNX model: its description, and the graphs that run it."""

import os
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx import numpy_helper

from rlx_splat.checks import check_integer, real_array
from rlx_splat.errors import RlxError
from rlx_splat.ir import Graph, Node
from rlx_splat.ir.shapes import as_array
from rlx_splat.kernels.arrays import DeviceArray
from rlx_splat.onnx.importer import Importer, Unknown
from rlx_splat.onnx.support import inlined, opset_of, unsupported
from rlx_splat.runtime import Executable, Session

_KEPT_GRAPHS = 32
_SMALLEST_PARAM = 2  # elements; a float initializer of fewer is a constant


class TensorInfo(NamedTuple):
    """`shape` has None for a dynamic dimension, and is None if even the rank is open."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | None, ...] | None


def _describe(value: onnx.ValueInfoProto) -> TensorInfo:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    dims = (
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in tensor.shape.dim
    )
    return TensorInfo(value.name, dtype, tuple(dims) if tensor.HasField("shape") else None)


def _load(source: str | os.PathLike | bytes | onnx.ModelProto) -> onnx.ModelProto:
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise RlxError(
            f"an ONNX model is a path, bytes or a ModelProto, not {type(source).__name__}"
        )
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, bytes):
            source = onnx.load_model_from_string(source)
        model = source if isinstance(source, onnx.ModelProto) else onnx.load(source, "protobuf")
        if not model.graph.output:
            raise DecodeError("it holds no graph with outputs")
        model = inlined(model)
        if problems := unsupported(model):
            raise RlxError(f"{label} uses what is not supported: {', '.join(problems)}")
        _check_nodes(model)
    except OSError as problem:
        raise RlxError(f"cannot read {label}: {problem.strerror or problem}") from None
    except (DecodeError, ValueError, RuntimeError, onnx.checker.ValidationError) as problem:
        raise RlxError(f"{label} is not a valid ONNX model: {problem}") from None
    return model


def _check_nodes(model: onnx.ModelProto) -> None:
    """ONNX's checker, but for its demand that every input and output states its rank."""
    graph = model.graph
    outline = onnx.helper.make_graph(graph.node, "outline", [], [])
    names = dict.fromkeys(value.name for value in (*graph.input, *graph.initializer))
    for target, values in (
        (outline.input, names),
        (outline.output, [x.name for x in graph.output]),
    ):
        target.extend(onnx.helper.make_tensor_value_info(name, 1, []) for name in values)
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = {"": min(opset_of(model), onnx.defs.onnx_opset_version())}
    onnx.checker.check_graph(outline, context)


class OnnxModel:
    """Loads a model, and lists everything in it that is not supported in one error.

    One compiled graph serves every dynamic size where the model allows. Otherwise there is one for
    each set of input shapes, and for each value of an input that decides a shape.
    """

    def __init__(
        self, source: str | os.PathLike | bytes | onnx.ModelProto, device: str = "auto"
    ) -> None:
        self._model = _load(source)
        self._session = Session(device)
        graph = self._model.graph
        try:
            self._stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as problem:
            raise RlxError(f"the model's weights cannot be read: {problem}") from None
        self._declared = [value for value in graph.input if value.name not in self._stored]
        self.inputs = list(map(_describe, self._declared))
        self.outputs = list(map(_describe, graph.output))
        for info in self.inputs:
            if info.dtype is None:
                raise RlxError(f"the model's input {info.name!r} has no element type")
        self._weights: dict[str, DeviceArray] = {}
        self._deciding: list[str] = []  # the inputs whose values have decided a shape
        self._specific: dict[Hashable, Executable] = {}

    def __repr__(self) -> str:
        names = ([info.name for info in side] for side in (self.inputs, self.outputs))
        return "OnnxModel({} -> {}, on {})".format(*names, self._session.device)

    def zero_inputs(self, dynamic_size: int = 1) -> dict[str, np.ndarray]:
        """Zeros for each input, with this size for every dynamic dimension."""
        check_integer("dynamic_size", dynamic_size, 0)
        return {
            name: np.zeros([dynamic_size if n is None else n for n in shape or ()], dtype)
            for name, dtype, shape in self.inputs
        }

    def to_graph(self, example: Mapping[str, ArrayLike] | None = None) -> Graph:
        """The model as a graph, with its weights as parameters that already have their values.

        Dynamic dimensions are symbolic. With `example`, the graph is for inputs of those shapes.
        """
        g = self._build(None if example is None else self._checked(example), strict=True)
        g.initial.update({param.name: self._stored[param.name] for param in g.params})
        return g

    def run(
        self,
        inputs: Mapping[str, ArrayLike | DeviceArray] | Sequence[ArrayLike | DeviceArray],
        *,
        on_device: bool = False,
    ) -> list[Any]:
        """The outputs, in the order of `outputs`. Inputs are given by name, or in their order."""
        feeds = self._checked(inputs)
        if self._general is not None and all(array.size for array in feeds.values()):
            with suppress(RlxError):  # sizes that break its assumptions get a graph of their own
                return self._general.run(feeds, on_device=on_device)
        if (executable := self._specific.pop(self._key(feeds), None)) is None:
            executable = self._compile(self._build(feeds))
        self._specific[self._key(feeds)] = executable
        if len(self._specific) > _KEPT_GRAPHS:
            del self._specific[next(iter(self._specific))]
        return executable.run(feeds, on_device=on_device)

    def _key(self, feeds: Mapping[str, Any]) -> Hashable:
        shapes = tuple(array.shape for array in feeds.values())
        return shapes, tuple(np.asarray(feeds[name]).tobytes() for name in self._deciding)

    @cached_property
    def _general(self) -> Executable | None:
        try:
            return self._compile(self._build(None))
        except RlxError:
            return None

    def _compile(self, g: Graph) -> Executable:
        executable = self._session.compile(g)
        for name in (param.name for param in g.params):
            if name not in self._weights:
                self._weights[name] = self._session.to_device(self._stored[name])
            executable.set_param(name, self._weights[name])
        return executable

    def _build(self, feeds: Mapping[str, Any] | None, strict: bool = False) -> Graph:
        """With `strict`, or without feeds, no shape may depend on an input's values."""

        def leaf_value(leaf: Node) -> np.ndarray:
            if leaf.name in self._stored:
                return self._stored[leaf.name]
            if feeds is None or strict:
                raise Unknown(f"a shape depends on the values of input {leaf.name!r}")
            if leaf.name not in self._deciding:
                self._deciding.append(leaf.name)
            return np.asarray(feeds[leaf.name])

        g = Graph(self._model.graph.name or "onnx")
        symbols: dict[Hashable, str] = {}
        for info, value in zip(self.inputs, self._declared, strict=True):
            shape = (
                _symbolic_shape(info, value, symbols) if feeds is None else feeds[info.name].shape
            )
            g.input(info.name, shape, np.dtype(info.dtype))
        for name, array in self._stored.items():
            if array.dtype.kind == "f" and array.size >= _SMALLEST_PARAM:
                g.param(name, array.shape)
        g.set_outputs(
            Importer(g, opset_of(self._model), leaf_value).run(self._model.graph, g.leaves)
        )
        return g

    def _checked(self, inputs: Any) -> dict[str, Any]:
        names = [info.name for info in self.inputs]
        if isinstance(inputs, list | tuple) and len(inputs) == len(names):
            inputs = dict(zip(names, inputs, strict=True))
        if not isinstance(inputs, Mapping):
            raise RlxError(f"the model takes a dictionary or a list of the inputs {names}")
        if set(inputs) != set(names):
            raise RlxError(f"the model takes the inputs {names}, not {list(inputs)}")
        return {info.name: _typed(info, inputs[info.name]) for info in self.inputs}


def _symbolic_shape(
    info: TensorInfo, value: onnx.ValueInfoProto, symbols: dict[Hashable, str]
) -> list[int | str]:
    if info.shape is None:
        raise Unknown(f"input {info.name!r} has no fixed rank; give an example")
    shape: list[int | str] = []
    for axis, (size, dim) in enumerate(
        zip(info.shape, value.type.tensor_type.shape.dim, strict=True)
    ):
        name = dim.dim_param if dim.dim_param.isidentifier() else f"_dim{len(symbols)}"
        shape.append(
            symbols.setdefault(dim.dim_param or (info.name, axis), name) if size is None else size
        )
    return shape


def _typed(info: TensorInfo, value: Any) -> np.ndarray | DeviceArray:
    """An array must have the input's type. Python's numbers and lists are converted."""
    name, dtype = f"input {info.name!r}", np.dtype(info.dtype)
    if not isinstance(value, DeviceArray):
        value = (
            real_array(name, value, None)
            if hasattr(value, "dtype")
            else as_array(name, value, dtype)
        )
    if value.dtype != dtype:
        raise RlxError(f"{name} must be {dtype}, not {value.dtype}")
    if info.shape is not None and (
        len(info.shape) != len(value.shape)
        or any(
            size not in (None, given) for size, given in zip(info.shape, value.shape, strict=True)
        )
    ):
        raise RlxError(f"{name} must have shape {info.shape}, not {value.shape}")
    return value
