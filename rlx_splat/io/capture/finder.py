"""Finding the files that a capture lists, after it has moved between machines and tools."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

# In order of preference, for a name that is listed without its suffix.
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".ppm", ".pgm")
# Full-size photos first. Data sets often ship only the reduced copies.
PHOTO_FOLDERS = ("images", "images_2", "images_4", "images_8")


def name_parts(name: str) -> tuple[str, ...]:
    """The folders and file of a listed name, whichever slash it uses."""
    return PurePosixPath(name.replace("\\", "/")).parts


def _fold(name: str) -> str:
    # Outside a UTF-8 locale, the bytes of a file's name arrive escaped.
    text = name.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")
    return unicodedata.normalize("NFC", text).casefold()


class Finder:
    """Looks up names whatever their case, Unicode form or slashes. Lists each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def file(self, folder: Path, name: str) -> Path | None:
        """The file that `name` means, relative to `folder`."""
        return self._first(folder, name_parts(name), name, ("",))

    def image(self, folder: Path, name: str) -> Path | None:
        """Like `file`, but the name may lack its suffix, or the image be in another format."""
        parts = name_parts(name)
        found = self._first(folder, parts, name, ("", *IMAGE_SUFFIXES))
        if found is None and parts:
            stem, dot, suffix = parts[-1].rpartition(".")
            if dot and suffix.isalpha():
                return self._first(folder, (*parts[:-1], stem), name, IMAGE_SUFFIXES)
        return found

    def mask(self, root: Path, name: str) -> Path | None:
        """The mask for the photo `name` in the capture's masks folder, such as masks/a.jpg.png."""
        for folder in PHOTO_FOLDERS:
            masks = root / folder.replace("images", "masks")
            if masks.is_dir():
                return self.image(masks, name)
        return None

    def _first(
        self, folder: Path, parts: tuple[str, ...], name: str, suffixes: Iterable[str]
    ) -> Path | None:
        # An absolute path may be another machine's: then its tail is tried under `folder`.
        starts = range(len(parts) if PureWindowsPath(name).anchor else min(1, len(parts)))
        for start in starts:
            parent: Path | None = folder
            for part in parts[start:-1]:
                parent = parent and self._child(parent, part)
            for suffix in suffixes:
                found = parent and self._child(parent, parts[-1] + suffix)
                if found and found.is_file():
                    return found
        return None

    def _child(self, folder: Path, name: str) -> Path | None:
        try:
            if (folder / name).exists():
                return folder / name
            if folder not in self._listings:
                self._listings[folder] = {_fold(p.name): p for p in sorted(folder.iterdir())}
            return self._listings[folder].get(_fold(name))
        except (OSError, ValueError):
            return None
