"""Finding devices, changing between them, and what importing and rendering leave alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import rlx_splat as rs
from rlx_splat.kernels import devices
from rlx_splat.kernels.devices import DeviceStatus
from rlx_splat.scenes import make_case

RENDER = """
import numpy as np, rlx_splat as rs
scene, view = rs.make_parity_scene(), (rs.parity_camera(), rs.RenderParams(64, 64))
expected = rs.render_reference(scene, *view)
def check(image):
    assert np.abs(np.asarray(image) - expected).max() < 1e-4
"""


def succeeds_silently(process):
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_importing_is_silent_and_loads_nothing_slow(python):
    program = """import sys, rlx_splat, rlx_splat.cli.commands
rlx_splat.cli.commands.make_app()
rlx_splat.available_devices()
slow = {"taichi", "scipy", "torch", "onnx", "viser", "pycolmap", "imageio", "rich"}
assert not slow & set(sys.modules), slow & set(sys.modules)
assert not {"ir", "kernels", "scenes"} & set(sys.modules)"""
    succeeds_silently(python("-c", program))


def test_names_and_modules_load_at_their_first_use(python):
    program = """import sys, rlx_splat as rs
assert "numpy" not in sys.modules
assert rs.scenes.make_case and "render" in dir(rs) and not hasattr(rs, "rendr")
from rlx_splat import *
assert render is rs.render"""
    succeeds_silently(python("-c", program))


def test_rendering_is_silent_and_offline(python, tmp_path):
    """In a new home folder, where Taichi would otherwise look for a newer version of itself."""
    program = f"""import os, sys, threading
def refuse(event, arguments):
    if event.startswith(("socket.connect", "socket.getaddrinfo", "socket.sendto", "urllib")):
        os._exit(3)
sys.addaudithook(refuse)
{RENDER}
check(rs.render(scene, *view))
assert threading.active_count() == 1"""
    succeeds_silently(python("-c", program, HOME=str(tmp_path), TI_ARCH="opengl"))


@pytest.mark.parametrize("device", ["vulkan", "cuda", "metal"], indirect=True)
def test_arrays_outlive_a_change_of_device(python, device):
    program = f"""{RENDER}
held = rs.to_device(scene, "{device}")
image = rs.render(held, *view, on_device=True)
unused = rs.to_device(scene, "{device}")
check(rs.render(scene, *view, device="cpu"))
check(image)
del unused
check(rs.render(held, *view, device="cpu"))
from_cpu = rs.to_device(scene, "cpu")
check(rs.render(held, *view))
check(rs.render(from_cpu, *view, device="{device}"))
np.testing.assert_array_equal(held.to_host().positions, scene.positions)"""
    succeeds_silently(python("-c", program))


def test_other_code_may_restart_taichi(python, device):
    program = f"""{RENDER}
held = rs.to_device(scene, "{device}")
import taichi
taichi.reset()
try:
    np.testing.assert_array_equal(held.to_host().positions, scene.positions)
except rs.RlxError as error:
    assert "restarted Taichi" in str(error)
check(rs.render(scene, *view, device="{device}"))"""
    succeeds_silently(python("-c", program))


def test_other_taichi_code_works_beside_ours(python, tmp_path):
    (tmp_path / "theirs.py").write_text(f"""{RENDER}
check(rs.render(scene, *view, device="cpu"))
import taichi as ti

@ti.kernel
def double(x: int) -> int:
    return 2 * x

@ti.data_oriented
class Adder:
    amount = 3

    @ti.func
    def added(self, x):
        return x + self.amount

    @ti.kernel
    def add(self, x: int) -> int:
        return self.added(x)

assert (double(4), Adder().add(4)) == (8, 7)
check(rs.render(scene, *view, device="cpu"))""")
    succeeds_silently(python("theirs.py"))


def test_the_first_render_may_be_on_a_thread_that_then_ends(python, device):
    program = f"""{RENDER}
from concurrent.futures import ThreadPoolExecutor
for _ in range(2):
    with ThreadPoolExecutor(1) as pool:
        check(pool.submit(rs.render, scene, *view, device="{device}").result())
check(rs.render(scene, *view, device="{device}"))"""
    succeeds_silently(python("-c", program))


def test_threads_get_their_own_results(device):
    cases = [make_case(name) for name in ("sh3", "odd_size", "empty_view", "subpixel")]

    def picture_and_gradient(case):
        arguments = case.scene, case.camera, replace(case.params, footprint="ewa")
        image = rs.render(*arguments, device=device)
        return image, rs.render_backward(*arguments, image, device=device).positions

    alone = list(map(picture_and_gradient, cases))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(picture_and_gradient, cases * 4))
    for (image, gradient), (wanted, wanted_gradient) in zip(together, alone * 4, strict=True):
        np.testing.assert_array_equal(image, wanted)
        assert np.linalg.norm(gradient - wanted_gradient) <= 1e-4 * np.linalg.norm(wanted_gradient)


@pytest.mark.parametrize("name", ["cuda", "metal", "vulkan", "tpu", "cuda:0", "", None])
def test_a_missing_device_is_an_error(name):
    if name in rs.available_devices():
        pytest.skip(f"{name} is present")
    case = make_case("parity")
    with pytest.raises(rs.RlxError, match=f"device.*{name}"):
        rs.render(case.scene, case.camera, case.params, device=name)


def test_a_machine_without_a_vulkan_driver(python):
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], "none.json")
    process = python("-m", "rlx_splat", "render", "parity", "-o", "a.png", "-d", "vulkan", **hidden)
    assert process.returncode == 1
    assert process.stderr.startswith("error: device vulkan is not available: no Vulkan")


@pytest.mark.parametrize(
    ("present", "software", "broken", "expected"),
    [
        ("cuda vulkan", False, "", "cuda"),
        ("cuda vulkan", False, "cuda", "vulkan"),
        ("metal vulkan", False, "", "metal"),
        ("vulkan", True, "", "cpu"),
        ("", False, "", "cpu"),
    ],
)
def test_auto_takes_the_fastest_that_works(monkeypatch, present, software, broken, expected):
    def probe(name):
        return DeviceStatus(name, name in f"{present} cpu", "", software and name == "vulkan")

    def start(name):
        if name == broken or not probe(name).available:
            raise rs.RlxError(name)
        return nullcontext()

    monkeypatch.setattr(devices, "probe_device", probe)
    monkeypatch.setattr(devices, "use_device", start)
    assert devices._fastest_working.__wrapped__() == expected
    assert devices.available_devices()[0] == (broken or expected)
