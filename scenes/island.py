"""The demo scene: a floating island with a cherry tree, a gate, a pond and a waterfall. y is up."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from rlx_splat.camera import Camera
from rlx_splat.params import RenderParams
from rlx_splat.scene import GaussianScene
from rlx_splat.scenes.sculpting import UP, Part, bake, mix, noise, sunflower, tube, unit
from rlx_splat.viewpoint import Viewpoint

BACKGROUND = (0.07, 0.09, 0.17)

# Places on the ground are (x, z).
_TREE = np.array([-0.42, -0.15])
_GATE = np.array([0.78, -0.28])
_POND = np.array([0.25, 0.42])
_OUTFLOW = unit(np.array([0.55, 0.83]))
_WATER_LEVEL = 0.0


def island(rng: Generator) -> tuple[GaussianScene, Camera, RenderParams]:
    """The scene, a camera that frames it in a wide picture, and a small size for the oracles."""
    makers = _meadow, _rock, _water, _tree, _gate, _stones
    scene = bake([part for make in makers for part in make(rng)])
    scene.viewpoint = Viewpoint(np.array([0.9, 1.6, 5.6]), np.array([0, 0.1, 0]), np.array(UP), 33)
    return scene, scene.viewpoint.camera(), RenderParams(width=128, height=96)


def _rim(directions: np.ndarray) -> np.ndarray:
    """The island's edge in each direction."""
    return directions * (1.35 + 0.13 * noise(directions, 2.2)[:, None]) * (1.12, 0.9)


def _inland(places: np.ndarray) -> np.ndarray:
    """About how far each place is from the pond and its stream; negative in the water."""
    offsets = places - _POND
    pond = np.linalg.norm(offsets * (0.8, 1.1), axis=1) - 0.36
    downstream = np.maximum(0, offsets @ _OUTFLOW)[:, None] * _OUTFLOW
    stream = np.linalg.norm(offsets - downstream, axis=1) - 0.12
    return np.minimum(pond, stream) + 0.025 * noise(places, 6)


def _ground(places: np.ndarray) -> np.ndarray:
    """The point on the ground at each place."""
    hill = 0.2 * np.exp(-2.5 * ((places - _TREE) ** 2).sum(axis=1))
    heights = (0.07 + hill + 0.03 * noise(places, 3)) * np.tanh(7 * _inland(places))
    return np.insert(places, 1, np.maximum(heights, _WATER_LEVEL), axis=1)


def _places(count: int) -> np.ndarray:
    """Places spread evenly over the island."""
    radii, directions = sunflower(count)
    return radii[:, None] * _rim(directions)


def _dry_places(rng: Generator, count: int) -> np.ndarray:
    """Up to `count` places on land, at random."""
    directions = unit(rng.normal(size=(count, 2)))
    places = np.sqrt(rng.uniform(size=(count, 1))) * _rim(directions)
    return places[_inland(places) > 0.04]


def _green(places: np.ndarray) -> np.ndarray:
    return mix((0.13, 0.36, 0.19), (0.42, 0.57, 0.21), 0.5 + 0.55 * noise(places, 4))


def _meadow(rng: Generator) -> Iterator[Part]:
    places = _places(4400)
    places = places[_inland(places) > 0]
    ground = _ground(places)
    east, south = (_ground(places + step) - ground for step in 0.01 * np.eye(2))
    turf = mix((0.74, 0.67, 0.5), _green(places), 25 * _inland(places) - 0.7)
    yield Part(ground, np.cross(south, east), 0.023, 0.004, turf)

    places = _dry_places(rng, 4200)
    lean = rng.normal(UP, 0.28, (len(places), 3))
    blades = _green(places) * rng.uniform(0.7, 1.15, (len(places), 1))
    lengths = rng.uniform(0.01, 0.024, len(places))
    yield Part(_ground(places) + 0.025 * lean, lean, 0.0035, lengths, blades, shading=0.3)

    places = _dry_places(rng, 1100)
    places = places[noise(places + 3, 4) > 0.2]
    petals = rng.choice([(1, 0.95, 0.9), (1, 0.8, 0.2), (0.68, 0.55, 1)], len(places))
    yield Part(_ground(places) + 0.065 * np.array(UP), UP, 0.0075, 0.005, petals, shading=0)


