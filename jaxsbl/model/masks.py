"""Masked arrays. A sensor or a snapshot that is masked throughout counts as not measured."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Measured(NamedTuple):
    """Which sensors and which snapshots were measured, as boolean vectors. None stands for all."""

    sensors: np.ndarray | None = None
    snapshots: np.ndarray | None = None


def keep(array: Any, kept: np.ndarray | None, *axes: int) -> Any:
    """The array with only the ``kept`` places along each of the axes."""
    for axis in () if kept is None else axes:
        array = array[(slice(None),) * axis + (kept,)]
    return array


def filled(array: Any, value: float = 0) -> Any:
    """The array, with ``value`` for any masked entries."""
    return np.where(array.mask, value, array.data) if np.ma.is_masked(array) else array


def zeroed(array: Any, kept: np.ndarray | None, *axes: int) -> Any:
    """The array, with zeros under its mask and in the places of the axes that are not ``kept``."""
    array = filled(array)
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    for axis in () if kept is None else axes:
        array = xp.where(np.asarray(kept).reshape((-1, *[1] * (array.ndim - axis - 1))), array, 0)
    return array


def unmasked_along(array: Any, axis: int) -> np.ndarray | None:
    """Which places along an axis are not masked throughout. None stands for all."""
    if not np.ma.is_masked(array):
        return None
    masked = array.mask.all(axis=tuple(other for other in range(array.ndim) if other != axis))
    return ~masked if masked.any() else None


def find_measured(dictionary: Any, data: Any, noise: Any, is_covariance: bool) -> Measured:
    """What the dictionary and the data leave unmasked. Any other mask raises ``ValueError``."""
    if not any(map(np.ma.is_masked, (dictionary, data, noise))):
        return Measured()
    rows, columns = dictionary.ndim - 2, dictionary.ndim - 1
    marked = [kept for x in (dictionary, data) if (kept := unmasked_along(x, rows)) is not None]
    sensors = np.all(marked, axis=0) if marked else None
    data = keep(data, sensors, *((rows, columns) if is_covariance else (rows,)))
    if not data.size:
        raise ValueError("every sensor is masked, so nothing was measured")
    snapshots = None if is_covariance or data.ndim == columns else unmasked_along(data, columns)
    remaining = {
        "dictionary": keep(dictionary, sensors, rows),
        "data": keep(data, snapshots, columns),
        "noise": keep(noise, sensors, *range(rows, np.ndim(noise))),
    }
    for name, array in remaining.items():
        if np.ma.is_masked(array):
            raise ValueError(
                f"the mask of the {name} must cover whole sensors or whole snapshots of the data, "
                "in every bin, and leave some of each"
            )
    return Measured(sensors, snapshots)
