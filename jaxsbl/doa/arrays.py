"""Sensor positions of the usual arrays, each of shape (sensors, 3).

Lengths are in the unit of the wavelength, which is 1 by default. Line arrays lie along +y, so that
azimuth is the angle from broadside.
"""

import math
from numbers import Integral

import numpy as np


def ula(sensors: int, spacing: float = 0.5) -> np.ndarray:
    """A uniform line array, from the origin."""
    return _line(np.arange(_count("sensors", sensors)), spacing)


def nested(inner: int, outer: int, spacing: float = 0.5) -> np.ndarray:
    """A two-level nested line array, which resolves up to outer (inner + 1) − 1 sources."""
    dense = np.arange(_count("inner", inner))
    sparse = (inner + 1) * np.arange(1, _count("outer", outer) + 1) - 1
    return _line(np.union1d(dense, sparse), spacing)


def coprime(m: int, n: int, spacing: float = 0.5) -> np.ndarray:
    """Two interleaved lines, of n sensors m spacings apart and of m sensors n spacings apart."""
    if math.gcd(_count("m", m), _count("n", n)) != 1:
        raise ValueError(f"m and n must have no common factor, but are {m} and {n}")
    return _line(np.union1d(m * np.arange(n), n * np.arange(m)), spacing)


def circular(sensors: int, radius: float | None = None) -> np.ndarray:
    """A ring in the xy-plane, counter-clockwise from +x. By default neighbours are 0.5 apart."""
    angles = 2 * np.pi * np.arange(_count("sensors", sensors)) / sensors
    radius = 0.25 / np.sin(np.pi / max(sensors, 2)) if radius is None else radius
    return radius * np.stack([np.cos(angles), np.sin(angles), np.zeros(sensors)], axis=1)


def rectangular(rows: int, columns: int, spacing: float = 0.5) -> np.ndarray:
    """A grid in the xy-plane, from the origin. Each row runs along +y."""
    return (
        spacing * np.indices((_count("rows", rows), _count("columns", columns), 1)).reshape(3, -1).T
    )


def _line(steps: np.ndarray, spacing: float) -> np.ndarray:
    return spacing * np.outer(steps, [0.0, 1.0, 0.0])


def _count(name: str, value: int) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return value
