"""Minimum variance filters on a model covariance, with MNE's choices of orientation and norm."""

from typing import NamedTuple

import numpy as np

from jaxsbl.meeg.sources import visible

ORIENTATIONS = (None, "vector", "normal", "max-power")
NORMS = ("unit-noise-gain-invariant", "unit-noise-gain", "nai", None)


class Filters(NamedTuple):
    weights: np.ndarray
    """For whitened data, of shape (locations x orientations, rank)."""
    axes: np.ndarray | None
    """The orientation of most power at each location, if that was asked for."""


def design_filters(
    fields: np.ndarray,
    covariance: np.ndarray,
    root: np.ndarray,
    pick_ori: str | None,
    weight_norm: str | None,
) -> Filters:
    """From the lead fields (locations, orientations, rank), Σ and a root of S, all whitened.

    A silent orientation gets no weight, so a spherical head model needs no ``reduce_rank``.
    """
    seen = visible(fields[:, 2:] if pick_ori == "normal" else fields)
    inverse, axes = np.linalg.inv(covariance), None
    if pick_ori == "max-power":
        axes = _axes_of_most_power(seen.fields, seen.moments, inverse, root)
        seen = visible(axes[:, None] @ fields)
    filtered = _times(seen.fields, inverse)
    # Its rows pass one unit of a moment along each axis, and nothing of the other two.
    weights = seen.moments.mT @ _power(filtered @ seen.fields.mT, -1) @ filtered
    if weight_norm == "unit-noise-gain-invariant":
        weights = _power(weights @ weights.mT, -0.5) @ weights
    elif weight_norm is not None:
        # The noise has been whitened, so its level is 1, and "nai" is the same as this.
        norms = np.linalg.norm(weights, axis=2, keepdims=True)
        weights /= np.where(norms > 1e-6 * norms.max(axis=1, keepdims=True), norms, np.inf)
    return Filters(weights.reshape(-1, len(covariance)), axes)


def _axes_of_most_power(
    fields: np.ndarray, moments: np.ndarray, inverse: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """The moments whose scalar filters pass the most power of the data, over that of the noise."""
    filtered = _times(fields, inverse)
    whitener = _power(filtered @ filtered.mT, -0.5)
    outputs = whitener @ _times(filtered, root)
    best = np.linalg.eigh(outputs @ outputs.mT)[1][:, :, -1:]
    axes = (best.mT @ whitener @ moments)[:, 0]
    lengths = np.linalg.norm(axes, axis=1, keepdims=True)
    # The sign is arbitrary. As in MNE, it follows the last axis, which is a surface's normal.
    return axes / np.where(lengths > 0, lengths, np.inf) * np.where(axes[:, 2:] < 0, -1, 1)


def _times(fields: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``fields @ matrix`` as one product, which is far quicker than one for each location."""
    return (fields.reshape(-1, len(matrix)) @ matrix).reshape(*fields.shape[:2], -1)


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    """A negative power of symmetric matrices, which is 0 on their null spaces."""
    values, vectors = np.linalg.eigh(matrices)
    powers = np.where(values > 1e-14 * values[:, -1:], values, np.inf) ** exponent
    return vectors * powers[:, None] @ vectors.mT
