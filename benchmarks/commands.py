"""Times each command as a whole process, on a scene and on a million random splats.

python benchmarks/commands.py SCENE.ply --device cuda
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from files import random_scene

import rlx_splat as rs

LARGE = 1_000_000
RENDER = "render SCENE -o out.png"
COMMANDS = [
    "--help",
    "devices",
    "info SCENE",
    "convert SCENE out.compressed.ply --overwrite",
    "convert SCENE out.spz --overwrite",
    RENDER,
    "render SCENE -o out --orbit 60",
    "render SCENE -o out.gif --orbit 60",
    *["render SCENE -o out.mp4 --orbit 60"] * bool(find_spec("imageio_ffmpeg")),
]


def seconds(arguments: list[str], folder: str) -> float:
    """For one run, with its kernel caches in `folder`."""
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "rlx_splat", *arguments],
        env=os.environ | {"TI_OFFLINE_CACHE_FILE_PATH": folder, "CUDA_CACHE_PATH": folder},
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scene", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3, help="the best of these is reported")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scenes = options.scene, Path(folder, "large.ply")
        rs.save_scene(random_scene(LARGE), scenes[1])

        def run(command: str, scene: Path) -> float:
            words = command.split() + ["--device", options.device] * command.startswith("render")
            words = [str(Path(folder, word)) if word.startswith("out") else word for word in words]
            return seconds([str(scene) if word == "SCENE" else word for word in words], folder)

        cold, _ = (run(RENDER, scene) for scene in scenes)
        print(f"| `rlx-splat` | {options.scene.name} | {LARGE:,} splats |\n|---|---:|---:|")
        print(f"| `{RENDER}`, with a cold cache | {cold:.2f} |")
        for command in COMMANDS:
            times = [
                min(run(command, scene) for _ in range(options.repeats))
                for scene in scenes[: 1 + ("SCENE" in command)]
            ]
            print(f"| `{command}` | {' | '.join(f'{each:.2f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    main()
