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
    mapping.num_threads, mapping.random_seed, mapping.min_model_size = threads, 0, 3
    mapping.ba_global_frames_ratio = mapping.ba_global_points_ratio = 1.4
    matchers: list[Any] = [pycolmap.match_sequential] if total > _MOST_FOR_ALL_PAIRS else []
    best = None
    for match in [*matchers, pycolmap.match_exhaustive]:
        _say(f"matching {total} photos")
        match(database, matching)
        _say(f"placing {total} photos")
        models = pycolmap.incremental_mapping(database, photos, Path(work, "models"), mapping)
        best = max(models.values(), key=lambda model: model.num_reg_images(), default=None)
        if best is not None and best.num_reg_images() >= _ENOUGH * total:
            break
    if best is not None:
        Path(work, "sparse", "0").mkdir(parents=True)
        best.write(Path(work, "sparse", "0"))


if __name__ == "__main__":
    recover(**json.load(sys.stdin))
