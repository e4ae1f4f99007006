"""Keeps the PTX that Taichi generates for a kernel, which its own cache does not.

That cache holds LLVM IR, and turning it into PTX is most of a warm start on CUDA.
"""

import contextlib
import ctypes
import gzip
import json
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rlx_splat.kernels.language import setting, ti

_MOST_FILES = 4000  # of about 20 kB
_CLONE_FS = 0x200


class Ptx(NamedTuple):
    text: str
    tasks: list[list[Any]]  # name, blocks and threads of each top-level loop, in order
    argument_bytes: int


def read_ptx(path: Path) -> Ptx | None:
    """None if it is absent or damaged."""
    try:
        ptx = Ptx(*json.loads(gzip.decompress(path.read_bytes())))
    except (OSError, EOFError, zlib.error, ValueError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return ptx


def write_ptx(path: Path, ptx: Ptx) -> None:
    """If the folder allows it. The files that have gone unused for longest make room."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        # To a reader, a file that is still being written is damaged.
        path.write_bytes(gzip.compress(json.dumps(ptx).encode(), compresslevel=1, mtime=0))
        files = list(path.parent.iterdir())
        if len(files) > _MOST_FILES:
            for old in sorted(files, key=os.path.getmtime)[: len(files) // 4]:
                old.unlink()


def run_inside(folder: str, work: Callable[[], None]) -> bool:
    """Run `work` with `folder` as its working directory, and leave every other thread's alone.

    False, with nothing done, where the system will not give a thread a directory of its own.
    """

    def run() -> bool:
        if sys.platform != "linux" or ctypes.CDLL(None).unshare(_CLONE_FS):
            return False
        os.chdir(folder)
        work()
        return True

    with ThreadPoolExecutor(1) as thread:
        try:
            outcome = thread.submit(run)
        except RuntimeError:  # the interpreter is ending
            return False
        return outcome.result()


def launch_and_capture(program: Any, source: Any, first_launch: Callable[[], None]) -> Ptx | None:
    """Make a kernel's first launch, which is when Taichi can print its PTX.

    None if that cannot be had, or if the kernel could not run without Taichi.
    """

    def printing() -> None:
        with setting("print_kernel_asm", True):
            first_launch()

    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
        except OSError:
            folder = ""
        if not (folder and run_inside(folder, printing)):
            first_launch()
            return None
        try:
            return _collect(program, source, Path(folder))
        except (OSError, RuntimeError, ValueError):  # as on a full disk
            return None


def _collect(program: Any, source: Any, folder: Path) -> Ptx | None:
    (printed,) = folder.glob("*.ptx")
    text, end, _ = printed.read_text().partition("\0")  # a file that was cut short has no end
    module = program.make_aot_module_builder(ti.cuda, [])
    module.add("kernel", source)
    module.dump(str(folder), "")
    facts = (folder / "metadata.json").read_text()  # as a whole, it is not valid JSON
    ((listed, size),) = re.findall(r'"tasks": (\[.*?\]).*"args_size": (\d+)', facts, re.DOTALL)
    tasks = json.loads(listed)
    llvm = (folder / "kernel.ll").read_text()
    uses_of_runtime = len(re.findall(r"getelementptr inbounds %struct\.LLVMRuntime", llvm))
    # Random numbers, assertions and fields need more of Taichi's runtime than its temporaries.
    if uses_of_runtime > ("@get_temporary_pointer" in llvm):
        return None
    if not end or any(task["dynamic_shared_array_bytes"] for task in tasks):
        return None
    launches = [[task[key] for key in ("name", "grid_dim", "block_dim")] for task in tasks]
    return Ptx(text, launches, int(size))
