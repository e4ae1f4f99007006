"""The few Vulkan structures that are used, and calls that raise when they fail."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char, c_char_p, c_float, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from rlx_splat.errors import OutOfMemory, RlxError

VERSION_1_2 = 1 << 22 | 2 << 12
_OUT_OF_MEMORY = (-1, -2, -10)  # on the host, on the device, and too many allocations
_DEVICE_LOST = -4


def _plain(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _tagged(tag: int, /, **fields: Any) -> Any:
    """A structure that starts with its VkStructureType, and a link to an extension."""

    def __init__(self: Any, next: Any = None, **values: Any) -> None:
        self.extension = next  # keeps it alive
        ctypes.Structure.__init__(self, tag, next and ctypes.addressof(next), **values)

    kind = _plain(tag=c_uint32, next=c_void_p, **fields)
    kind.__init__ = __init__
    return kind


def _list(name: str, kind: Any = c_void_p) -> dict[str, Any]:
    return {f"{name}_count": c_uint32, name: POINTER(kind)}


def listed(name: str, values: Sequence[Any], kind: Any = None) -> dict[str, Any]:
    """The values of a structure's count and pointer. Plain Python values need their C type."""
    return {f"{name}_count": len(values), name: ((kind or type(values[0])) * len(values))(*values)}


Properties = _plain(
    version=c_uint32, ids=c_uint32 * 3, kind=c_uint32, name=c_char * 256, rest=c_uint64 * 128
)
MemoryProperties = _plain(
    **{"type_count": c_uint32, "types": _plain(flags=c_uint32, heap=c_uint32) * 32},
    **{"heap_count": c_uint32, "heaps": _plain(size=c_uint64, flags=c_uint32) * 16},
)
QueueFamily = _plain(flags=c_uint32, rest=c_uint32 * 5)
Extension = _plain(name=c_char * 256, version=c_uint32)
Properties2 = _tagged(1000059001, properties=Properties)
Subgroups = _tagged(1000094000, size=c_uint32, stages=c_uint32, operations=c_uint32, quads=c_uint32)
SubgroupSizes = _tagged(1000225000, least=c_uint32, rest=c_uint32 * 3)
Features = c_uint32 * 55
Features2 = _tagged(1000059000, flags=Features)
Features12 = _tagged(51, flags=c_uint32 * 47)
AtomicFloatFeatures = _tagged(1000260000, flags=c_uint32 * 12)

_NAMES = _list("layers", c_char_p) | _list("extensions", c_char_p)
Application = _tagged(
    0, name=c_char_p, release=c_uint32, engine=c_char_p, engine_release=c_uint32, version=c_uint32
)
InstanceInfo = _tagged(1, flags=c_uint32, application=POINTER(Application), **_NAMES)
QueueInfo = _tagged(2, flags=c_uint32, family=c_uint32, **_list("priorities", c_float))
DeviceInfo = _tagged(3, flags=c_uint32, **_list("queues", QueueInfo), **_NAMES, features=c_void_p)

BufferInfo = _tagged(
    12, flags=c_uint32, size=c_uint64, usage=c_uint32, sharing=c_uint32, **_list("families")
)
MemoryNeeds = _plain(size=c_uint64, alignment=c_uint64, types=c_uint32)
MemoryInfo = _tagged(5, size=c_uint64, type=c_uint32)
BufferCopy = _plain(source=c_uint64, target=c_uint64, size=c_uint64)
BufferRange = _plain(buffer=c_void_p, offset=c_uint64, size=c_uint64)

PoolInfo = _tagged(39, flags=c_uint32, family=c_uint32)
CommandsInfo = _tagged(40, pool=c_void_p, level=c_uint32, count=c_uint32)
BeginInfo = _tagged(42, flags=c_uint32, inheritance=c_void_p)
Barrier = _tagged(46, before=c_uint32, after=c_uint32)
SemaphoreInfo = _tagged(9, flags=c_uint32)
SemaphoreKind = _tagged(1000207002, kind=c_uint32, value=c_uint64)
SubmitValues = _tagged(1000207003, **_list("waits", c_uint64), **_list("signals", c_uint64))
SubmitInfo = _tagged(4, **_list("waits"), stages=c_void_p, **_list("commands"), **_list("signals"))
WaitInfo = _tagged(1000207004, flags=c_uint32, **_list("semaphores"), values=POINTER(c_uint64))

Binding = _plain(number=c_uint32, kind=c_uint32, count=c_uint32, stages=c_uint32, samplers=c_void_p)
SetLayoutInfo = _tagged(32, flags=c_uint32, **_list("bindings", Binding))
LayoutInfo = _tagged(30, flags=c_uint32, **_list("sets"), **_list("constants"))
TemplateEntry = _plain(
    number=c_uint32, first=c_uint32, count=c_uint32, kind=c_uint32, offset=c_size_t, step=c_size_t
)
TemplateInfo = _tagged(
    1000085000,
    flags=c_uint32,
    **_list("entries", TemplateEntry),
    kind=c_uint32,
    set_layout=c_void_p,
    bind_point=c_uint32,
    layout=c_void_p,
    set=c_uint32,
)
ShaderInfo = _tagged(16, flags=c_uint32, size=c_size_t, code=c_char_p)
StageInfo = _tagged(
    18, flags=c_uint32, stage=c_uint32, shader=c_void_p, name=c_char_p, constants=c_void_p
)
PipelineInfo = _tagged(
    29, flags=c_uint32, stage=StageInfo, layout=c_void_p, base=c_void_p, base_index=c_uint32
)


@cache
def loader() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        raise RlxError("no Vulkan loader is installed") from None


def check(status: int) -> int:
    """Pass on a VkResult that is no error."""
    if status in _OUT_OF_MEMORY:
        raise OutOfMemory("out of memory on vulkan")
    if status == _DEVICE_LOST:
        raise RlxError("the Vulkan driver reset the GPU, as it does when work runs too long")
    if status < 0:
        raise RlxError(f"a Vulkan call failed with status {status}")
    return status


def enumerated(function: Callable[..., int], kind: Any, *arguments: Any) -> list[Any]:
    """The results of a function that first gives their count."""
    count = c_uint32()
    function(*arguments, ctypes.byref(count), None)
    found = (kind * count.value)()
    function(*arguments, ctypes.byref(count), found)
    return found[: count.value]


class Calls:
    """A device's functions, without their prefix. They take 64-bit values only as ctypes.

    Those that cannot wait keep the GIL, as getting it back from a busy thread takes 5 ms.
    """

    def __init__(self, device: c_void_p) -> None:
        self.device = device

    def __getattr__(self, name: str) -> Any:
        find = loader().vkGetDeviceProcAddr
        find.restype = c_void_p
        quick = name.startswith(("Cmd", "Begin", "End", "QueueSubmit"))
        prototype = ctypes.PYFUNCTYPE if quick else ctypes.CFUNCTYPE
        function = prototype(ctypes.c_int)(find(self.device, f"vk{name}".encode()))
        setattr(self, name, function)
        return function

    def create(self, name: str, info: Any, *before: Any) -> c_void_p:
        """A new object's handle."""
        handle, function = c_void_p(), getattr(self, name)
        check(function(self.device, *before, ctypes.byref(info), None, ctypes.byref(handle)))
        return handle
