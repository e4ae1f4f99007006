"""The path from Taichi's SPIR-V to the Vulkan driver, and the one through Taichi's own runtime."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from rlx_splat.errors import RlxError
from rlx_splat.kernels import pinned
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.language import Ints, Nothing, ti
from rlx_splat.kernels.launcher import Launcher
from rlx_splat.kernels.shader_memory import ShaderMemory
from rlx_splat.kernels.vulkan import memory, queue
from rlx_splat.kernels.vulkan.adapter import DEVICE_LOCAL
from rlx_splat.kernels.vulkan.heap import Heap

pytestmark = pytest.mark.parametrize("device", ["vulkan"], indirect=True)

LAYER = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")
WORK = """
import numpy as np, rlx_splat as rs
from rlx_splat.cli import main
assert main("parity --device vulkan --scene odd_size --op matmul".split()) == 0
large = np.arange(100_000, dtype=np.float32)
from rlx_splat.kernels.devices import use_device
with use_device("vulkan") as device:
    held = device.upload(large)
    print(type(device.memory).__name__)
rs.render(rs.make_parity_scene(), rs.parity_camera(), rs.RenderParams(8, 8), device="cpu")
np.testing.assert_array_equal(held.numpy(), large)
"""


@ti.kernel
def append_digit(values: Ints, digit: int, modulus: ti.i64) -> Nothing:
    for index in range(4):
        values[index] = ti.cast((ti.cast(values[index], ti.i64) * 10 + digit) % modulus, ti.i32)


def test_taichis_runtime_serves_where_ours_cannot(device, python):
    """Metal always goes this way."""
    process = python("-c", WORK, RLX_SPLAT_TAICHI_VULKAN="1")
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines()[-1] == "ShaderMemory"


@pytest.mark.skipif(not LAYER.exists(), reason="the Vulkan validation layer is not installed")
def test_the_validation_layer_finds_nothing(device, python):
    """It checks each call, each shader, and the barriers between commands."""
    process = python(
        *("-c", WORK),
        VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation",
        VK_LAYER_ENABLES="VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT",
        VK_LOADER_DEBUG="layer",
    )
    assert process.returncode == 0, process.stderr
    assert 'Insert instance layer "VK_LAYER_KHRONOS_validation"' in process.stderr
    assert "VulkanMemory" in process.stdout
    assert "Validation" not in process.stdout


def test_launches_run_in_order_with_their_own_arguments(device):
    modulus, expected = 1_000_003, np.arange(4)
    with use_device(device) as held:
        values = held.upload(expected.astype(np.int32))
        for step in range(5 * queue.DEPTH):
            held.launch(append_digit, values, step % 7, modulus)
            expected = (expected * 10 + step % 7) % modulus
        np.testing.assert_array_equal(values.numpy(), expected)


@pytest.mark.parametrize("most_pinned", [0, 1 << 30])
@pytest.mark.parametrize("size", [0, 1, 7, 65_536, 65_537, 300_001])
def test_bytes_come_back(device, monkeypatch, size, most_pinned):
    monkeypatch.setattr(memory, "_PIECE", 100_000)
    monkeypatch.setattr(pinned, "_MOST_PINNED", most_pinned)
    data = np.random.default_rng(size).integers(0, 256, (2, size), np.uint8)
    with use_device(device) as held:
        results = [array.numpy() for array in map(held.upload, data)]
    np.testing.assert_array_equal(results, data)


@pytest.mark.parametrize("size", [0, 7, 16, 17, 300_001])
def test_bytes_come_back_through_taichis_runtime(device, size):
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    with use_device(device):
        theirs = ShaderMemory(device, Launcher())
        block = theirs.take(size)
        theirs.write(block.handle, data)
        np.testing.assert_array_equal(theirs.read(block.handle, size), data)


def test_a_full_device_is_a_clear_error(device, monkeypatch):
    with use_device(device) as held:
        kept = held.upload(np.arange(5))
        with monkeypatch.context() as patch:
            patch.setattr(held.memory.queue.calls, "AllocateMemory", lambda *arguments: -2)
            with pytest.raises(RlxError, match="out of memory on vulkan: 1,024 MiB more"):
                held.empty((1 << 28,))
        assert kept.numpy().tolist() == [0, 1, 2, 3, 4]


def test_a_heap_never_overlaps_and_gives_all_back(device):
    rng, live = np.random.default_rng(0), []
    with use_device(device):
        heap = Heap(memory.vulkan_memory().queue, 0, DEVICE_LOCAL)
        for _ in range(600):
            if live and rng.random() < 0.4:
                heap.free(live.pop(rng.integers(len(live))))
            else:
                live.append(heap.allocate(256 * int(2 ** rng.uniform(0, 14.3))))
            spans = sorted((id(r.slab), r.offset, r.offset + r.size, r.slab.size) for r in live)
            assert all(end <= size for _, _, end, size in spans)
            assert all(a[0] != b[0] or a[2] <= b[1] for a, b in itertools.pairwise(spans))
        assert len({region.slab for region in live}) < len(live) / 4
        for region in live:
            heap.free(region)
    assert not heap._shared
