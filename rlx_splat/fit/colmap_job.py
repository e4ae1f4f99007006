"""Runs pycolmap, as a script in a process of its own: beside Pillow, it can abort the process.

It reads its job as JSON from stdin, and prints a line for each stage.
"""

import json
import sys
from pathlib import Path
from typing import Any

_LONGEST_SIDE = 1600
_MOST_FOR_ALL_PAIRS = 120  # beyond this, photos are first matched with those near in name order
_ENOUGH = 0.9  # of the photos
# COLMAP starts from two photos that are far apart sideways. A walk along a street has few such
# pairs, and a poor one leaves most photos unplaced. So further tries take closer pairs.
_RETRIES, _LEAST_DEGREES = 2, 4.0


def _say(stage: str) -> None:
    print(stage, flush=True)


def recover(photos: str, names: list[str], work: str, one_camera: bool, threads: int) -> None:
    """Write the model that places the most photos to `work`/sparse/0, if there is any."""
    import pycolmap

    database, total = Path(work, "features.db"), len(names)
    _say(f"finding features in {total} photos")
    extraction = pycolmap.FeatureExtractionOptions()
    extraction.max_image_size, extraction.num_threads = _LONGEST_SIDE, threads
    mode = pycolmap.CameraMode.SINGLE if one_camera else pycolmap.CameraMode.AUTO
    pycolmap.extract_features(database, photos, names, mode, extraction_options=extraction)

    matching = pycolmap.FeatureMatchingOptions()
    matching.num_threads = threads
    mapping = pycolmap.IncrementalPipelineOptions()
    mapping.num_threads, mapping.min_model_size = threads, 3
    mapping.ba_global_frames_ratio = mapping.ba_global_points_ratio = 1.4
    matchers: list[Any] = [pycolmap.match_sequential] if total > _MOST_FOR_ALL_PAIRS else []
    matchers.append(pycolmap.match_exhaustive)
    best, placed = None, 0
    for attempt in range(len(matchers) + _RETRIES):
        is_retry = attempt >= len(matchers)
        if not is_retry:
            _say(f"matching {total} photos")
            matchers[attempt](database, matching)
            _say(f"placing {total} photos")
        else:
            _say(f"placed {placed} of {total} photos; trying another start")
            mapping.mapper.init_max_forward_motion = 1.0
            mapping.mapper.init_min_tri_angle = _LEAST_DEGREES
        mapping.random_seed, before = attempt, placed
        models = pycolmap.incremental_mapping(database, photos, Path(work, "models"), mapping)
        for model in models.values():
            if model.num_reg_images() > placed:
                best, placed = model, model.num_reg_images()
        rest_are_strays = is_retry and placed == before and placed > total / 2
        if placed >= _ENOUGH * total or rest_are_strays:
            break
    if best is not None:
        Path(work, "sparse", "0").mkdir(parents=True)
        best.write(Path(work, "sparse", "0"))


if __name__ == "__main__":
    recover(**json.load(sys.stdin))
