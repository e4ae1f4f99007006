"""Asks the Vulkan loader which adapters exist, which Taichi cannot tell without starting on one."""

import ctypes
import sys
from ctypes import byref, c_char, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from rlx_splat.errors import RlxError

_INTEGRATED, _DISCRETE, _SOFTWARE = 1, 2, 4  # VkPhysicalDeviceType
_FEATURE_COUNT, _SHADER_INT64 = 55, 40  # VkPhysicalDeviceFeatures
_DEVICE_LOCAL = 1


class Adapter(NamedTuple):
    name: str
    kind: int
    has_int64: bool
    memory_bytes: int

    @property
    def software(self) -> bool:
        return self.kind == _SOFTWARE


class _InstanceInfo(ctypes.Structure):
    _fields_ = (("structure_type", c_uint32), ("rest", c_void_p * 7))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("ids", c_uint32 * 4),
        ("kind", c_uint32),
        ("name", c_char * 256),
        ("rest", c_uint64 * 128),
    )


class _Heap(ctypes.Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _MemoryProperties(ctypes.Structure):
    _fields_ = (("types", c_uint32 * 65), ("heap_count", c_uint32), ("heaps", _Heap * 16))


def _describe(loader: ctypes.CDLL, handle: c_void_p) -> Adapter:
    properties, memory = _Properties(), _MemoryProperties()
    features = (c_uint32 * _FEATURE_COUNT)()
    loader.vkGetPhysicalDeviceProperties(handle, byref(properties))
    loader.vkGetPhysicalDeviceFeatures(handle, features)
    loader.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    local = max(heap.size for heap in memory.heaps if heap.flags & _DEVICE_LOCAL)
    return Adapter(properties.name.decode(), properties.kind, bool(features[_SHADER_INT64]), local)


def best_adapter() -> Adapter:
    """The adapter that Taichi takes: discrete, then integrated, then any other."""
    try:
        loader = ctypes.CDLL("vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1")
    except OSError:
        raise RlxError("no Vulkan loader is installed") from None
    instance = c_void_p()
    if loader.vkCreateInstance(byref(_InstanceInfo(structure_type=1)), None, byref(instance)):
        raise RlxError("no Vulkan driver is installed")
    try:
        handles = (c_void_p * 64)()
        count = c_uint32(len(handles))
        if loader.vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
            count.value = 0
        adapters = [_describe(loader, c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)
    if not adapters:
        raise RlxError("the Vulkan driver finds no device")
    return max(adapters, key=lambda a: (a.kind == _DISCRETE, a.kind == _INTEGRATED))
