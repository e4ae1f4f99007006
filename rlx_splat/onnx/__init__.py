"""Runs ONNX models through the IR. It needs the `onnx` extra."""

from importlib.util import find_spec

from rlx_splat.errors import RlxError

if find_spec("onnx") is None:
    raise RlxError("ONNX models need the onnx package: pip install 'rlx-splat[onnx]'")

from rlx_splat.onnx.model import OnnxModel, TensorInfo
from rlx_splat.onnx.support import SUPPORTED_OPS

__all__ = ["SUPPORTED_OPS", "OnnxModel", "TensorInfo"]
