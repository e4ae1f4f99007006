"""The GPU's sort and scan, at awkward lengths and spreads of keys."""

import numpy as np
import pytest

from rlx_splat.kernels import block, sort
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.language import Ints, Longs, ti


@ti.kernel
def _sort(keys: Longs, out: Ints, start: int, count: int, parts: int):
    ti.loop_config(block_dim=sort.BLOCK)
    for thread in range(32 * sort.BLOCK):
        part = thread // sort.BLOCK
        if part < parts:
            sort.sort_part(keys, out, start, count, count, part, parts, thread % sort.BLOCK)


@ti.kernel
def _scan(values: Ints, out: Ints):
    ti.loop_config(block_dim=256)
    for lane in range(256):
        scratch = block.shared(block.scan_size(256), ti.i32)
        out[lane], out[256 + lane] = block.exclusive_sum(values[lane], lane, 256, scratch)


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("the CPU sorts with NumPy")
    with use_device(device) as held:
        yield held


SPREADS = {
    "even": lambda rng, n: rng.uniform(1, 50, n),
    "equal": lambda rng, n: np.full(n, 3.0),
    "two walls": lambda rng, n: rng.choice([2.0, 900.0], n) + rng.uniform(0, 1e-4, n),
    "any size": lambda rng, n: np.exp(rng.uniform(-60, 60, n)),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(
    ("count", "parts"),
    [(0, 1), (1, 1), (11, 1), (257, 1), (2048, 1), (2049, 2), (2049, 1), (7001, 6), (7001, 2)],
)
def test_sort(gpu, count, parts, spread):
    rng = np.random.default_rng(count)
    depths = SPREADS[spread](rng, count).astype(np.float32)
    keys = depths.view(np.int32).astype(np.int64) << 32 | rng.permutation(count)
    out = gpu.upload(np.full(count + 6, -1, np.int32))
    gpu.launch(_sort, gpu.upload(np.pad(keys, 3)), out, 3, count, parts)
    expected = np.pad(np.sort(keys).astype(np.int32), 3, constant_values=-1)
    np.testing.assert_array_equal(out.numpy(), expected)


def test_scan(gpu):
    values = np.random.default_rng(0).integers(0, 1000, 256, dtype=np.int32)
    out = gpu.empty((2, 256), np.int32)
    gpu.launch(_scan, gpu.upload(values), out)
    below, total = out.numpy()
    np.testing.assert_array_equal(below, np.cumsum(values) - values)
    assert (total == values.sum()).all()
