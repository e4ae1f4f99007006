"""Times a render through each way of asking Python for one.

python benchmarks/interfaces.py SCENE.ply --device cuda
"""

import argparse

from render import milliseconds

import rlx_splat as rs
from rlx_splat.kernels.devices import use_device
from rlx_splat.scene import SCENE_ARRAYS


def in_process(scene: rs.GaussianScene, name: str) -> None:
    cameras, params = rs.frame_scene(scene).orbit(3), rs.RenderParams(1920, 1080)
    resident = rs.to_device(scene, name)
    feeds = dict(zip(SCENE_ARRAYS, resident.arrays(), strict=True))
    metas = [{"meta": rs.render_meta(camera, params)} for camera in cameras]
    g = rs.Graph("render")
    inputs = [g.input(key, array.shape) for key, array in (feeds | metas[0]).items()]
    g.set_outputs([g.gaussian_splat_render(*inputs, params)])
    graph = rs.Session(name).compile(g)
    calls = {
        "resident to resident": lambda k: rs.render(resident, cameras[k], params, on_device=True),
        "the same, as a graph": lambda k: graph.run(feeds | metas[k], on_device=True),
        "resident to NumPy": lambda k: rs.render(resident, cameras[k], params),
        "NumPy to NumPy": lambda k: rs.render(scene, cameras[k], params, device=name),
    }
    with use_device(name) as device:
        for label, call in calls.items():
            print(f"{label:22}{milliseconds(call, device.synchronize):9.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scene")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    in_process(rs.load_scene(options.scene), options.device)


if __name__ == "__main__":
    main()
