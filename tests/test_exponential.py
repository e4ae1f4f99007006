import numpy as np
import pytest

from rlx_splat.kernels import exponential
from rlx_splat.kernels.devices import use_device
from rlx_splat.kernels.language import Floats, Nothing, Static, ti


@ti.kernel
def apply(function: Static, values: Floats, count: int) -> Nothing:
    for index in range(count):
        values[index] = function(values[index])


@ti.func
def faint(x):
    return exponential.faint_exp(exponential.lowered(x))


def run(device, function, x):
    with use_device(device) as held:
        values = held.upload(x)
        held.launch(apply, function, values, x.size)
        return values.numpy()


def assert_exact_but_for_rounding(result, x):
    """One rounding of the exponent changes the result by about |x| roundings."""
    error = np.abs(result / np.exp(x.astype(np.float64)) - 1)
    assert (error / (3 + np.abs(x))).max() < 2 * np.finfo(np.float32).eps


@pytest.mark.parametrize(
    ("function", "lift"),
    [(exponential.exp_by_polynomial, 0), (exponential.exp_by_log, exponential.LOG_LIFT)],
)
def test_each_method_over_its_range(device, function, lift):
    x = np.linspace(-85, 85, 200_001, dtype=np.float32)
    assert_exact_but_for_rounding(run(device, function, x), x.astype(np.float64) + lift)


def test_the_devices_own_method(device):
    x = np.linspace(-59.9, 80, 100_001, dtype=np.float32)
    assert_exact_but_for_rounding(run(device, faint, x), x)


def test_nothing_shows_below_the_least_exponent(device):
    x = -np.geomspace(-exponential.LEAST_EXPONENT, 1e30, 10_001).astype(np.float32)
    result = run(device, faint, x)
    assert ((result >= 0) & (result < 1e-26)).all()
