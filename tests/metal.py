"""A pytest plugin that checks kernels for Metal on a machine without it: `pytest -p tests.metal`.

Whenever a test compiles a kernel on Vulkan, it is compiled again as Taichi would on an Apple GPU:
to SPIR-V with Metal's capabilities, and from there to MSL by SPIRV-Cross. The test fails if that
does, or if the result is past one of Metal's limits. A run of the whole suite also fails if some
GPU kernel was never compiled.
"""

import ast
import math
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

# What Taichi reports for Apple7 (M1) and later. It leaves float atomics off.
CAPABILITIES = [
    f"spirv_version={0x10300}",
    *(f"spirv_has_{name}" for name in ("int8", "int16", "int64", "float16")),
    *(f"spirv_has_subgroup_{name}" for name in ("basic", "vote", "ballot", "arithmetic")),
]
MAX_SHARED_BYTES = 32 << 10
MAX_BUFFERS = 31
MAX_BLOCK_THREADS = 1024

_TRANSLATE = ["spirv-cross", "--msl", "--msl-version", "20300", "--msl-decoration-binding"]
_TYPE_BYTES = {"bool": 1, "char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8}
_OP_EXECUTION_MODE, _LOCAL_SIZE = 16, 17
_KERNELS = Path(__file__).parents[1] / "kernels"


def block_threads(spirv):
    words = struct.unpack(f"<{len(spirv) // 4}I", spirv)
    at = 5
    while not (words[at] & 0xFFFF == _OP_EXECUTION_MODE and words[at + 2] == _LOCAL_SIZE):
        at += words[at] >> 16
    return math.prod(words[at + 3 : at + 6])


def shared_bytes(msl):
    arrays = re.findall(r"^\s*threadgroup u?([a-z]+)(\d?) \w+((?:\[\d+\])*);", msl, re.MULTILINE)
    sizes = (
        _TYPE_BYTES[kind] * int(width or 1) * math.prod(map(int, re.findall(r"\d+", shape)))
        for kind, width, shape in arrays
    )
    return sum(-(-size // 16) * 16 for size in sizes)


def shader_faults(path):
    """Why Metal would refuse this SPIR-V file."""
    translated = subprocess.run([*_TRANSLATE, path], capture_output=True, text=True)
    if translated.returncode:
        return [f"SPIRV-Cross failed: {translated.stderr.strip()}"]
    msl = translated.stdout
    buffers = 1 + max(map(int, re.findall(r"\[\[buffer\((\d+)\)\]\]", msl)), default=0)
    amounts = [
        ("bytes of shared memory", shared_bytes(msl), MAX_SHARED_BYTES),
        ("buffers", buffers, MAX_BUFFERS),
        ("threads in a block", block_threads(path.read_bytes()), MAX_BLOCK_THREADS),
    ]
    faults = [f"{used} {what}, over {limit}" for what, used, limit in amounts if used > limit]
    missing = re.findall(r"\b(?:double|atomic_u?long|atomic_float)\b|unimplemented op \d+", msl)
    return faults + [f"Metal has no {each}" for each in sorted(set(missing))]


def kernel_faults(kernel, args):
    """Why Metal would refuse the variant of `kernel` that these arguments call for."""
    from rlx_splat.kernels import compiler, lanes, launcher
    from rlx_splat.kernels.language import ti
    from rlx_splat.kernels.vulkan import spirv

    apple = {"name": "metal", "team": lanes._WIDEST_TEAM, "software": False, "shuffles": False}
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(lanes.target, **apple):
        try:
            # A new kernel object, as Taichi would answer for the old one from its cache.
            fresh = ti.kernel(kernel._primal.func)._primal
            source = compiler.traced(fresh, launcher.examples_for(kernel, args))
            module = spirv.generate(ti.lang.impl.get_runtime().prog, CAPABILITIES, source)
        except RuntimeError as error:
            return [f"it does not compile: {error}"]
        module.dump(folder, "")
        shaders = sorted(Path(folder).glob("*.spv"))
        return [fault for shader in shaders for fault in shader_faults(shader)]


def gpu_kernels():
    """`file:function` for each kernel in the source, but those named for the CPU or CUDA."""
    return {
        f"{path.relative_to(_KERNELS)}:{node.name}"
        for path in _KERNELS.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and "ti.kernel" in map(ast.unparse, node.decorator_list)
        and {"cpu", "cuda"}.isdisjoint(f"{path.stem}_{node.name}".split("_"))
    }


def _name(kernel):
    function = kernel._primal.func
    path = Path(function.__code__.co_filename).resolve()
    inside = path.is_relative_to(_KERNELS.resolve())
    return f"{path.relative_to(_KERNELS.resolve()) if inside else ''}:{function.__name__}"


class MetalCheck:
    def __init__(self):
        self.seen = set()
        self.unreported = []
        self.checked = []
        self.unchecked = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        from rlx_splat.kernels.language import ti
        from rlx_splat.kernels.launcher import Launcher

        compile_kernel = Launcher._compile

        def compile_and_check(launcher, kernel, args):
            compiled = compile_kernel(launcher, kernel, args)
            variant = kernel, *launcher._signatures[kernel].pick_static(args)
            on_vulkan = ti.lang.impl.current_cfg().arch == ti.vulkan
            if on_vulkan and variant not in self.seen:
                self.seen.add(variant)
                self.unreported.append(_name(kernel))
                faults = kernel_faults(kernel, args)
                if faults:
                    pytest.fail(f"on Metal, {_name(kernel)}: {'; '.join(faults)}", pytrace=False)
            return compiled

        with mock.patch.object(Launcher, "_compile", compile_and_check):
            return (yield)

    def pytest_runtest_makereport(self, item):
        """Reports carry the names from xdist's workers to the process that sums them up."""
        item.user_properties[:] = [each for each in item.user_properties if each[0] != "metal"]
        item.user_properties += [("metal", name) for name in self.unreported]
        self.unreported.clear()

    def pytest_runtest_logreport(self, report):
        self.checked += [name for key, name in report.user_properties if key == "metal"]

    def pytest_sessionfinish(self, session):
        config = session.config
        whole = config.args_source == config.ArgsSource.TESTPATHS and not config.option.keyword
        if whole and not hasattr(config, "workerinput"):
            self.unchecked = sorted(gpu_kernels().difference(self.checked))
            if self.unchecked:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.line(
            f"Metal: checked {len(self.checked)} variants of {len(set(self.checked))} kernels"
        )
        for name in self.unchecked:
            terminalreporter.line(f"FAILED Metal: no test compiled {name} on Vulkan", red=True)


def pytest_configure(config):
    config.pluginmanager.register(MetalCheck())
