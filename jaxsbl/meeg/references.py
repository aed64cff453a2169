"""Electrode references and projectors: keeping them out of the fit, and in the residual.

A forward model gives potentials against infinity. A reference adds one unknown signal to all the
electrodes of a type, and a projector adds one along each of its vectors. Whatever those signals
are, projecting their directions out of both the data and the forward model makes the two agree.
"""

import mne
import numpy as np
from mne.io.constants import FIFF
from scipy.linalg import orth

ELECTRODES = ("eeg", "ecog", "seeg", "dbs")
# An amplitude this far below the data's is zero but for rounding, as files hold single precision.
_ROUNDING = 1e-5
# MNE counts projection vectors as dependent below this ratio of their singular values.
_DEPENDENT = 1e-2


def average_references(info: mne.Info) -> list[mne.Projection]:
    """A projector of the mean for each electrode type.

    An average reference that ``info`` has already is not enough, since it may miss some channels.
    It must be kept too: once applied, it has offset its own channels from the others.
    """
    averages = []
    for members in electrode_types(info):
        names = np.array(info.ch_names)[members].tolist()
        vector = np.full((1, len(names)), len(names) ** -0.5)
        data = {
            "data": vector,
            "nrow": 1,
            "ncol": len(names),
            "row_names": None,
            "col_names": names,
        }
        averages.append(
            mne.Projection(data=data, desc="Average reference", kind=FIFF.FIFFV_PROJ_ITEM_EEG_AVREF)
        )
    return averages


def with_noisy_reference(noise_cov: mne.Covariance, info: mne.Info) -> mne.Covariance:
    """The covariance, with the median variance for reference electrodes if it is diagonal.

    A reference electrode is quiet because its noise has moved to all the others. A full covariance
    records that as their correlation. A diagonal one would claim that the noise is not there, and
    it would be fitted with sources. A single reference electrode has no variance, and two linked
    ones mirror each other, so they tie for the lowest.
    """
    variances = np.array(noise_cov.data if noise_cov["diag"] else noise_cov.data.diagonal())
    if np.count_nonzero(noise_cov.data) > np.count_nonzero(variances):
        return noise_cov
    rows = mne.pick_channels(noise_cov.ch_names, info.ch_names, ordered=True)
    for members in electrode_types(info):
        own = variances[rows[members]]
        typical = np.median(own)
        lowest = own <= own.min() * (1 + _ROUNDING)
        references = (own < _ROUNDING**2 * typical) | (lowest & (lowest.sum() == 2))
        variances[rows[members][references]] = typical
    return mne.Covariance(variances, noise_cov.ch_names, [], noise_cov["projs"], noise_cov.nfree)


def projected_directions(projs: list[mne.Projection], names: list[str]) -> np.ndarray:
    """An orthonormal basis of what the projectors remove, of shape (channels, directions)."""
    return _basis(_vectors(projs, names))


def subtract_fields(evoked: mne.Evoked, gain: np.ndarray, courses: np.ndarray) -> np.ndarray:
    """The data less ``gain @ courses``, in the data's own reference and applied projectors.

    MNE does not record which reference was applied, so it is inferred from the data.
    """
    types = electrode_types(evoked.info)
    applied = _vectors([proj for proj in evoked.info["projs"] if proj["active"]], evoked.ch_names)
    directions = _basis(np.vstack([types, applied]))
    residual = evoked.data - gain @ courses

    # The reference picks up the sources too. What it adds along the directions is a mixture of
    # their time courses, and is found by regression, even if its electrode was not recorded.
    mixture = np.linalg.lstsq(courses.T, residual.T @ directions)[0]
    residual -= directions @ mixture.T @ courses

    # A weighted sum of channels that is zero throughout the data, such as the mean under an average
    # reference, is zero for any signal in that reference, so it must be for the residual too.
    sums = np.vstack([types, types.sum(axis=0), applied])
    scales = np.linalg.norm(abs(sums) @ abs(evoked.data), axis=1)
    sums = sums[np.linalg.norm(sums @ evoked.data, axis=1) < _ROUNDING * scales]
    electrodes = np.flatnonzero(types.any(axis=0))
    sums = np.vstack([sums, _reference_electrodes(evoked.data, electrodes)])
    offsets = np.linalg.lstsq(sums @ directions, sums @ residual, rcond=_ROUNDING)[0]
    return residual - directions @ offsets


def _reference_electrodes(data: np.ndarray, electrodes: np.ndarray) -> np.ndarray:
    """A row of weights for each pair of electrodes that sum to zero, as linked mastoids do.

    A flat electrode makes such a pair with itself.
    """
    products = data[electrodes] @ data[electrodes].T
    powers = products.diagonal()
    power_of_sum = powers[:, None] + powers + 2 * products
    first, second = np.nonzero(np.triu(power_of_sum < _ROUNDING**2 * powers.max(initial=0)))
    units = np.eye(len(data))[electrodes]
    return units[first] + units[second]


def electrode_types(info: mne.Info) -> np.ndarray:
    """Which channels belong to each electrode type present, of shape (types, channels)."""
    members = np.array(ELECTRODES)[:, None] == np.array(info.get_channel_types())
    return members[members.any(axis=1)]


def _vectors(projs: list[mne.Projection], names: list[str]) -> np.ndarray:
    """The projectors' vectors on the named channels, of shape (vectors, channels)."""
    vectors = []
    for proj in projs:
        for row in proj["data"]["data"]:
            weights = dict(zip(proj["data"]["col_names"], row, strict=True))
            vectors.append([weights.get(name, 0.0) for name in names])
    return np.array(vectors, float).reshape(-1, len(names))


def _basis(vectors: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the rows of ``vectors``."""
    vectors = vectors[vectors.any(axis=1)]
    return orth(vectors.T / np.linalg.norm(vectors, axis=1), _DEPENDENT)
