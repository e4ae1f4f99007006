"""The check for Metal finds each thing that Metal would refuse."""

import shutil

import pytest

from rlx_splat.kernels import block
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.language import Floats, Longs, Static, ti
from tests import metal


@ti.kernel
def reverse(values: Floats, size: Static, threads: Static):
    ti.loop_config(block_dim=threads)
    for lane in range(threads):
        staged = block.shared(size, ti.f32)
        staged[lane] = values[lane]
        block.sync()
        values[lane] = staged[threads - 1 - lane]


@ti.kernel
def in_double(values: Floats):
    for i in range(4):
        values[i] = ti.f32(ti.f64(values[i]) / 3)


@ti.kernel
def count_in_64_bits(counts: Longs):
    for i in range(4):
        ti.atomic_add(counts[i // 2], 1)


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
@pytest.mark.skipif(not shutil.which("spirv-cross"), reason="spirv-cross is not installed")
@pytest.mark.parametrize(
    ("kernel", "static", "fault"),
    [
        (reverse, (8192, 1024), ""),
        (reverse, (8193, 64), "32784 bytes of shared memory"),
        (reverse, (2048, 2048), "2048 threads"),
        (in_double, (), "f64"),
        (count_in_64_bits, (), "atomic"),
    ],
    ids=["at the limits", "shared memory", "block size", "float64", "64-bit atomics"],
)
def test_faults(device, kernel, static, fault):
    with use_device(device):
        found = metal.kernel_faults(kernel, (None, *static))
    assert bool(found) == bool(fault), found
    assert fault in "".join(found)


def test_kernels_are_found_in_the_source():
    names = metal.gpu_kernels()
    assert any(name.startswith("splat/") for name in names)
    assert not any("cpu" in name for name in names)
