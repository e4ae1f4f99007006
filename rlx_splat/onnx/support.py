"""Finds all that a model uses and the converters lack, before any of it runs."""

import inspect
import re
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

import onnx
from onnx import TensorProto, inliner, shape_inference

from rlx_splat.onnx.importer import attributes, subgraphs
from rlx_splat.onnx.ops import CONVERTERS, arithmetic, control, layers, layout, resize  # noqa: F401

NEWEST_OPSET = 29  # an op that has changed since may mean something else
OLDEST_OPSET = 7
ELEMENT_TYPES = (TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
# These are replaced at load by ONNX's own definitions of them.
_DEFINED = (
    "Attention",
    "CenterCropPad",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
)
SUPPORTED_OPS = tuple(sorted([*CONVERTERS, *_DEFINED]))
_STANDARD = ("", "ai.onnx")


def opset_of(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in _STANDARD), default=0)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions, and some of ONNX's, written out."""
    if model.functions:
        model = inliner.inline_local_functions(model)
    if any(node.op_type in _DEFINED for node in model.graph.node):
        names = [("", op) for op in _DEFINED]
        model = inliner.inline_selected_functions(
            shape_inference.infer_shapes(model), names, inline_schema_functions=True
        )
    return model


def unsupported(model: onnx.ModelProto) -> list[str]:
    """Each op, attribute and type that stands in the way, once."""
    return list(dict.fromkeys(_in_graph(model.graph, opset_of(model))))


def _in_graph(graph: onnx.GraphProto, opset: int) -> Iterator[str]:
    for value in (*graph.input, *graph.output):
        kind = value.type.WhichOneof("value")
        if kind == "tensor_type" and value.type.tensor_type.elem_type:
            yield from _in_type(value.type.tensor_type.elem_type)
        elif kind not in (None, "tensor_type"):
            yield f"type {kind.removesuffix('_type')}"
    for tensor in graph.initializer:
        yield from _in_type(tensor.data_type)
    if graph.sparse_initializer:
        yield "type sparse_tensor"
    for node in graph.node:
        yield from _in_node(node, opset)
        if (
            node.op_type == "Dropout"
            and any(node.input[2:])
            and not _is_false(graph, node.input[2])
        ):
            yield "Dropout with training_mode"
        for inner in subgraphs(node):
            yield from _in_graph(inner, opset)


def _is_false(graph: onnx.GraphProto, name: str) -> bool:
    stored = [tensor for tensor in graph.initializer if tensor.name == name]
    made = [node for node in graph.node if node.op_type == "Constant" and name in node.output]
    stored += [each.t for node in made for each in node.attribute if each.name == "value"]
    return any(not onnx.numpy_helper.to_array(tensor).any() for tensor in stored)


def _in_type(code: int) -> Iterator[str]:
    if code not in ELEMENT_TYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        yield f"type {names.get(code, code)}"


def _in_node(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    op = node.op_type
    if node.domain not in _STANDARD or op not in CONVERTERS:
        yield f"op {op}" if node.domain in _STANDARD else f"op {node.domain}.{op}"
        return
    if not _has_known_meaning(op, opset):
        yield f"op {op} in opset {opset}"
    if op == "Einsum":
        sides = re.findall(r"[^,>]+", attributes(node).get("equation", ""))
        if any(re.search(r"([a-zA-Z]).*\1", side) for side in sides):
            yield "Einsum with a diagonal"
    convert, outputs = CONVERTERS[op]
    if outputs is not None and any(node.output[outputs:]):
        yield f"{op} with {len(node.output)} outputs"
    taken = inspect.signature(convert).parameters
    for name, value in attributes(node).items():
        if name not in taken or taken[name].kind != inspect.Parameter.KEYWORD_ONLY:
            yield f"{op} with {name}"
        elif get_origin(kind := taken[name].annotation) is Literal and value not in get_args(kind):
            yield f"{op} with {name}={value}"
        elif isinstance(value, TensorProto) or name == "to":
            yield from _in_type(value if name == "to" else value.data_type)


def _has_known_meaning(op: str, opset: int) -> bool:
    """Whether the op is in this opset as it is in one that the converters were written for."""
    if OLDEST_OPSET <= opset <= NEWEST_OPSET:
        return True
    if opset > onnx.defs.onnx_opset_version() or not onnx.defs.has(op, opset):
        return False
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    versions = {
        onnx.defs.get_schema(op, n).since_version for n in (opset, nearest) if onnx.defs.has(op, n)
    }
    return len(versions) == 1 and onnx.defs.has(op, nearest)
