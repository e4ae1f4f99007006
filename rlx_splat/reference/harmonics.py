"""The real spherical harmonics up to degree 3, in the order and with the signs of 3DGS files."""

import math

import numpy as np

# Each basis function is sqrt(k / pi) times a polynomial in the unit vector (x, y, z).
# A row holds k and the polynomial: {"xxy": -3, "yyy": 1} is -3 x^2 y + y^3.
_BASIS: tuple[tuple[float, dict[str, int]], ...] = (
    (1 / 4, {"": 1}),
    (3 / 4, {"y": -1}),
    (3 / 4, {"z": 1}),
    (3 / 4, {"x": -1}),
    (15 / 4, {"xy": 1}),
    (15 / 4, {"yz": -1}),
    (5 / 16, {"zz": 2, "xx": -1, "yy": -1}),
    (15 / 4, {"xz": -1}),
    (15 / 16, {"xx": 1, "yy": -1}),
    (35 / 32, {"xxy": -3, "yyy": 1}),
    (105 / 4, {"xyz": 1}),
    (21 / 32, {"yzz": -4, "xxy": 1, "yyy": 1}),
    (7 / 16, {"zzz": 2, "xxz": -3, "yyz": -3}),
    (21 / 32, {"xzz": -4, "xxx": 1, "xyy": 1}),
    (105 / 16, {"xxz": 1, "yyz": -1}),
    (35 / 32, {"xxx": -1, "xyy": 3}),
)


def sh_basis(directions: np.ndarray, count: int) -> np.ndarray:
    """The first `count` basis functions at (N, 3) unit vectors, as (N, count)."""
    basis = np.zeros((len(directions), count))
    for index, (k, polynomial) in enumerate(_BASIS[:count]):
        for term, factor in polynomial.items():
            basis[:, index] += math.sqrt(k / math.pi) * factor * _monomial(directions, term)
    return basis


def sh_basis_backward(directions: np.ndarray, d_basis: np.ndarray) -> np.ndarray:
    """The gradient for `directions`, given that for `sh_basis`."""
    d_directions = np.zeros_like(directions)
    for (k, polynomial), d_function in zip(_BASIS, d_basis.T, strict=False):
        for term, factor in polynomial.items():
            for letter in term:  # the product rule
                others = _monomial(directions, term.replace(letter, "", 1))
                slope = math.sqrt(k / math.pi) * factor * others
                d_directions[:, "xyz".index(letter)] += slope * d_function
    return d_directions


def _monomial(directions: np.ndarray, term: str) -> np.ndarray:
    return directions[:, ["xyz".index(letter) for letter in term]].prod(axis=1)
