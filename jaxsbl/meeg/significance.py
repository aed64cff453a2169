"""How strong a source must be to count, judged by the data that the sources leave."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import lsq_linear

from jaxsbl.meeg.sources import State, gain_of

_FALSE_ALARMS = 0.02
# Lead fields that span d directions offer chance about this times d² independent dipoles. The
# factor was measured on noise alone, with 32 to 306 channels.
_DIPOLES = 30
# Few orientations are open to a source that is there already.
_TURNS = 10
# The part of a source's field that a wrong head model may leave for any other source to fit.
_HEAD_ERROR = 0.05
# The further part that a close neighbour may fit: if the source is a patch and not a point, and if
# it is held to vertices whose positions and normals are not its own.
_PATCH_ERROR, _VERTEX_ERROR = 0.25, 0.7
_PATCH_METRES = 0.015


def effective_samples(errors: np.ndarray, expected: np.ndarray, most: float) -> float:
    """The independent samples that would leave errors @ errorsᵀ as far from ``expected`` as it is.

    A Wishart matrix of n samples whose mean is H differs from H by ((tr H)² + tr H²) / n in squared
    norm. Correlation in time adds to that distance, and so does a noise covariance of the wrong
    shape. Both make chance peaks higher, as fewer samples would.
    """
    observed = errors @ errors.T
    if not observed.any():
        return max(most, 1)
    observed, expected = observed / np.trace(observed), expected / np.trace(expected)
    distance = np.sum((observed - expected) ** 2) / (1 + np.sum(expected**2))
    return max(1 / max(distance, 1 / most, np.finfo(np.float32).eps), 1)


def chance_ratio(samples: float, directions: float, tests: float) -> float:
    """The ratio of one direction's power to that of the others which noise seldom reaches."""
    return float(stats.f.isf(_FALSE_ALARMS / tests, samples, samples * directions))


class Leftover(NamedTuple):
    """What the sources leave of the data, as the lead fields see it."""

    probes: np.ndarray
    """Rows that take whitened data to the leftover. White noise gives them a total power of 1."""
    level: float
    """The total power that the data gives them."""
    directions: float
    """The number of independent directions that they are worth."""
    samples: float
    """Likewise of samples."""
    dipoles: float
    """The number of independent sources that chance can choose from."""

    @property
    def least_gain(self) -> float:
        """The cost that a significant source saves."""
        return float(gain_of(self._ratio(self.dipoles)))

    @property
    def turning_ratio(self) -> float:
        """The data's power over the model's that justifies a further orientation of a source."""
        return self._ratio(_TURNS)

    @property
    def tol(self) -> float:
        """A change in the cost that moves no parameter by more than half its deviation."""
        return 0.25 / self.samples

    def _ratio(self, tests: float) -> float:
        return max(self.level, 1) * chance_ratio(self.samples, self.directions, tests)


def leftover(state: State, most_samples: float) -> Leftover:
    scene = state.scene
    # The fit has matched the data along the atoms, so those directions would flatter it.
    probes = scene.sensitivity - scene.sensitivity @ state.axes @ state.axes.T
    probes /= np.linalg.norm(probes) or 1
    errors, expected = probes @ scene.data, probes @ probes.T
    directions = 1 / (np.sum(expected**2) or 1)
    is_free = scene.lead_fields.is_free
    dipoles = min(_DIPOLES * directions**2, _TURNS ** (is_free.shape[1] > 1) * is_free.sum())
    if scene.lead_fields.is_movable(scene.lead_fields.allowed).any():
        dipoles = _DIPOLES * directions**2
    samples = effective_samples(errors, expected, most_samples)
    return Leftover(probes, float(np.sum(errors**2)), directions, samples, max(dipoles, 1))


def worth(state: State, source: int, without: State) -> float:
    """The cost that a source saves, beyond what errors in the others' lead fields could explain.

    Such an error leaves a part of a source's field unexplained, and that part has the source's own
    time course. ``without`` is the best fit of the other sources alone.
    """
    saved = without.cost - state.cost
    is_other = state.owners != source
    if saved <= 0 or not is_other.any():
        return saved
    lead_fields, others = state.scene.lead_fields, state.sources.take(state.owners[is_other])
    is_movable = lead_fields.is_movable(others.locations)
    reach = np.maximum(_PATCH_METRES, 2 * lead_fields.gaps(others.locations) * ~is_movable)
    distances = np.linalg.norm(others.positions - state.sources.positions[source], axis=1)
    nearness = np.exp(-((distances / reach) ** 2) / 2)
    allowed = _HEAD_ERROR + np.where(is_movable, _PATCH_ERROR, _VERTEX_ERROR) * nearness

    _, strengths, courses = np.linalg.svd(without.residual - state.residual, full_matrices=False)
    course = strengths[0] * courses[0]
    mixture = lsq_linear(state.courses[is_other].T, course, (-allowed, allowed), "bvls")
    excused = course @ course - mixture.fun @ mixture.fun
    return saved * (1 - excused / np.sum(strengths**2))
