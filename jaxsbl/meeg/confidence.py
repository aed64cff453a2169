"""MNE's confidence limits, for dipoles whose positions were fitted to a whole window."""

import numpy as np
from scipy import stats
from scipy.spatial import ConvexHull

from jaxsbl.meeg.estimates import Activity
from jaxsbl.meeg.rank import span
from jaxsbl.meeg.refinement import atom_changes, slopes
from jaxsbl.meeg.search import Found

_CONFIDENCE, _TINY = 0.95, np.finfo(float).tiny
# A source stays on its vertex if that lies within a confidence region of this probability, and the
# region is at most this share of a cell of the grid. Few sources come so near one by chance.
_ON_VERTEX, _OF_A_CELL = 0.999, 0.05


def placed(found: Found, samples: float) -> tuple[np.ndarray, np.ndarray]:
    """The positions to report, and their covariances.

    Simulations put sources on vertices, and expect them back there. That is granted where the data
    is precise enough to show it, and the covariance is widened by the move.
    """
    lead_fields, (locations, positions, _) = found.state.scene.lead_fields, found.state.sources
    covariances = _position_covariances(found, samples)
    offsets = (lead_fields.places[locations] - positions)[..., None]
    limit = stats.chi2.ppf(_ON_VERTEX, 3)
    volumes = 4 * np.pi / 3 * np.sqrt(abs(np.linalg.det(limit * covariances)))
    is_precise = volumes < _OF_A_CELL * lead_fields.spacings(locations) ** 3
    is_near = (offsets.mT @ np.linalg.pinv(covariances) @ offsets).ravel() < limit
    stays = (is_precise & is_near)[:, None]
    covariances = covariances + stays[..., None] * offsets * offsets.mT
    return np.where(stays, lead_fields.places[locations], positions), covariances


def confidence_limits(
    found: Found, activity: Activity, positions: np.ndarray, deviations: np.ndarray
) -> list[dict | None]:
    """`mne.Dipole.conf` for each source, or None for one that was held to a vertex.

    ``positions`` are the covariances from `placed`. ``deviations`` are the time courses' priors.
    """
    lead_fields, size = found.state.scene.lead_fields, activity.model.orientations
    is_movable = lead_fields.is_movable(activity.locations)
    if not is_movable.any():
        return [None] * len(positions)
    fields = lead_fields.at(activity.locations, activity.positions) @ activity.whitener.T
    atoms = fields[:, 0].reshape(len(deviations), -1) * deviations[:, None]
    posterior = np.linalg.inv(np.eye(len(atoms)) + atoms @ atoms.T) * np.outer(
        deviations, deviations
    )
    filters = activity.by_source(posterior @ fields[:, 0].reshape(len(deviations), -1))
    frames = activity.model.forward["source_nn"].reshape(-1, size, 3)[activity.locations]
    outward = activity.positions - _head_centre(lead_fields.places)

    limits: list[dict | None] = [None] * len(positions)
    for source in np.flatnonzero(is_movable):
        own = slice(size * source, size * (source + 1))
        # A source placed too deep must be stronger, so the position's error moves the moment.
        coupling = (filters[source] @ fields[source, 1:].mT @ activity.courses[own]).T
        moment = posterior[own, own] + coupling @ positions[source] @ coupling.mT
        limits[source] = _along_axes(
            positions[source],
            frames[source].T @ moment @ frames[source],
            found.leftover.directions,
            outward[source],
            activity.orientations[source],
        )
    return limits


def _position_covariances(found: Found, samples: float) -> np.ndarray:
    """Of shape (sources, 3, 3).

    A position is moved by the noise that has its source's time course. That is more than average
    if both are slow, or if the head model is wrong, so it is measured in the leftover.
    """
    state, left, count = found.state, found.leftover, found.state.sources.size
    if not count:
        return np.zeros((0, 3, 3))
    information = slopes(state)[1]
    scales = np.where(information.diagonal() > 0, information.diagonal(), np.inf) ** -0.5
    scales = np.outer(scales, scales)
    # The ridge gives a direction that the data does not determine a vast variance, and not none.
    inverse = np.linalg.inv(information * scales + 1e-10 * np.eye(len(scales))) * scales
    blocks = np.einsum("sisj->sij", inverse[: 3 * count, : 3 * count].reshape(count, 3, count, 3))

    # The fit has removed the noise along every direction in which the sources can change.
    fitted = atom_changes(state)
    fitted = span((fitted / np.linalg.norm(fitted, axis=1, keepdims=True).clip(_TINY)).T)
    probes = left.probes - left.probes @ fitted @ fitted.T
    probes = probes / np.linalg.norm(probes) if fitted.shape[1] < len(fitted) else left.probes
    along = np.sum((probes @ state.scene.data @ state.courses.T) ** 2, axis=0)
    powers = np.bincount(state.owners, np.sum(state.courses**2, axis=1), count)
    measured = np.bincount(state.owners, along, count) / powers
    # The log-likelihood is the cost times half the samples. Noise is never better than white.
    covariances = 2 * blocks * np.maximum(measured, left.level / samples)[:, None, None]
    # However little the data says, the source is in the head.
    extent = np.sum(np.ptp(state.scene.lead_fields.places, axis=0) ** 2)
    variances, axes = np.linalg.eigh(covariances)
    return axes * variances.clip(0, extent)[:, None] @ axes.mT


def _along_axes(
    covariance: np.ndarray,
    moment_covariances: np.ndarray,
    freedom: float,
    outward: np.ndarray,
    orientations: np.ndarray,
) -> dict[str, np.ndarray]:
    """The limits of one source at each time, from covariances with ``freedom`` degrees of freedom.

    As in `mne.fit_dipole`, "long" is along the dipole, "depth" is along what is left of the
    direction ``outward`` from the head's centre, and "trans" is across both.
    """
    depth = outward - orientations * (orientations @ outward)[:, None]
    depth /= np.linalg.norm(depth, axis=1, keepdims=True).clip(_TINY)
    trans = np.cross(depth, orientations)

    def limit(matrix: np.ndarray, axes: np.ndarray) -> np.ndarray:
        deviations = np.sqrt(np.einsum("...i,...ij,...j", axes, matrix, axes))
        return stats.t.ppf((1 + _CONFIDENCE) / 2, freedom) * deviations

    radius = np.sqrt(3 * stats.f.ppf(_CONFIDENCE, 3, freedom))
    volume = 4 * np.pi / 3 * radius**3 * np.sqrt(abs(np.linalg.det(covariance)))
    return {
        "vol": np.full(len(depth), volume),
        "depth": limit(covariance, depth),
        "long": limit(covariance, orientations),
        "trans": limit(covariance, trans),
        "qlong": limit(moment_covariances, orientations),
        "qtrans": limit(moment_covariances, trans),
    }


def _head_centre(places: np.ndarray) -> np.ndarray:
    """Of the sphere that best fits the outermost vertices. A forward model does not record it."""
    middle = places.mean(axis=0)
    # Joggling lets the hull be found even if the vertices lie in a plane.
    hull = places[ConvexHull(places, qhull_options="QJ").vertices] - middle
    design = np.column_stack([2 * hull, np.ones(len(hull))])
    return middle + np.linalg.lstsq(design, np.sum(hull**2, axis=1), rcond=1e-6)[0][:3]
