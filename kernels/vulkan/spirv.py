"""Has Taichi generate a kernel's SPIR-V, with what a launch must know of it."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlx_splat.errors import RlxError
from rlx_splat.kernels.language import ti
from rlx_splat.kernels.vulkan.mending import mend

ARGUMENTS, TEMPORARIES = -1, -2  # what a binding holds, if not the argument of its number
_HOLDS = {1: TEMPORARIES, 2: ARGUMENTS}  # by Taichi's BufferType
_ARRAY = 5


class Shader(NamedTuple):
    """One top-level loop."""

    code: bytes
    blocks: int
    bindings: tuple[tuple[int, int], ...]  # each one's number, and what it holds


class Spirv(NamedTuple):
    shaders: list[Shader]
    offsets: list[int]  # of each argument that is not static


def generate(program: Any, capabilities: Sequence[str], source: Any) -> Any:
    """Compile a kernel object, or find it in Taichi's cache. `collect` takes the result."""
    module = program.make_aot_module_builder(ti.vulkan, capabilities)
    module.add("kernel", source)
    return module


def collect(module: Any) -> Spirv:
    try:
        with tempfile.TemporaryDirectory() as folder:
            module.dump(folder, "")
            # This file is written last, so a full disk spoils it.
            (facts,) = json.loads(Path(folder, "metadata.json").read_text())["kernels"]
            shaders = [_read_shader(Path(folder), task) for task in facts["tasks_attribs"]]
    except (OSError, ValueError) as error:
        raise RlxError(f"a kernel could not be kept in the temporary folder: {error}") from None
    arguments = facts["ctx_attribs"]["args_type_"]["content"]["elements_"]
    return Spirv(shaders, [argument["offset"] for argument in arguments])


def _read_shader(folder: Path, task: dict[str, Any]) -> Shader:
    bindings = []
    for binding in task["buffer_binds"]:
        kind, (argument,) = binding["buffer"]["type"], binding["buffer"]["root_id"]
        bindings.append((binding["binding"], argument if kind == _ARRAY else _HOLDS[kind]))
    blocks = -(-task["advisory_total_num_threads"] // task["advisory_num_threads_per_group"])
    code = (folder / f"{task['name']}.spv").read_bytes()
    return Shader(mend(code), blocks, tuple(sorted(bindings)))