def _rock(rng: Generator) -> Iterator[Part]:
    def surface(radii: np.ndarray, directions: np.ndarray) -> np.ndarray:
        # `radii` runs from 0 at the tip to 1 at the rim.
        rim = _ground(_rim(directions))
        points = rim * radii[:, None] ** 1.1
        points[:, 1] -= 1.2 * (1 - radii) ** 0.75
        crags = 0.5 - abs(noise(points * (1, 0.35, 1), 4.5)) + 0.25 * noise(points, 11)
        outward = np.insert(directions, 1, -0.7, axis=1)
        return points + outward * (0.15 * crags * np.tanh(14 * (1 - radii)))[:, None]

    radii, directions = sunflower(8000)
    radii = 0.999 * np.sin(radii * 1.2) / np.sin(1.2)  # closer together where it is steep
    points = surface(radii, directions)
    turned = unit(directions + 0.01 * directions[:, ::-1] * (-1, 1))
    down, around = surface(radii * 0.99, directions) - points, surface(radii, turned) - points
    strata = np.sin(26 * points[:, 1] + 1.6 * noise(points, 2.5))
    stone = mix((0.56, 0.42, 0.36), (0.8, 0.63, 0.47), 0.5 + 0.5 * strata)
    stone = mix(stone, (0.38, 0.36, 0.5), -0.75 * points[:, 1])
    stone = mix(stone, (0.3, 0.21, 0.16), 2 + 22 * points[:, 1])
    speckle = rng.uniform(0.9, 1.1, (len(points), 1))
    yield Part(points, np.cross(around, down), 0.022, 0.005, stone * speckle, shading=0.8)

    tops = _rim(unit(rng.normal(size=(70, 2))))
    for top in _ground(1.02 * tops[_inland(tops) > 0.08]):
        drop = np.arange(0, rng.uniform(0.05, 0.42), 0.014)
        leaves = top - np.outer(drop, UP) + rng.normal(0, 0.009, (len(drop), 3))
        green = mix((0.16, 0.38, 0.18), (0.4, 0.6, 0.22), rng.uniform(size=len(drop)))
        yield Part(leaves, rng.normal(size=leaves.shape), 0.011, 0.004, green, shading=0)


def _water(rng: Generator) -> Iterator[Part]:
    places = _places(9000)
    places = places[_inland(places) <= 0.005]
    blue = mix((0.4, 0.78, 0.78), (0.08, 0.42, 0.66), -5 * _inland(places))
    blue = mix(blue, (0.8, 0.93, 1), 0.7 * noise(places * (0.4, 1), 28) - 0.2)
    yield Part(_ground(places), UP, 0.017, 0.002, blue, sheen=0.15)

    count, lip = 1100, places[np.argmax(places @ _OUTFLOW)]
    lip = _POND + _OUTFLOW * ((lip - _POND) @ _OUTFLOW - 0.04)
    time, across = rng.uniform(0, 1, count), rng.uniform(-0.11, 0.11, count)
    forward, sideways = np.insert(_OUTFLOW, 1, 0), np.array([_OUTFLOW[1], 0, -_OUTFLOW[0]])
    drops = np.insert(lip, 1, _WATER_LEVEL) + np.outer(across * (1 + 0.3 * time), sideways)
    drops += np.outer(0.27 * time, forward) - np.outer(0.85 * time**2, UP)
    flow = 0.27 * forward - np.outer(1.7 * time, UP)
    foam = mix((0.25, 0.6, 0.8), (0.85, 0.95, 1), time + rng.normal(0, 0.3, count))
    opacity = 0.01 + 0.8 * (1 - time) ** 2
    yield Part(drops, flow, 0.0045, 0.012 + 0.06 * time, foam, opacity, shading=0)


