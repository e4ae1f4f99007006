"""Launches a kernel's shaders."""

import ctypes
import struct
from collections.abc import Sequence
from ctypes import c_void_p
from functools import cache
from operator import attrgetter
from typing import Any

from rlx_splat.kernels.signature import Binder, Signature, picker
from rlx_splat.kernels.vulkan import api
from rlx_splat.kernels.vulkan.memory import ARGUMENT_BYTES, VulkanMemory
from rlx_splat.kernels.vulkan.spirv import ARGUMENTS, TEMPORARIES, Spirv

_UNIFORM, _STORAGE = 6, 7
_COMPUTE, _COMPUTE_STAGE = 1, 0x20
_PUSHED = 1  # as a set's flag, and as a template's kind
_DESCRIPTOR = attrgetter("block.handle.descriptor")


@cache
def _pipeline(
    calls: api.Calls, code: bytes, bindings: tuple[tuple[int, int], ...]
) -> tuple[c_void_p, c_void_p, c_void_p]:
    """A pipeline, its layout, and a template that picks its buffers from a row of descriptors.

    A binding is its number and its place in that row. The first place holds the arguments.
    """
    size = ctypes.sizeof(api.BufferRange)
    entries = [
        api.TemplateEntry(number, 0, 1, _STORAGE if place else _UNIFORM, place * size, size)
        for number, place in bindings
    ]
    declared = [api.Binding(each.number, each.kind, 1, _COMPUTE_STAGE) for each in entries]
    info = api.SetLayoutInfo(flags=_PUSHED, **api.listed("bindings", declared))
    sets = api.listed("sets", [calls.create("CreateDescriptorSetLayout", info)])
    layout = calls.create("CreatePipelineLayout", api.LayoutInfo(**sets))
    info = api.TemplateInfo(
        **api.listed("entries", entries), kind=_PUSHED, bind_point=_COMPUTE, layout=layout
    )
    template = calls.create("CreateDescriptorUpdateTemplate", info)
    shader = calls.create("CreateShaderModule", api.ShaderInfo(size=len(code), code=code))
    stage = api.StageInfo(stage=_COMPUTE_STAGE, shader=shader, name=b"main")
    info = api.PipelineInfo(stage=stage, layout=layout)
    pipeline = calls.create("CreateComputePipelines", info, None, 1)
    calls.DestroyShaderModule(calls.device, shader, None)
    return pipeline, layout, template


class VulkanKernel:
    def __init__(self, spirv: Spirv, signature: Signature, memory: VulkanMemory) -> None:
        self._memory = memory
        layout, scalars = "=", signature.scalars
        for _, (slot,), code in scalars:  # no kernel reads an array's length, so those are padding
            layout += f"{spirv.offsets[slot] - struct.calcsize(layout)}x{code}"
        assert struct.calcsize(layout) <= ARGUMENT_BYTES
        self._pack = struct.Struct(layout).pack
        self._pick_scalars = picker([scalar.position for scalar in scalars])
        row = [ARGUMENTS, TEMPORARIES, *(slot for (slot,) in signature.array_slots)]
        self._dispatches = []
        for words, blocks, bindings in spirv.shaders:
            if blocks and bindings:
                placed = tuple((number, row.index(held)) for number, held in bindings)
                self._dispatches.append((*_pipeline(memory.queue.calls, words, placed), blocks))

    def launch(self, args: Sequence[Any], arrays: Sequence[Any], _: Binder) -> None:
        memory, packed = self._memory, self._pack(*self._pick_scalars(args))
        queue, calls = memory.queue, memory.queue.calls
        room = memory.arguments[queue.begin()]
        ctypes.memmove(room.address, packed, len(packed))
        row = b"".join([room.descriptor, memory.temporaries.descriptor, *map(_DESCRIPTOR, arrays)])
        for pipeline, layout, template, blocks in self._dispatches:
            commands = queue.next_command()
            calls.CmdBindPipeline(commands, _COMPUTE, pipeline)
            calls.CmdPushDescriptorSetWithTemplateKHR(commands, template, layout, 0, row)
            calls.CmdDispatch(commands, blocks, 1, 1)
        queue.submit()
