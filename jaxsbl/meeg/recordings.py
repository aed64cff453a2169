"""Reading the second moment of evoked, epoched or raw data, or of a covariance."""

from copy import copy
from typing import Any, NamedTuple

import mne
import numpy as np

from jaxsbl.meeg.checks import plain_array


class Measured(NamedTuple):
    """Data on the channels in use."""

    root: np.ndarray
    """Of shape (channels, columns). Times its transpose, it is the data's second moment S."""
    samples: float
    is_in_order: bool = False
    """Whether the columns are consecutive samples."""


def measure(inst: Any, names: list[str]) -> Measured:
    """Raw data and epochs are read in pieces."""
    if isinstance(inst, mne.Evoked):
        data = _finite(inst.get_data(names))
        return Measured(data / np.sqrt(data.shape[1]), data.shape[1], is_in_order=True)
    if isinstance(inst, mne.BaseEpochs):
        return _of_epochs(inst, names)
    if isinstance(inst, mne.io.BaseRaw):
        # One sample shows whether the data is complex or a masked array, without loading it all.
        first = inst.get_data(names, stop=1)
        plain_array(inst.get_data(names) if np.ma.isMaskedArray(first) else first, "the data")
        inst = mne.compute_raw_covariance(inst, picks=names, reject_by_annotation=True)
    matrix = covariance_matrix(inst, names, "the data")
    return Measured(_root_of(matrix), samples_behind(inst))


def shortened(root: np.ndarray) -> np.ndarray:
    """A root of the same second moment, with no more columns than rows."""
    return root if root.shape[1] <= len(root) else np.transpose(np.linalg.qr(root.T, mode="r"))


def samples_behind(covariance: mne.Covariance) -> float:
    """Infinity for one that was made up. MNE gives those an ``nfree`` of 0, and users often 1."""
    return covariance.nfree if covariance.nfree > 1 else np.inf


def covariance_matrix(covariance: mne.Covariance, names: list[str], label: str) -> np.ndarray:
    """The matrix of some channels, if it is a covariance."""
    rows = mne.pick_channels(covariance.ch_names, names, ordered=True)
    values = plain_array(covariance.data, label)
    matrix = np.diag(values[rows]) if values.ndim == 1 else values[np.ix_(rows, rows)]
    matrix = _finite(matrix, label)
    correlation = correlation_of(matrix)[0]
    eigenvalues = np.linalg.eigvalsh(correlation)
    if abs(correlation - correlation.T).max() > 1e-4 or eigenvalues[0] < -1e-4 * eigenvalues[-1]:
        raise ValueError(f"{label} must be a symmetric and positive semidefinite covariance")
    return (matrix + matrix.T) / 2


def _of_epochs(epochs: mne.BaseEpochs, names: list[str]) -> Measured:
    rows = mne.pick_channels(epochs.ch_names, names, ordered=True)
    total, samples = np.zeros((len(names), len(names))), 0
    # Iterating moves an index in the object. A shallow copy has its own, and shares the samples.
    for epoch in copy(epochs):
        data = _finite(epoch[rows])
        total, samples = total + data @ data.T, samples + data.shape[1]
    if not samples:
        raise ValueError("the data has no epochs left")
    return Measured(_root_of(total / samples), samples)


def _finite(values: np.ndarray, label: str = "the data") -> np.ndarray:
    values = plain_array(values, label).astype(float)
    if not np.isfinite(values).all():
        raise ValueError(f"{label} must be finite on its good channels")
    return values


def correlation_of(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A covariance with a unit diagonal, so that every sensor type keeps its digits; its scales."""
    deviations = np.sqrt(abs(matrix.diagonal()))
    divisors = np.where(deviations > 0, deviations, np.inf)
    return matrix / np.outer(divisors, divisors), deviations


def _root_of(matrix: np.ndarray) -> np.ndarray:
    correlation, deviations = correlation_of(matrix)
    values, vectors = np.linalg.eigh(correlation)
    return deviations[:, None] * vectors * np.sqrt(abs(values))