def _tree(rng: Generator) -> Iterator[Part]:
    twigs = []

    def branch(start: np.ndarray, heading: np.ndarray, level: int) -> Iterator[Part]:
        length, radius = 0.5 * 0.76**level, 0.075 * 0.58**level
        for radii in pairwise(radius * np.array([1.1, 0.85, 0.72, 0.62])):
            heading = unit(heading + rng.normal(0, 0.16, 3))
            end = start + heading * length / 3
            yield tube(rng, start, end, radii, (0.36, 0.23, 0.19))
            start = end
        if level >= 2:
            twigs.append(start)
        if level < 3:
            side = unit(np.cross(heading, rng.normal(size=3)))
            for angle in np.linspace(0, 2 * np.pi, 4 if level == 0 else 3, endpoint=False):
                away = np.cos(angle) * side + np.sin(angle) * np.cross(heading, side)
                spread = (heading + 0.9 * away) * (1, 0.75, 1) + 0.15 * np.array(UP)
                yield from branch(start, unit(spread), level + 1)

    root = _ground(_TREE[None])[0] - 0.03 * np.array(UP)
    yield from branch(root, np.array([0.05, 1, 0]), 0)

    puffs = rng.choice(twigs, 150) + rng.normal(0, (0.085, 0.05, 0.085), (150, 3))
    outward = unit(rng.normal(size=(150 * 72, 3)))
    reach = rng.uniform(0.04, 0.115, (len(outward), 1)) * (1, 0.7, 1)
    blossoms = puffs.repeat(72, axis=0) + outward * reach
    paleness = 0.5 + 0.35 * outward[:, 1] + rng.normal(0, 0.2, len(outward))
    pink = mix((1, 0.45, 0.62), (1.1, 0.86, 0.9), paleness)
    sizes = rng.uniform(0.007, 0.013, len(outward))
    facing = outward + rng.normal(0, 0.5, outward.shape)
    yield Part(blossoms, facing, sizes, 0.004, pink, 0.9, shading=0.15, sheen=0.04)

    drift = rng.uniform(size=(170, 1))
    falling = rng.choice(twigs, len(drift)) + drift * (1.5, -0.6, 0.2)
    falling += rng.normal(0, 0.08, falling.shape)
    fallen = _TREE + rng.normal(0, 0.42, (420, 2))
    fallen = fallen[np.linalg.norm(fallen, axis=1) < 1.05]
    for petals in falling, _ground(fallen) + 0.03 * np.array(UP):
        yield Part(petals, rng.normal(size=petals.shape), 0.007, 0.003, (1, 0.7, 0.8), shading=0)


def _gate(rng: Generator) -> Iterator[Part]:
    foot, across = _ground(_GATE[None])[0], unit(np.array([1, 0, 0.25]))
    red, slate = (0.92, 0.2, 0.1), (0.2, 0.2, 0.25)

    def at(offset: float, height: float) -> np.ndarray:
        return foot + offset * across + height * np.array(UP)

    for side in (-1, 1):
        yield tube(rng, at(0.22 * side, -0.03), at(0.215 * side, 0.07), (0.03, 0.03), slate)
        yield tube(rng, at(0.215 * side, 0.07), at(0.19 * side, 0.58), (0.021, 0.018), red)
    yield tube(rng, at(-0.29, 0.45), at(0.29, 0.45), (0.012, 0.012), red)
    yield tube(rng, at(0, 0.45), at(0, 0.57), (0.011, 0.011), red)
    for width, height, radius, paint in (0.32, 0.57, 0.013, red), (0.37, 0.605, 0.014, slate):
        curve = (at(x, height + 0.4 * x**2) for x in np.linspace(-width, width, 7))
        for start, end in pairwise(curve):
            yield tube(rng, start, end, (radius, radius), paint)


def _stones(rng: Generator) -> Iterator[Part]:
    radii, directions = sunflower(70)
    dome = np.insert(radii[:, None] * directions, 1, np.sqrt(1 - radii**2), axis=1)
    places = _places(700)
    shore = rng.choice(places[abs(_inland(places) - 0.03) < 0.03], 13, replace=False)
    for centre in _ground(shore):
        size = rng.uniform(0.035, 0.07)
        grey = rng.uniform(0.8, 1.1) * np.array([0.62, 0.61, 0.62])
        yield Part(centre + size * dome * (1.2, 0.85, 1), dome, 0.22 * size, 0.06 * size, grey)
