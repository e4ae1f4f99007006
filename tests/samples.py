"""Small scenes and files that tests of the formats share."""

import numpy as np

import rlx_splat as rs
from rlx_splat.scene import SCENE_ARRAYS, SH_C0, SH_COUNTS

_PLY_TYPES = {"f4": "float", "f8": "double", "u1": "uchar", "u2": "ushort", "i4": "int"}


def random_scene(count=300, degree=3, seed=0, **marks):
    """Splats that every format can hold without clipping."""
    rng = np.random.default_rng(seed)
    sh = rng.uniform(-0.3, 0.3, (count, SH_COUNTS[degree], 3))
    sh[:, 0] = 0
    return rs.GaussianScene(
        rng.uniform(-1, 1, (count, 3)),
        rng.uniform(-4, -2, (count, 3)),
        rng.normal(size=(count, 4)),
        rng.uniform(0.05, 0.95, count),
        rng.uniform(0, 1, (count, 3)),
        sh,
        **marks,
    )


def ply_columns(scene):
    """A scene's PLY properties, written out from the format's description."""
    named = dict(zip("xyz", scene.positions.T, strict=True))
    named |= {f"f_dc_{c}": (scene.colors[:, c] - 0.5) / SH_C0 for c in range(3)}
    rest = scene.sh_coeffs.shape[1] - 1
    for c in range(3):
        named |= {f"f_rest_{c * rest + k}": scene.sh_coeffs[:, k + 1, c] for k in range(rest)}
    named["opacity"] = np.log(scene.opacities / (1 - scene.opacities))
    named |= {f"scale_{axis}": scene.scales[:, axis] for axis in range(3)}
    return named | {f"rot_{k}": scene.rotations[:, k] for k in range(4)}


def ply_bytes(columns, encoding="binary_little_endian", newline="\n", before=(), after=()):
    """`before` and `after` are header lines around the vertex element."""
    count = len(next(iter(columns.values())))
    lines = ["ply", f"format {encoding} 1.0", *before, f"element vertex {count}"]
    lines += [f"property {_PLY_TYPES[v.dtype.str[1:]]} {name}" for name, v in columns.items()]
    header = newline.join([*lines, *after, "end_header", ""]).encode()
    if encoding == "ascii":
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return header + "".join(" ".join(map(repr, row)) + newline for row in rows).encode()
    order = ">" if encoding == "binary_big_endian" else "<"
    kinds = [(name, values.dtype.newbyteorder(order)) for name, values in columns.items()]
    return header + np.rec.fromarrays(list(columns.values()), dtype=kinds).tobytes()


def differences(found, expected):
    """The largest difference in each array, with quaternions compared as rotations."""
    assert (len(found), found.sh_degree) == (len(expected), expected.sh_degree)
    pairs = {name: (getattr(found, name), getattr(expected, name)) for name in SCENE_ARRAYS}
    pairs["positions"] = found.origin + found.positions, expected.origin + expected.positions
    p, q = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in pairs["rotations"])
    pairs["rotations"] = p, q * np.sign((p * q).sum(axis=1, keepdims=True))
    return {name: float(np.abs(a - b).max(initial=0)) for name, (a, b) in pairs.items()}


def assert_same_scene(found, expected, tolerance=2e-6, **tolerances):
    errors = differences(found, expected)
    assert all(error <= tolerances.get(name, tolerance) for name, error in errors.items()), errors
