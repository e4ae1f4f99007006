"""Digests of all that decides a kernel's code, made without tracing it.

This is imported before any kernel, so that it sees the source files as the process will load them.
"""

import dataclasses
import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

_KERNELS = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_KERNELS)
_MODULE_PREFIX = __name__.partition(".")[0] + "."


def _read_sources() -> dict[str, bytes]:
    """A digest of each file that kernels may use: this folder's, and the package's top level."""
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(_KERNELS) for name in names]
    digests = {}
    try:
        for path in sorted(paths + [entry.path for entry in os.scandir(_PACKAGE)]):
            if path.endswith(".py"):
                with open(path, "rb") as file:
                    digests[path] = hashlib.sha256(file.read()).digest()
    except OSError:
        return {}
    return digests


_SOURCES = _read_sources()
SOURCES_DIGEST = hashlib.sha256(b"".join(_SOURCES.values()) or os.urandom(16)).digest()


def sources_unchanged() -> bool:
    """False after an edit or an upgrade, when the process may hold a mix of two versions."""
    return _read_sources() == _SOURCES


def _is_plain(value: object) -> bool:
    """Whether its `repr` says all about it."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = dataclasses.fields(value)
        return all(part.repr and _is_plain(getattr(value, part.name)) for part in parts)
    return value is None or isinstance(value, (int, float, str))


def _globals_in_reach(module: str, seen: set[str]) -> Iterator[str]:
    """The globals of a module and of those it uses, which a script may have changed."""
    if module in seen or not module.startswith(_MODULE_PREFIX):
        return
    seen.add(module)
    for name, value in sorted(vars(sys.modules[module]).items()):
        if name.startswith("__"):
            continue
        if isinstance(value, ModuleType):
            yield from _globals_in_reach(value.__name__, seen)
        elif isinstance(value, (FunctionType, type)):
            yield f"{name} is {value.__module__}.{value.__qualname__}"
            yield from _globals_in_reach(value.__module__, seen)
        elif _is_plain(value):
            yield f"{name} = {value!r}"


def describe(function: Any, module: str, description: bytes) -> None:
    """Vouch that `description`, with `module`'s code, decides all of a function made to order."""
    function.origin = module, description


def _origin(function: Any) -> tuple[str, bytes] | None:
    if inspect.getfile(function) in _SOURCES and "<locals>" not in function.__qualname__:
        return function.__module__, function.__qualname__.encode()
    return getattr(function, "origin", None) if _SOURCES else None


def fingerprint(function: Any, arguments: Sequence[object]) -> bytes | None:
    """Of a kernel under these compile-time arguments. None if only tracing can tell."""
    origin = _origin(function)
    if origin is None or not _is_plain(tuple(arguments)):
        return None
    facts = [sys.version, SOURCES_DIGEST, origin, arguments]
    facts += _globals_in_reach(origin[0], set())
    return hashlib.sha256(repr(facts).encode()).digest()
