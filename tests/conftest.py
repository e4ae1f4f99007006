"""Fixtures for all tests: the devices to run on, and the optional folder of outside data."""

import os
from pathlib import Path

import pytest

DEVICES = ("cpu", "vulkan", "cuda", "metal")


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    """Each device's name in turn. Those listed in RLX_SPLAT_REQUIRE_DEVICES must be present."""
    from rlx_splat.kernels.devices import available_devices

    if request.param not in available_devices():
        if request.param in os.environ.get("RLX_SPLAT_REQUIRE_DEVICES", "").split(","):
            pytest.fail(f"{request.param} is required, but absent")
        pytest.skip(f"{request.param} is absent")
    return request.param


@pytest.fixture(scope="session")
def test_data():
    """The folder of other people's scenes, captures and expected output."""
    if "RLX_SPLAT_TEST_DATA" not in os.environ:
        pytest.skip("RLX_SPLAT_TEST_DATA is not set")
    return Path(os.environ["RLX_SPLAT_TEST_DATA"])
