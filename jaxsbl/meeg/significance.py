"""How strong a source must be to count, judged by the data that the sources leave."""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import lsq_linear

from jaxsbl.meeg.sources import State, gain_of

_FALSE_ALARMS = 0.02
# Lead fields that span d directions offer chance about this times d² independent dipoles. The
# factor was checked on noise alone, with MEG and with EEG.
_DIPOLES = 30
# Whitening by an estimated covariance favours the directions in which it is too low, so its errors
# are those of this many times fewer samples. That too was measured on noise alone. Below the least
# freedom, the learned floor has replaced the covariance.
_NFREE_DISCOUNT, _LEAST_FREEDOM = 3, 8
# Few orientations are open to a source that is there already.
_TURNS = 10
# The part of a source's field that a wrong head model may leave for any other source to fit.
_HEAD_ERROR = 0.05
# The further part that a close neighbour may fit: if the source is a patch and not a point, and if
# it is held to vertices whose positions and normals are not its own.
_PATCH_ERROR, _VERTEX_ERROR = 0.25, 0.7
# The distances over which those parts fall off.
_PATCH_METRES, _VERTEX_METRES = 0.015, 0.01
# No error is blamed for a source this far from the others, with half their moment or more, and
# this many times the gain that it needs.
_APART_METRES, _UNMISTAKABLE = 0.02, 50
# If those errors explain this share of what a source fits, the rest includes the noise along a few
# atoms, whose power is about this.
_MOSTLY, _NOISE = 0.8, 3


class Counts(NamedTuple):
    """The samples of the data, and those behind the noise covariance. Either may be infinite."""

    samples: float
    nfree: float

    @property
    def most(self) -> float:
        """The most samples that the data is worth: the covariance's errors add to its own."""
        return 1 / max(1 / self.samples + 1 / self.nfree, float(np.finfo(np.float32).eps))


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
    return max(1 / max(distance, 1 / most), 1)


def chance_ratio(samples: float, reference: float, tests: float) -> float:
    """The ratio of two powers, of so many samples each, that noise seldom gives in any test."""
    return float(stats.f.isf(_FALSE_ALARMS / tests, samples, reference))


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
    nfree: float
    """The samples behind the noise covariance."""

    @property
    def least_gain(self) -> float:
        """The cost that a significant source saves."""
        return float(gain_of(self._ratio(self.dipoles)))

    def with_excess(self, excess: float) -> "Leftover":
        return self._replace(level=max(self.level, 1) * excess)

    @property
    def turning_ratio(self) -> float:
        """The data's power over the model's that justifies a further orientation of a source."""
        return self._ratio(_TURNS)

    @property
    def tol(self) -> float:
        """A change in the cost that moves no parameter by more than half its deviation."""
        return 0.25 / self.samples

    def _ratio(self, tests: float) -> float:
        reference = 1 / (1 / (self.samples * self.directions) + _NFREE_DISCOUNT / self.nfree)
        return max(self.level, 1) * chance_ratio(
            self.samples, max(reference, _LEAST_FREEDOM), tests
        )


def leftover(state: State, counts: Counts) -> Leftover:
    scene = state.scene
    # The fit has matched the data along the atoms, so those directions would flatter it.
    probes = scene.sensitivity - scene.sensitivity @ state.axes @ state.axes.T
    probes /= np.linalg.norm(probes) or 1
    errors, expected = probes @ scene.data, probes @ probes.T
    directions = 1 / (np.sum(expected**2) or 1)
    lead_fields, dipoles = scene.lead_fields, _DIPOLES * directions**2
    if not lead_fields.is_movable(lead_fields.allowed).any():
        turns = _TURNS if lead_fields.model.orientations > 1 else 1
        dipoles = min(dipoles, turns * lead_fields.is_free.sum())
    samples = effective_samples(errors, expected, counts.most)
    return Leftover(
        probes, float(np.sum(errors**2)), directions, samples, max(dipoles, 1), counts.nfree
    )


def baseline_excess(state: State, source: int, left: Leftover, covariance: np.ndarray) -> float:
    """How much more noise the user's covariance has along a source than along the average one.

    Shrinking a covariance flattens the sources that were active in the baseline too, such as the
    eyes. They would then stand out in every window.
    """
    filters = state.without(source).power_of(-1, state.atoms[:, state.owners == source]).T
    own, average = (
        np.sum(rows @ covariance * rows)
        for rows in (
            x @ state.scene.whitener for x in (filters / np.linalg.norm(filters), left.probes)
        )
    )
    # With many samples for each channel, the learned noise departs from it for better reasons.
    exponent = min(_NFREE_DISCOUNT * len(covariance) / left.nfree, 1)
    return max(float(own / average), 1) ** exponent if average > 0 else 1


def worth(state: State, source: int, without: State, left: Leftover) -> float:
    """The cost that a source saves, beyond what errors in stronger ones' lead fields could explain.

    Such an error leaves a part of a source's field unexplained, and that part has the source's own
    time course. ``without`` is the best fit of the other sources alone.
    """
    saved = without.cost - state.cost
    powers = np.bincount(state.owners, np.sum(state.courses**2, axis=1))
    is_other = powers[state.owners] > powers[source]
    if saved <= 0 or not is_other.any():
        return saved
    lead_fields, others = state.scene.lead_fields, state.sources.take(state.owners[is_other])
    is_movable = lead_fields.is_movable(others.locations)
    distances = np.linalg.norm(others.positions - state.sources.positions[source], axis=1)
    nearness = np.exp(-((distances / np.where(is_movable, _PATCH_METRES, _VERTEX_METRES)) ** 2) / 2)
    allowed = _HEAD_ERROR + np.where(is_movable, _PATCH_ERROR, _VERTEX_ERROR) * nearness
    # A deep source may have a small field and yet be as strong as a shallow one.
    moments = np.linalg.norm(state.sources.moments, axis=(1, 2))
    is_apart = distances > _APART_METRES
    is_as_strong = 2 * moments[source] > moments[state.owners[is_other]]
    if saved > _UNMISTAKABLE * left.least_gain and np.all(is_apart & is_as_strong):
        return saved

    _, strengths, courses = np.linalg.svd(without.residual - state.residual, full_matrices=False)
    excused, parents = 0.0, state.courses[is_other].T
    for course in (strengths[:, None] * courses)[:3]:
        rest = lsq_linear(parents, course, (-allowed, allowed), "bvls").fun
        excused += course @ course - rest @ rest
    share = excused / np.sum(strengths**2)
    return saved * (1 - share) if share < _MOSTLY else max(saved * (1 - share) - _NOISE, 0)
