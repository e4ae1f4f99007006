"""The viewer: one thread that draws whatever each browser is looking at."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlx_splat.capture import View
from rlx_splat.channels import render_channel
from rlx_splat.checks import finite_array
from rlx_splat.errors import RlxError
from rlx_splat.framing import frame_scene, viewpoint_among
from rlx_splat.io.images import to_bytes
from rlx_splat.kernels.devices import resolve_device
from rlx_splat.params import RenderParams
from rlx_splat.rendering import DeviceScene, to_device
from rlx_splat.scene import GaussianScene, host_scene
from rlx_splat.viewer.server import address_of, admit, start_server, stop_server
from rlx_splat.viewer.stage import Stage
from rlx_splat.viewpoint import Viewpoint

_MOST_PIXELS = 2560 * 1440
_MOVING_SECONDS = 0.04  # a frame's budget while the camera moves
_SETTLING_SECONDS = 0.2  # how long it stands still before the full picture is drawn
_SHRINK_FACTORS = (1, 1.5, 2, 3, 4, 6)
_SECONDS_BETWEEN_SCENES = 0.5
_SHARE_OF_THE_DEVICE = 0.1  # of its time, for drawing a scene that it is also training


@dataclass
class _Watcher:
    """One browser tab."""

    client: Any
    channel: Any
    status: Any
    drawn_from: float = 0.0  # the time of the camera in its last picture
    drawn: object = None  # what else that picture showed
    sharp: bool = False
    shrink: int = 0  # an index into _SHRINK_FACTORS


class Viewer:
    """Serves a scene at `url` until it is closed. `show` replaces the scene.

    host: loopback by default. Anyone who can reach another address can see the scene.
    port: the first to try; 0 takes any that is free.
    start: where the view starts. By default, it frames the first scene shown.
    """

    def __init__(
        self,
        scene: GaussianScene | DeviceScene | None = None,
        *,
        device: str = "auto",
        host: str = "127.0.0.1",
        port: int = 8080,
        start: Viewpoint | None = None,
        params: RenderParams | None = None,
        background: ArrayLike = (0, 0, 0),
    ) -> None:
        self._device = resolve_device(device)
        self._params = params or RenderParams()
        self._background = finite_array("background", background, (3,))
        self._start = start
        self._shown: tuple[DeviceScene, Stage, str] | None = None
        self._shown_at, self._drawing_seconds = -math.inf, 0.0
        self._watchers: dict[int, _Watcher] = {}
        self._changed, self._closed = threading.Event(), threading.Event()
        self._server = start_server(host, port)
        self.url = address_of(self._server)
        self._thread = threading.Thread(target=self._serve, name="viewer", daemon=True)
        self._thread.start()
        try:
            if scene is not None:
                self.show(scene)
        except BaseException:
            self.close()
            raise
        self._server.on_client_connect(self._welcome)
        self._server.on_client_disconnect(lambda client: self._watchers.pop(client.client_id, None))

    def __enter__(self) -> "Viewer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def show(
        self,
        scene: GaussianScene | DeviceScene,
        status: str = "",
        cameras: Sequence[View] | None = None,
    ) -> None:
        """Draw this scene from now on. A DeviceScene is not copied, so it must not change.

        If this is the first scene and a capture's `cameras` are given, the view starts at one.
        """
        held = scene if isinstance(scene, DeviceScene) else to_device(scene, self._device)
        if self._shown is None:
            stage = Stage(self._starting_view(scene, cameras))
            stage.place(self._server.initial_camera)
            for watcher in list(self._watchers.values()):
                stage.place(watcher.client.camera)
        else:
            stage = self._shown[1]
        self._shown, self._shown_at = (held, stage, status), time.monotonic()
        self._changed.set()

    def wants_scene(self) -> bool:
        """For a scene that keeps changing: whether someone is watching, and due a newer one."""
        pause = max(_SECONDS_BETWEEN_SCENES, self._drawing_seconds / _SHARE_OF_THE_DEVICE)
        return bool(self._watchers) and time.monotonic() > self._shown_at + pause

    def wait(self) -> None:
        """Block until Ctrl-C, or until another thread closes the viewer."""
        while not self._closed.wait(0.5):
            pass

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._changed.set()
            self._thread.join()
            stop_server(self._server)

    def _starting_view(
        self, scene: GaussianScene | DeviceScene, cameras: Sequence[View] | None
    ) -> Viewpoint:
        if self._start is not None:
            return self._start
        on_host = host_scene(scene)
        if cameras:
            return viewpoint_among(cameras, on_host)
        return frame_scene(on_host, 4 / 3, for_orbit=True)

    def _welcome(self, client: Any) -> None:
        if not admit(self._server, client.client_id):
            return
        channel = client.gui.add_dropdown("Show", ("color", "depth", "alpha"))
        status = client.gui.add_markdown("Waiting for the first picture")
        channel.on_update(lambda _: self._changed.set())
        client.camera.on_update(lambda _: self._changed.set())
        self._watchers[client.client_id] = _Watcher(client, channel, status)
        self._changed.set()

    def _serve(self) -> None:
        while not self._closed.is_set():
            self._changed.wait(_SETTLING_SECONDS)
            self._changed.clear()
            for watcher in list(self._watchers.values()):
                try:
                    self._refresh(watcher)
                except RlxError as error:
                    watcher.status.content = f"Cannot draw this view: `{error}`"

    def _refresh(self, watcher: _Watcher) -> None:
        """Draw again if anything changed: quickly while the camera moves, then in full."""
        shown, controls = self._shown, watcher.client.camera
        if shown is None:
            return
        wanted, moved_at = (self._shown_at, watcher.channel.value), controls.update_timestamp
        settled = time.time() - moved_at > _SETTLING_SECONDS
        if (watcher.drawn, watcher.drawn_from) == (wanted, moved_at) and watcher.sharp >= settled:
            return
        factor = 1 if settled else _SHRINK_FACTORS[watcher.shrink]
        watcher.drawn, watcher.drawn_from, watcher.sharp = wanted, moved_at, factor == 1

        scene, stage, status = shown
        params = replace(self._params, **_size(controls, factor))
        started = time.perf_counter()
        picture = render_channel(
            scene, stage.camera(controls), params, self._background, self._device, wanted[1]
        )
        self._drawing_seconds = drawing = time.perf_counter() - started
        pixels = to_bytes(picture)
        watcher.client.scene.set_background_image(
            pixels if pixels.ndim == 3 else np.dstack([pixels] * 3),
            "jpeg",
            jpeg_quality=95 if watcher.sharp else 75,
        )
        facts = f"{params.width}x{params.height}, {1000 * drawing:.0f} ms on {self._device}"
        watcher.status.content = "  \n".join([f"{len(scene):,} splats", facts, status])
        if not settled:
            seconds = time.perf_counter() - started
            step = (seconds > _MOVING_SECONDS) - (seconds < _MOVING_SECONDS / 3)
            watcher.shrink = min(max(watcher.shrink + step, 0), len(_SHRINK_FACTORS) - 1)


def _size(controls: Any, factor: float) -> dict[str, Any]:
    width, height = controls.image_width, controls.image_height
    factor *= max(1, math.sqrt(width * height / _MOST_PIXELS))
    return {"width": max(1, round(width / factor)), "height": max(1, round(height / factor))}
