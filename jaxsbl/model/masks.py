"""Masked arrays. A sensor or a snapshot that is masked throughout counts as not measured.

Those are removed before anything is computed, so the values under a mask are never read, and the
answer is that of the smaller problem. Results get their places back.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsbl.model.arrays import as_array


class Measured(NamedTuple):
    """Which sensors and which snapshots were measured, as boolean vectors. None stands for all."""

    sensors: Any = None
    snapshots: Any = None
    noise: Array | None = None
    """The user's noise for every sensor, if some were removed from it."""


def restore(array: Array, kept: Array | None, axis: int) -> Array:
    """Undo `keep` along one axis, with zeros in the places that were removed."""
    if kept is None:
        return array
    places = jnp.where(kept, jnp.cumsum(kept) - 1, len(kept))
    return jnp.take(array, places, axis, mode="fill", fill_value=0)


def keep(array: Any, kept: np.ndarray | None, *axes: int) -> Any:
    """The array with only the ``kept`` places along each of the axes."""
    for axis in () if kept is None else axes:
        array = array[(slice(None),) * axis + (kept,)]
    return array


def filled(array: Any) -> Any:
    """The array, with zeros for any masked entries."""
    return array.filled(0) if np.ma.is_masked(array) else array


def unmasked_along(array: Any, axis: int) -> np.ndarray | None:
    """Which places along an axis are not masked throughout. None stands for all."""
    if not np.ma.is_masked(array):
        return None
    masked = array.mask.all(axis=tuple(other for other in range(array.ndim) if other != axis))
    return ~masked if masked.any() else None


def remove_unmeasured(
    dictionary: Any, data: Any, noise: Any, bin_axes: int, is_covariance: bool
) -> tuple[Any, Any, Any, Measured]:
    """The three arrays, whose shapes agree, without what the dictionary or the data masks."""
    if not any(map(np.ma.is_masked, (dictionary, data))):
        return dictionary, data, noise, Measured()
    rows, columns = bin_axes, bin_axes + 1
    marked = [kept for x in (dictionary, data) if (kept := unmasked_along(x, rows)) is not None]
    sensors = np.all(marked, axis=0) if marked else None
    dictionary = keep(dictionary, sensors, rows)
    data = keep(data, sensors, *((rows, columns) if is_covariance else (rows,)))
    if not data.size:
        raise ValueError("every sensor is masked, so nothing was measured")
    snapshots = None if is_covariance or data.ndim == columns else unmasked_along(data, columns)
    data = keep(data, snapshots, columns)
    for name, array in ("dictionary", dictionary), ("data", data):
        if np.ma.is_masked(array) or not array.size:
            raise ValueError(
                f"the mask of the {name} must cover whole sensors or whole snapshots, in every "
                "bin, and leave some of each"
            )

    if sensors is None or noise is None or noise.ndim <= bin_axes:
        return dictionary, data, noise, Measured(sensors, snapshots)
    whole = np.ma.filled(noise * 1.0, np.nan) if np.ma.is_masked(noise) else noise
    measured = Measured(sensors, snapshots, as_array("noise", whole))
    return dictionary, data, keep(noise, sensors, *range(rows, noise.ndim)), measured
