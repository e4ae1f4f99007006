"""`rlx-splat info`."""

import json
from typing import Annotated, Any

import numpy as np
import typer

from rlx_splat.cli.console import print_table
from rlx_splat.cli.options import SceneArgument
from rlx_splat.cli.sources import open_scene
from rlx_splat.io.packing import typical_size
from rlx_splat.io.scene_files import unused_data


def info(
    source: SceneArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a scene."""
    scene, case = open_scene(source)
    facts: dict[str, Any] = {
        "splats": len(scene),
        "sh_degree": scene.sh_degree,
        "antialiased": scene.antialiased,
    }
    if len(scene):
        facts["min"] = (scene.origin + scene.positions.min(axis=0)).tolist()
        facts["max"] = (scene.origin + scene.positions.max(axis=0)).tolist()
        facts["median_size"] = typical_size(scene)
        facts["median_opacity"] = float(np.median(scene.opacities))
    if case is None and (unused := unused_data(source)):
        facts["unused_data"] = unused
    if as_json:
        print(json.dumps(facts))
    else:
        digits = 10 if scene.origin.any() else 4
        print_table([(key.replace("_", " "), _shown(fact, digits)) for key, fact in facts.items()])


def _shown(fact: object, digits: int) -> str:
    if isinstance(fact, list):
        return " ".join(_shown(each, digits) for each in fact)
    if isinstance(fact, bool):
        return "yes" if fact else "no"
    if isinstance(fact, float):
        return f"{fact:.{digits}g}"
    return f"{fact:,}" if isinstance(fact, int) else str(fact)
