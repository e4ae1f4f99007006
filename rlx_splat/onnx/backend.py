"""ONNX's standard backend interface. The module itself serves as the backend.

A device is ONNX's `CPU` or `CUDA`, or one of this package's names.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from rlx_splat.kernels.devices import available_devices
from rlx_splat.onnx.model import OnnxModel
from rlx_splat.onnx.support import NEWEST_OPSET, inlined, unsupported


def _device_name(device: str) -> str:
    return device.lower().removesuffix(":0")


class PreparedModel(BackendRep):
    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        self._outputs = namedtupledict("Outputs", [info.name for info in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._outputs(
            *self.model.run([inputs] if isinstance(inputs, np.ndarray) else inputs)
        )


class RlxBackend(Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            return not unsupported(inlined(model))
        except RuntimeError:  # ONNX cannot write its functions out, so it would not load
            return False

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        return PreparedModel(OnnxModel(model, _device_name(device)))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        given = (
            inputs
            if isinstance(inputs, Mapping)
            else zip(filter(None, node.input), inputs, strict=False)
        )
        feeds = {name: np.asarray(value) for name, value in dict(given).items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return _device_name(device) in ("auto", *available_devices())


is_compatible = RlxBackend.is_compatible
prepare = RlxBackend.prepare
run_model = RlxBackend.run_model
run_node = RlxBackend.run_node
supports_device = RlxBackend.supports_device
