"""Finds the best Vulkan adapter, which Taichi cannot do without starting on one, and opens it."""

from ctypes import byref, c_char_p, c_float, c_void_p, pointer
from functools import cache
from typing import Any, NamedTuple

from rlx_splat.errors import RlxError
from rlx_splat.kernels.vulkan import api

DEVICE_LOCAL = 1
_INTEGRATED, _DISCRETE, _SOFTWARE = 1, 2, 4  # VkPhysicalDeviceType
_GRAPHICS_QUEUE, _COMPUTE_QUEUE = 1, 2
_SHUFFLE = 0x10  # among the subgroup operations
_INT64 = 40  # in VkPhysicalDeviceFeatures
_BYTE_STORAGE, _INT8, _TIMELINE = 2, 8, 37  # in VkPhysicalDeviceVulkan12Features
_FLOAT_ADD = 1  # in VkPhysicalDeviceShaderAtomicFloatFeaturesEXT
_PUSH_DESCRIPTOR, _ATOMIC_FLOAT = b"VK_KHR_push_descriptor", b"VK_EXT_shader_atomic_float"
_SIZE_CONTROL = b"VK_EXT_subgroup_size_control"


class Adapter(NamedTuple):
    name: str
    kind: int
    has_int64: bool
    memory_bytes: int
    memory_types: list[int]  # the flags of each
    can_open: bool  # if not, only Taichi's runtime can use it
    adds_floats: bool  # atomically
    least_lanes: int  # in a subgroup, or 0 if the driver does not say

    @property
    def software(self) -> bool:
        return self.kind == _SOFTWARE

    @property
    def capabilities(self) -> list[str]:
        """What Taichi may use in shaders for the device that `open_device` gives."""
        names = ["int8", "int64", "subgroup_basic", "subgroup_arithmetic"]
        names += ["atomic_float_add"] * self.adds_floats
        return [f"spirv_version={0x10500}", *(f"spirv_has_{name}" for name in names)]


def _describe(handle: c_void_p) -> Adapter:
    loader = api.loader()
    properties, memory, features = api.Properties(), api.MemoryProperties(), api.Features()
    loader.vkGetPhysicalDeviceProperties(handle, byref(properties))
    loader.vkGetPhysicalDeviceFeatures(handle, features)
    loader.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    found = api.enumerated(loader.vkEnumerateDeviceExtensionProperties, api.Extension, handle, None)
    extensions = {extension.name for extension in found}
    atomics, sizes = api.AtomicFloatFeatures(), api.SubgroupSizes()
    subgroups = api.Subgroups(sizes if _SIZE_CONTROL in extensions else None)
    newer = api.Features12(atomics if _ATOMIC_FLOAT in extensions else None)
    if properties.version >= api.VERSION_1_2:
        loader.vkGetPhysicalDeviceFeatures2(handle, byref(api.Features2(newer)))
        loader.vkGetPhysicalDeviceProperties2(handle, byref(api.Properties2(subgroups)))
    needed = [newer.flags[feature] for feature in (_BYTE_STORAGE, _INT8, _TIMELINE)]
    needed += [subgroups.operations & _SHUFFLE, _PUSH_DESCRIPTOR in extensions]
    return Adapter(
        properties.name.decode(),
        properties.kind,
        has_int64=bool(features[_INT64]),
        memory_bytes=max(heap.size for heap in memory.heaps if heap.flags & DEVICE_LOCAL),
        memory_types=[kind.flags for kind in memory.types[: memory.type_count]],
        can_open=all(needed),
        adds_floats=bool(atomics.flags[_FLOAT_ADD]),
        least_lanes=sizes.least,
    )


def _new_instance() -> c_void_p:
    info = api.InstanceInfo(application=pointer(api.Application(version=api.VERSION_1_2)))
    if api.loader().vkCreateInstance(byref(info), None, byref(instance := c_void_p())):
        raise RlxError("no Vulkan driver is installed")
    return instance


def _choose(instance: c_void_p) -> tuple[c_void_p, Adapter]:
    """Discrete, then integrated, then any other, as Taichi chooses."""
    listed = api.enumerated(api.loader().vkEnumeratePhysicalDevices, c_void_p, instance)
    if not listed:
        raise RlxError("the Vulkan driver finds no device")
    found = [(handle, _describe(handle)) for handle in map(c_void_p, listed)]
    return max(found, key=lambda each: (each[1].kind == _DISCRETE, each[1].kind == _INTEGRATED))


@cache
def best_adapter() -> Adapter:
    """This leaves no driver running."""
    instance = _new_instance()
    try:
        return _choose(instance)[1]
    finally:
        api.loader().vkDestroyInstance(instance, None)


def _enabling(features: Any, *wanted: int) -> Any:
    for feature in wanted:
        features.flags[feature] = True
    return features


def open_device() -> tuple[Adapter, api.Calls, int]:
    """The best adapter, a new device on it, and the family of that device's one queue."""
    handle, adapter = _choose(_new_instance())
    loader, device = api.loader(), c_void_p()
    families = api.enumerated(
        loader.vkGetPhysicalDeviceQueueFamilyProperties, api.QueueFamily, handle
    )
    # Shaders run a tenth faster on an NVIDIA queue that has no graphics.
    usable = [k for k, each in enumerate(families) if each.flags & _COMPUTE_QUEUE]
    family = min(usable, key=lambda k: families[k].flags & _GRAPHICS_QUEUE)
    atomics = _enabling(api.AtomicFloatFeatures(), _FLOAT_ADD) if adapter.adds_floats else None
    newer = _enabling(api.Features12(atomics), _BYTE_STORAGE, _INT8, _TIMELINE)
    queue = api.QueueInfo(family=family, **api.listed("priorities", [c_float(1)]))
    extensions = [_PUSH_DESCRIPTOR, *[_ATOMIC_FLOAT] * adapter.adds_floats]
    info = api.DeviceInfo(
        _enabling(api.Features2(newer), _INT64),
        **api.listed("queues", [queue]),
        **api.listed("extensions", extensions, c_char_p),
    )
    api.check(loader.vkCreateDevice(handle, byref(info), None, byref(device)))
    return adapter, api.Calls(device), family
