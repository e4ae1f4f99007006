"""The viewer, in headless Chromium against a server on loopback."""

import io
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import rlx_splat as rs
from rlx_splat.channels import render_channel
from rlx_splat.viewer import Viewer
from rlx_splat.viewpoint import Viewpoint
from tests.samples import random_scene

viser = pytest.importorskip("viser")

WIDTH, HEIGHT = 800, 400
CLEAR_OF_PANELS = np.s_[200:]
ORIGIN = np.array([5e6, -3e5, 40])
START = Viewpoint(ORIGIN + np.array([1, -2, -3]), ORIGIN, np.array([0.2, -1, 0]), 50)


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--enable-unsafe-swiftshader"]
        )
        yield browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
        browser.close()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def test_the_browser_shows_our_render(page, tmp_path):
    def error_from(scene, channel, camera):
        size = rs.RenderParams(WIDTH, HEIGHT)
        expected = np.atleast_3d(render_channel(scene, camera, size, (0, 0, 0), "cpu", channel))
        assert expected[CLEAR_OF_PANELS].mean() > 0.05
        screenshot = page.screenshot(path=tmp_path / f"{channel}.png")
        shown = np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB")) / 255
        return np.abs(shown - expected.clip(0, 1))[CLEAR_OF_PANELS].mean()

    scene, requests = random_scene(1000, origin=ORIGIN), []
    page.on("request", lambda request: requests.append(request.url))
    with Viewer(scene, device="cpu", port=0, start=START) as viewer:
        assert not viewer.wants_scene()
        page.goto(viewer.url)
        eventually(lambda: error_from(scene, "color", START.camera()) < 0.01)

        for channel in ("depth", "alpha", "color"):
            page.get_by_label("Show", exact=True).first.click()
            page.get_by_role("option", name=channel).click()
            eventually(lambda: error_from(scene, channel, START.camera()) < 0.01)  # noqa: B023

        eventually(viewer.wants_scene)
        newer = replace(scene, colors=1 - scene.colors)
        viewer.show(newer, "step 100")
        eventually(lambda: error_from(newer, "color", START.camera()) < 0.01)
        assert page.get_by_text("step 100").is_visible()

        page.mouse.move(200, 300)
        page.mouse.down()
        page.mouse.move(300, 300, steps=3)
        page.mouse.up()
        (watcher,) = viewer._watchers.values()

        def dragged():
            return viewer._shown[1].camera(watcher.client.camera)

        eventually(lambda: np.linalg.norm(dragged().position - START.eye) > 1)
        eventually(lambda: error_from(newer, "color", dragged()) < 0.01)
        assert np.linalg.norm(dragged().position - ORIGIN) == pytest.approx(14**0.5, rel=1e-3)
    assert all(url.startswith((viewer.url, "blob:", "data:")) for url in requests), requests


@pytest.mark.parametrize(
    ("host", "origin", "admitted"),
    [
        ("127.0.0.1:{}", "http://127.0.0.1:{}", True),
        ("localhost:9000", "http://localhost:9000", True),  # through a forwarded port
        ("127.0.0.1:{}", "https://other.test", False),
        ("other.test:{}", "http://other.test:{}", False),
    ],
)
def test_other_sites_get_no_pictures(host, origin, admitted):
    import msgspec
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.client import connect

    camera = {
        **{"type": "ViewerCameraMessage", "wxyz": [1, 0, 0, 0], "position": [0, 0, -4]},
        **{"look_at": [0, 0, 0], "up_direction": [0, -1, 0], "fov": 1.0, "near": 0.1, "far": 9.0},
        **{"image_width": 8, "image_height": 8},
    }
    with Viewer(random_scene(), device="cpu", port=0) as viewer:
        port = viewer._server.get_port()
        with connect(
            f"ws://{host.format(port)}",
            sock=socket.create_connection(("127.0.0.1", port)),
            origin=origin.format(port),
            subprotocols=[f"viser-v{viser.__version__}"],
        ) as connection:
            connection.send(msgspec.msgpack.encode(camera))
            if admitted:
                eventually(lambda: any(each.drawn for each in viewer._watchers.values()))
            else:
                with pytest.raises(ConnectionClosed, match="1008"):
                    while True:
                        connection.recv(30)
                assert not viewer._watchers


def test_the_page_cannot_be_published(monkeypatch):
    monkeypatch.setattr(viser._viser, "ViserTunnel", lambda *_: pytest.fail("a tunnel was made"))
    with Viewer(device="cpu", port=0) as viewer:
        assert viewer._server.request_share_url() is None


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
def test_the_command_listens_on_loopback_until_ctrl_c():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-m", "rlx_splat", "view", "parity", "-d", "cpu", "--port", str(port)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            address, _, other_port = process.stdout.readline().rpartition(":")
            assert address == "http://127.0.0.1"
            assert int(other_port) > port
            process.send_signal(signal.SIGINT)
            printed, notes = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, printed) == (0, "")
    assert "Traceback" not in notes


def test_mistakes(cli, monkeypatch):
    assert cli("view", "parity", "--host", "").stderr.startswith("error: cannot listen on ''")
    monkeypatch.setitem(sys.modules, "viser", None)
    assert "pip install 'viser" in cli("view", "parity").stderr
