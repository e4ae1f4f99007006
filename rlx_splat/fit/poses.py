"""Camera poses for a plain folder of photos, from pycolmap."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from rlx_splat.cores import thread_count
from rlx_splat.errors import RlxError
from rlx_splat.fit.folder import FitFolder
from rlx_splat.fit.progress import FitProgress, OnProgress
from rlx_splat.io.capture import find_poses
from rlx_splat.io.capture.colmap_files import read_images
from rlx_splat.io.capture.finder import IMAGE_SUFFIXES
from rlx_splat.io.capture.photos import camera_of
from rlx_splat.io.files import PathLike, as_path, naming

_FEWEST_PHOTOS = 3
_MOST_THREADS = 8  # each holds about 0.5 GB while it finds features
_LISTING = "photos.json"  # the photos that a model was made from


def posed_capture(path: PathLike, output: FitFolder | None, report: OnProgress) -> Path:
    """`path`, or for photos without poses, a capture of them that is made in the output folder."""
    given = Path(os.path.abspath(as_path(path)))
    with naming(given, "read"):
        if find_poses(given):
            return given
        folder = given / "images" if (given / "images").is_dir() else given
        names = _photo_names(folder)
        listing = json.dumps([[name, (folder / name).stat().st_size] for name in names])
        if len(names) < _FEWEST_PHOTOS:
            raise RlxError(
                "it has no camera poses (a COLMAP model in sparse/0, or a transforms.json), and "
                f"{len(names)} photos to find them from; that takes at least {_FEWEST_PHOTOS} in "
                "JPEG, PNG or TIFF format. Unpack videos and convert HEIC files first"
            )
    if output is None:
        raise RlxError(f"{given} has no camera poses; give an output folder to keep new ones in")
    target = output.poses
    with naming(target, "write"):
        if not target.exists():
            _recover(folder, names, listing, target, report)
        elif not (target / _LISTING).is_file() or (target / _LISTING).read_text() != listing:
            raise RlxError(
                "it holds the poses of other photos; remove it, or fit to another folder"
            )
        _link_photos(folder, names, target / "images")
    placed = len(read_images(target / "sparse" / "0" / "images.bin"))
    news = f"placed {placed} of {len(names)} photos; their COLMAP model is in {target}"
    if placed < 0.8 * len(names):
        warnings.warn(f"{news}. The others overlap too little with these", stacklevel=3)
    else:
        report(FitProgress("reading poses", news=news))
    return target


def _photo_names(folder: Path) -> list[str]:
    """The folder's own photos, or if it has none, those of the folders in it."""
    found: list[str] = []
    for parent, folders, files in os.walk(folder):
        here = FitFolder(parent)
        if parent != str(folder) and (here.metrics.exists() or here.checkpoint.exists()):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "masks", "__MACOSX"))]
        paths = (here.path / name for name in files if not name.startswith("."))
        photos = (p for p in paths if p.suffix.lower() in IMAGE_SUFFIXES and p != here.plot)
        found += [photo.relative_to(folder).as_posix() for photo in photos]
        if found and parent == str(folder):
            break
    return sorted(found)


def _recover(
    folder: Path, names: list[str], listing: str, target: Path, report: OnProgress
) -> None:
    cameras = Counter(camera_of(folder / name) for name in names)
    if importlib.util.find_spec("pycolmap") is None:
        raise RlxError(
            f"{folder} has photos but no camera poses, and finding them needs the photos extra: "
            "pip install pycolmap"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".poses.", target.parent) as work:
        job = {"photos": str(folder), "names": names, "work": work}
        _run(job | {"one_camera": len(cameras) == 1}, Path(work, "colmap.log"), report)
        if not Path(work, "sparse").is_dir():
            raise RlxError(
                f"none of the {len(names)} photos in {folder} could be placed; they must be sharp, "
                "show a still and textured scene from different places, and overlap by over half"
            )
        finished = Path(work, "finished")
        finished.mkdir()
        Path(work, "sparse").rename(finished / "sparse")
        (finished / _LISTING).write_text(listing)
        finished.rename(target)


def _run(job: dict[str, object], log_path: Path, report: OnProgress) -> None:
    command = [sys.executable, "-P", str(Path(__file__).with_name("colmap_job.py"))]
    pipe = subprocess.PIPE
    with (
        open(log_path, "wb") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True) as child,
    ):
        assert child.stdin is not None and child.stdout is not None
        try:
            json.dump(job | {"threads": min(thread_count(), _MOST_THREADS)}, child.stdin)
            child.stdin.close()
            for line in child.stdout:
                report(FitProgress(line.strip()))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        last = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RlxError(f"pycolmap failed with status {child.returncode}: {last}")


def _link_photos(folder: Path, names: list[str], link: Path) -> None:
    """Make the model a whole capture. Where links are not allowed, the photos are copied."""
    if link.is_symlink():
        link.unlink()
    try:
        link.symlink_to(folder, target_is_directory=True)
    except OSError:
        for name in names:
            (link / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, link / name)
