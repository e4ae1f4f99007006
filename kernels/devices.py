"""Which devices exist, and which one runs now. Importing this does not load Taichi."""

import contextlib
import platform
import sys
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from rlx_splat.errors import RlxError
from rlx_splat.kernels.cuda_driver import cuda_driver
from rlx_splat.kernels.memory import RUNTIME_LOCK
from rlx_splat.kernels.vulkan.adapter import best_adapter

if TYPE_CHECKING:
    from rlx_splat.kernels.device import Device

DEVICE_NAMES = ("cuda", "metal", "vulkan", "cpu")  # fastest first

_current: "Device | None" = None


class DeviceStatus(NamedTuple):
    name: str
    available: bool
    detail: str  # the hardware's name, or why the device is absent
    software: bool = False  # a GPU interface that runs on the CPU


def _find(name: str) -> DeviceStatus:
    if name == "cuda":
        return DeviceStatus(name, True, cuda_driver().name())
    if name == "vulkan":
        adapter = best_adapter()
        if not adapter.has_int64:
            raise RlxError(f"the driver of {adapter.name} has no 64-bit integers")
        return DeviceStatus(name, True, adapter.name, adapter.software)
    if name == "metal":
        if sys.platform != "darwin":
            raise RlxError("Metal needs macOS")
        return DeviceStatus(name, True, "Metal")
    return DeviceStatus(name, True, platform.processor() or platform.machine())


@cache
def probe_device(name: str) -> DeviceStatus:
    """Look for a device without starting it."""
    if name not in DEVICE_NAMES:
        raise RlxError(f"device must be auto or one of {', '.join(DEVICE_NAMES)}, not {name!r}")
    try:
        return _find(name)
    except RlxError as error:
        return DeviceStatus(name, False, str(error))


def available_devices() -> list[str]:
    """The devices on this machine, fastest first. A software driver comes after the CPU."""
    found = [status for status in map(probe_device, DEVICE_NAMES) if status.available]
    return [status.name for status in sorted(found, key=lambda status: status.software)]


@cache
def _fastest_working() -> str:
    for name in DEVICE_NAMES[:-1]:
        if not probe_device(name).software:
            with contextlib.suppress(RlxError), use_device(name):
                return name
    return "cpu"


def resolve_device(name: str) -> str:
    """The device that `name` stands for. A named device that is absent is an error."""
    if name == "auto":
        return _fastest_working()
    status = probe_device(name if isinstance(name, str) else repr(name))
    if not status.available:
        raise RlxError(
            f"device {name} is not available: {status.detail}. "
            f"This machine has: {', '.join(available_devices())}"
        )
    return name


@contextlib.contextmanager
def use_device(name: str) -> Iterator["Device"]:
    """Hold the process's one runtime, on this device. Changing device reloads the kernels."""
    global _current
    with RUNTIME_LOCK:
        name = resolve_device(name)
        if _current is None or _current.name != name or not _current.launcher.alive:
            from rlx_splat.kernels.device import Device

            if _current is not None:
                _current.close()
                _current = None
            _current = Device(name, probe_device(name).software)
        yield _current
