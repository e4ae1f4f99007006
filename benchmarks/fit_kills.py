"""Kills a fit at random moments, resumes it each time, and compares it with an unbroken one.

python benchmarks/fit_kills.py DATA/captures/bottle --device cpu --downscale 8 --steps 1500

The other options go to `rlx-splat fit`. A third of the kills fall in the command's start-up.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rlx_splat.fit.checkpoint import read_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    args, options = parser.parse_known_args()
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as work:
        whole, broken = Path(work, "whole"), Path(work, "broken")
        fit = [sys.executable, "-m", "rlx_splat", "fit", *options, "--resume", "-o"]
        subprocess.run([*fit, whole], check=True, capture_output=True)
        expected = json.loads((whole / "metrics.json").read_text())
        start_up = expected["total_seconds"] - expected["fit_seconds"]

        command = [*fit, broken, "--checkpoint-seconds", "0.05"]
        for kill in range(args.kills):
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
                if kill % 3:
                    next(line for line in child.stderr if line.startswith("training"))
                    time.sleep(rng.uniform(0, 1.5 * expected["fit_seconds"] / args.kills))
                else:
                    time.sleep(rng.uniform(0, start_up))
                assert child.poll() is None, child.stderr.read()
                child.kill()
            path = broken / "checkpoint.rlx"
            state = read_checkpoint(path)[1] if path.exists() else None
            torn = " while saving" if any(broken.glob(".*.partial")) else ""
            print(f"kill {kill + 1}{torn}: step {state.step if state else 0} is kept", flush=True)
        subprocess.run(command, check=True, capture_output=True)

        found = json.loads((broken / "metrics.json").read_text())
        same = (whole / "scene.ply").read_bytes() == (broken / "scene.ply").read_bytes()
        print(f"unbroken {expected['psnr']:.3f} dB, killed {found['psnr']:.3f} dB")
        print("the scenes are", "the same, byte for byte" if same else "not the same")


if __name__ == "__main__":
    main()
