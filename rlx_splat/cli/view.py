"""`rlx-splat view`."""

import contextlib

from rlx_splat.cli.console import note
from rlx_splat.cli.options import (
    BackgroundOption,
    DeviceOption,
    HostOption,
    PortOption,
    SceneArgument,
    UpOption,
)
from rlx_splat.cli.sources import open_scene_to_look_at
from rlx_splat.framing import frame_scene, viewpoint_of


def view(
    source: SceneArgument,
    device: DeviceOption = "auto",
    up: UpOption = None,
    background: BackgroundOption = None,
    host: HostOption = "127.0.0.1",
    port: PortOption = 8080,
) -> None:
    """Orbit a scene in the browser, until Ctrl-C."""
    from rlx_splat.viewer import Viewer

    scene, case = open_scene_to_look_at(source)
    start = None
    if up is not None:
        start = frame_scene(scene, 4 / 3, up=up, for_orbit=True)
    elif case is not None:
        start = viewpoint_of(case.camera, scene, case.params.width, case.params.height)
    viewer = Viewer(
        scene,
        device=device,
        host=host,
        port=port,
        start=start,
        params=case.params if case else None,
        background=background or (case.background if case else (0, 0, 0)),
    )
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print(viewer.url, flush=True)
        note("Open that address. Drag to orbit, right-drag to pan, scroll to zoom; Ctrl-C to stop.")
        viewer.wait()
