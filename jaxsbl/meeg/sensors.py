"""What is known of the noise before any fit: its shape, and the directions that were measured."""

from typing import Any, NamedTuple

import mne
import numpy as np

from jaxsbl.meeg import rank as ranks
from jaxsbl.meeg.recordings import Measured, covariance_matrix, samples_behind
from jaxsbl.meeg.references import ELECTRODES, projected_directions, with_noisy_reference


class Sensors(NamedTuple):
    """Its matrices are in *scaled units*, in which a typical channel of each type has size 1."""

    scales: np.ndarray
    """The scaled unit of each channel, in tesla, tesla per metre or volts."""
    types: np.ndarray
    """Which channels are of each type, of shape (types, channels)."""
    groups: np.ndarray
    """Likewise for the channels that share a level of the covariance."""
    covariance: np.ndarray | None
    nfree: float
    """The samples behind the covariance, or infinity if it was not estimated."""
    removed: np.ndarray
    """Orthonormal columns along which the data says nothing of the sources."""
    flat: np.ndarray
    """Which channels recorded nothing, though they are not a reference."""

    def without(self, patterns: np.ndarray) -> "Sensors":
        """With more directions removed, which are columns in the data's own units."""
        scaled = np.linalg.qr(patterns / self.scales[:, None])[0]
        return self._replace(removed=ranks.span(np.hstack([self.removed, scaled])))


def describe_sensors(
    info: mne.Info, measured: Measured, noise_cov: mne.Covariance | None, rank: Any
) -> Sensors:
    kinds = np.array(info.get_channel_types())
    types = np.array(list(dict.fromkeys(kinds)))[:, None] == kinds
    powers = np.sum(measured.root**2, axis=1)
    matrix = None
    if noise_cov is not None:
        matrix = covariance_matrix(
            with_noisy_reference(noise_cov, info), info.ch_names, "noise_cov"
        )
    variances = powers if matrix is None else matrix.diagonal()
    typical = np.array([np.median(variances[members]) for members in types])
    if matrix is not None and not typical.all():
        raise ValueError(f"noise_cov is zero on most {kinds[types[typical.argmin()]][0]} channels")
    scales = np.sqrt(np.where(typical > 0, typical, 1)) @ types
    root = measured.root / scales[:, None]

    projs = [*info["projs"], *(() if noise_cov is None else noise_cov["projs"])]
    projected = np.linalg.qr(projected_directions(projs, info.ch_names) / scales[:, None])[0]
    flat = _flat(powers, kinds, types)
    second_moment = root @ root.T
    null = ranks.null_directions(second_moment, measured.samples, 0)
    if null.size and measured.is_in_order and not ranks.is_sampled_twice(root, null):
        null = null[:, :0]
    nulls, nfree = [null], np.inf
    if noise_cov is not None and matrix is not None:
        matrix = matrix / np.outer(scales, scales)
        nfree = samples_behind(noise_cov)
        nulls.append(ranks.null_directions(matrix, nfree, projected.shape[1]))
    nulls = [ranks.without_references(null, info) for null in nulls]
    removed = ranks.span(np.hstack([projected, *nulls, np.eye(len(root))[:, flat]]))
    if rank is not None:
        weakest = ranks.beyond_rank(
            second_moment if matrix is None else matrix, removed, info, rank
        )
        removed = ranks.span(np.hstack([removed, weakest]))
    return Sensors(scales, types, _groups(types, removed), matrix, nfree, removed, flat)


def _flat(powers: np.ndarray, kinds: np.ndarray, types: np.ndarray) -> np.ndarray:
    """The channels that are zero, but for an electrode that is the only such one of its type."""
    is_zero = (powers == 0) & powers.any()
    is_alone = (types @ is_zero.astype(int) == 1) @ types
    return is_zero & ~(is_alone & np.isin(kinds, ELECTRODES))


def _groups(types: np.ndarray, removed: np.ndarray) -> np.ndarray:
    """The types, with those joined that Maxwell filtering has made into copies of each other."""
    shared = types @ (removed @ removed.T) ** 2 @ types.T
    is_joined = (shared > 1) | np.eye(len(types), dtype=bool)
    return np.unique(np.linalg.matrix_power(is_joined, len(types)), axis=0) @ types
