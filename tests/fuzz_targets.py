"""For each reader: good files to start from, and how to hand it a changed one.

Where a checksum or compression would hide a change, the inner bytes are what is changed.
"""

import contextlib
import gzip
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import zstandard
from PIL import Image

import rlx_splat as rs
from rlx_splat.fit.checkpoint import read_checkpoint, write_checkpoint
from rlx_splat.io.cameras import load_cameras
from tests import test_capture as captures
from tests.samples import ply_bytes, ply_columns, random_scene


class Target(NamedTuple):
    seeds: list[bytes]
    load: Callable[[bytes], object]


def feed(target, data):
    with contextlib.suppress(rs.RlxError):
        target.load(data)


def _through(path, read=rs.load_scene, wrap=bytes):
    def load(data):
        path.write_bytes(wrap(data))
        return read(path)

    return load


def _saved(path, degree):
    rs.save_scene(random_scene(3, degree), path)
    return path.read_bytes()


def ply(folder):
    columns = ply_columns(random_scene(2, 1))
    lists = ["element edge 1", "property list uchar int ends", "property short label"]
    seeds = [ply_bytes(columns, each) for each in ("ascii", "binary_big_endian")]
    seeds += [
        ply_bytes(columns, encoding, before=lists).replace(b"end_header\n", b"end_header\n" + row)
        for encoding, row in (("ascii", b"1 7 9\n"), ("binary_little_endian", b"\1" + bytes(6)))
    ]
    viewpoint = "comment Viewpoint (eye, target, up, vertical degrees): 0 0 4 0 0 0 0 1 0 40"
    return Target([*seeds, ply_bytes(columns, before=[viewpoint])], _through(folder / "a.ply"))


def compressed_ply(folder):
    path = folder / "a.compressed.ply"
    return Target([_saved(path, 0), _saved(path, 1)], _through(path))


def splat(folder):
    return Target([_saved(folder / "a.splat", 0)], _through(folder / "a.splat"))


def spz_contents(folder):
    path = folder / "a.spz"
    seeds = [gzip.decompress(_saved(path, degree)) for degree in (0, 3)]
    return Target(seeds, _through(path, wrap=gzip.compress))


def spz(folder):
    path = folder / "a.spz"
    version_3 = _saved(path, 0)
    rest = io.BytesIO(gzip.decompress(version_3)[16:])
    streams = [rest.read(3 * width) for width in (9, 1, 3, 3, 4)]
    packed = [zstandard.compress(each) for each in streams]
    version_4 = struct.pack("<4sIIBBBBI12x", b"NGSP", 4, 3, 0, 12, 0, 5, 32)
    for small, large in zip(packed, streams, strict=True):
        version_4 += struct.pack("<QQ", len(small), len(large))
    return Target([version_3, version_4 + b"".join(packed)], _through(path))


def _sog_files():
    """Versions 1 and 2 of meta.json, and the textures that both name."""
    textures = {}
    for name, shape, fill in (("a", (2, 2, 4), 0), ("q", (2, 2, 4), 252), ("p", (1, 192, 4), 9)):
        buffer = io.BytesIO()
        Image.fromarray(np.full(shape, fill, np.uint8)).save(
            buffer, "WEBP", lossless=True, exact=True
        )
        textures[name] = buffer.getvalue()
    files = {"means": "aa", "scales": "a", "quats": "q", "sh0": "a", "shN": "pa"}
    sizes = {"means": 3, "scales": 3, "quats": 4, "sh0": 4, "shN": ()}
    old = {
        name: {"files": list(names), "shape": [3, 3]}
        | {"mins": np.zeros(sizes[name]).tolist(), "maxs": np.ones(sizes[name]).tolist()}
        for name, names in files.items()
    }
    new = {name: each | {"codebook": [0.5] * 10} for name, each in old.items()}
    return [json.dumps(meta).encode() for meta in (old, new | {"version": 2, "count": 3})], textures


def sog_meta(folder):
    metas, textures = _sog_files()
    for name, data in textures.items():
        (folder / name).write_bytes(data)
    return Target(metas, _through(folder / "meta.json"))


def sog(folder):
    metas, textures = _sog_files()
    seeds = []
    for meta, method in zip(metas, (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), strict=True):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
            for name, data in {"meta.json": meta, **textures}.items():
                archive.writestr(name, data)
        seeds.append(buffer.getvalue())
    return Target(seeds, _through(folder / "a.sog"))


def _load_capture(path):
    return rs.load_capture(path).views[0].load()


def _colmap(form, stem):
    def target(folder):
        captures.colmap(folder, form=form, camera=("SIMPLE_RADIAL", 32, 24, [30, 16, 12, 0.1]))
        path = folder / "sparse" / "0" / f"{stem}.{form}"
        return Target([path.read_bytes()], _through(path, lambda _: _load_capture(folder)))

    return target


def transforms(folder):
    captures.save(folder / "images" / "a.png")
    path, seeds = folder / "transforms.json", []
    lens = {"fl_x": 30, "fl_y": 31, "cx": 16, "cy": 12, "w": 32, "h": 24, "k1": 0.1}
    for settings in ({"camera_angle_x": 0.7}, lens, lens | {"camera_model": "OPENCV_FISHEYE"}):
        captures.transforms(folder, **settings)
        seeds.append(path.read_bytes())
    return Target(seeds, _through(path, _load_capture))


def cameras(folder):
    camera = {"width": 8, "height": 6, "fx": 9, "fy": 9, "cx": 4, "position": [0, 0, 1]}
    seed = json.dumps([camera | {"rotation": np.eye(3).tolist(), "img_name": "a"}]).encode()
    return Target([seed], _through(folder / "cameras.json", load_cameras))


def checkpoint(folder):
    def with_checksum(data):
        return data + zlib.crc32(data).to_bytes(4, "little")

    path = folder / "checkpoint"
    write_checkpoint(path, {"seed": 0}, None)
    empty = path.read_bytes()[:-4]
    counts = dict.fromkeys(["step", "steps", "views", "splats", "skipped", "seconds"], 0)
    begun = empty.replace(b"null", json.dumps(counts | {"sh_count": 1}).encode())
    return Target([empty, begun], _through(path, read_checkpoint, with_checksum))


_OTHERS = ply, compressed_ply, splat, spz, spz_contents, sog, sog_meta, transforms, cameras
TARGETS = {each.__name__: each for each in (*_OTHERS, checkpoint)} | {
    f"{stem}.{form}": _colmap(form, stem)
    for form in ("bin", "txt")
    for stem in ("cameras", "images", "points3D")
}
