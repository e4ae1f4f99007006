"""Fixtures for all tests: the devices to run on, and the optional folder of outside data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

DEVICES = ("cpu", "vulkan", "cuda", "metal")
ROOT = Path(__file__).parents[1]
# Processes that tests start use this checkout too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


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
    if not os.environ.get("RLX_SPLAT_TEST_DATA"):
        pytest.skip("RLX_SPLAT_TEST_DATA is not set")
    return Path(os.environ["RLX_SPLAT_TEST_DATA"])


@pytest.fixture
def python(tmp_path):
    """Runs `python ARGUMENTS` in a new process, in an empty folder, on this checkout."""

    def run(*arguments, timeout=300, **environment):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `rlx-splat ARGUMENTS` in this process, in an empty folder."""
    from rlx_splat.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([str(each) for each in arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


def _device_of(item):
    return item.callspec.params.get("device", "") if hasattr(item, "callspec") else ""


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Keep each device's tests together, as changing device compiles the kernels again.

    With `-n 2 --dist loadgroup`, one process takes the GPU's tests and the other the CPU's.
    """
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(_device_of(item) or item.path.stem))
    result = yield
    items.sort(key=lambda item: str(_device_of(item)).removeprefix("cpu"))
    return result
