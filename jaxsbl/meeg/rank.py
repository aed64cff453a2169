"""The directions in sensor space that preprocessing has removed, whether or not it said so.

Projectors are recorded, but ICA and Maxwell filtering leave only a null space in the data and in
the noise covariance. A lead field still has a part along it, which must be left out of the fit.
"""

from typing import Any

import mne
import numpy as np
from scipy.linalg import null_space, orth

from jaxsbl.meeg.references import electrode_types

# Storing a covariance in single precision moves its eigenvalues by up to about this share of the
# largest variance, times the square root of the number of channels.
_STORED = 2 * float(np.finfo(np.float32).eps)
# Removed directions lie this far below the others. The tail of a smooth spectrum has no such gap.
_GAP = 30
# Data of a lower rank than this, and than half the channels, is a few sources without noise.
_LEAST_RANK = 40


def null_directions(matrix: np.ndarray, samples: float, projected: int) -> np.ndarray:
    """The null space of a covariance as orthonormal columns, unless few samples explain it.

    ``projected`` is the number of directions that projectors may have removed.
    """
    values, vectors = np.linalg.eigh(matrix)
    size = len(values)
    if values[-1] <= 0:
        return vectors[:, :0]
    rounding = _STORED * size**0.5 * matrix.diagonal().max()
    # Rounding scatters the zero eigenvalues to both sides, so the negative ones show their size.
    floored = np.maximum(values, max(-values[0], size * np.finfo(float).eps * values[-1]))
    gaps = floored[1:] / floored[:-1] * (values[:-1] < rounding)
    nullity = np.flatnonzero(gaps > _GAP).max(initial=-1) + 1
    # Removing each epoch's baseline costs a sample too, hence the margin.
    is_sampled = size - nullity < 0.9 * samples - 1 or nullity <= projected
    return vectors[:, : nullity * (is_sampled and size - nullity >= min(_LEAST_RANK, size / 2))]


def is_sampled_twice(samples: np.ndarray, null: np.ndarray) -> bool:
    """Whether the first two thirds of some samples have the rank that all of them have.

    They have not if the rank is low because the data was resampled or filtered in time.
    """
    rank = len(null) - null.shape[1]
    courses = np.linalg.svd(samples, full_matrices=False)[2][:rank]
    return bool(np.linalg.matrix_rank(courses[:, : 2 * courses.shape[1] // 3], tol=1e-3) == rank)


def without_references(null: np.ndarray, info: mne.Info) -> np.ndarray:
    """A null space, less the weights of any reference that is all of it on an electrode type.

    The unknown signal that a reference adds is common to the electrodes, and is projected out
    already. A removed component has weights of both signs, and a reference does not.
    """
    for members in electrode_types(info):
        block = null[members] @ null[members].T
        is_single = abs(np.trace(block) - 1) < 1e-3 and abs(np.sum(block**2) - 1) < 1e-3
        if is_single and block.min() > -1e-3 * block.max():
            null = null @ null_space(null[members].sum(axis=0, keepdims=True))
    return null


def beyond_rank(matrix: np.ndarray, removed: np.ndarray, info: mne.Info, rank: Any) -> np.ndarray:
    """The weakest directions of a covariance, which must go to meet the user's ``rank``."""
    kinds, directions = np.array(info.get_channel_types()), [np.zeros((len(matrix), 0))]
    covariance = mne.Covariance(matrix, info.ch_names, [], [], len(matrix))
    for kind, count in mne.compute_rank(covariance, rank, info=info, proj=False).items():
        if isinstance(rank, dict) and kind not in rank:
            continue
        members = np.isin(kinds, ("mag", "grad") if kind == "meg" else kind)
        basis = complement(np.hstack([removed, np.eye(len(matrix))[:, ~members]]))
        weakest = np.linalg.eigh(basis.T @ matrix @ basis)[1][:, : max(basis.shape[1] - count, 0)]
        directions.append(basis @ weakest)
    return np.hstack(directions)


def span(directions: np.ndarray) -> np.ndarray:
    """An orthonormal basis of unit columns, which may repeat each other but for rounding."""
    return orth(directions, 1e-3) if directions.size else directions


def complement(directions: np.ndarray) -> np.ndarray:
    """An orthonormal basis of what is orthogonal to some unit columns."""
    basis = span(directions)
    return np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]
