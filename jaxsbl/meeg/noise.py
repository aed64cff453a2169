"""Learning the noise from the data, beside sources that are held.

    N = D C D + diag(floor) + β G Gᵀ + diag(excess)

C is the user's covariance, and the diagonal D² holds its level for each sensor type. The floor also
has a level for each type, and stands in for the small eigenvalues that a short baseline gets too
low. G Gᵀ is the covariance of independent dipoles all over the source space: the brain's
background, as far as C lacks it. The excess is 0 but for channels that are noisier than the rest.
Without C, the floor is learned for each channel. Fisher scoring finds the most likely levels.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from jaxsbl.meeg.rank import complement
from jaxsbl.meeg.sensors import Sensors
from jaxsbl.meeg.significance import chance_ratio, effective_samples

# The least noise, as a share of the data's power. Below it, Σ could not be factored.
_LEAST = 1e-9
# A channel's learned variance is drawn towards its type's, as if by this many samples.
_PRIOR_SAMPLES = 5
# A channel is set aside if it has this many times the variance that the others leave it. Without
# a covariance it takes more, since working channels differ too.
_CONTRADICTS, _CONTRADICTS_UNMEASURED = 20, 60
# Gains are seldom calibrated to better than a few percent, so a channel whose error has less than
# this share of its signal's power is not broken.
_CALIBRATION = 0.05
# The background has a level for the deeper half of the source space, and one for the shallower.
_DEPTHS = 2
# A channel gets an excess only with this many times its type's error, and only if less than this
# share of the other channels' errors has the same time course.
_NOISY, _SHARED = 2, 0.3
# The share of the noise above which a background must be sources.
_CROWDED = 0.9
_MOST_STEPS, _MOST_HALVINGS, _TOL = 12, 4, 0.2


class Noise(NamedTuple):
    """The terms of N, in scaled units."""

    levels: np.ndarray
    """Those of C by group, those of the floor by type, and β."""
    floor: np.ndarray
    """Of each channel, at a level of 1."""
    excess: np.ndarray
    is_bad: np.ndarray
    """Which channels contradict the rest."""

    def with_background(self, share: float) -> "Noise":
        return self._replace(
            levels=np.append(self.levels[:-_DEPTHS], share * self.levels[-_DEPTHS:])
        )


class _Held(NamedTuple):
    """What does not change while the noise is learned, in scaled units."""

    root: np.ndarray
    """Of the data's second moment."""
    signal: np.ndarray
    """The covariance that the sources add."""


class _Errors(NamedTuple):
    """What is left of each channel when the others predict it."""

    courses: np.ndarray
    """In units of the deviation that the model expects."""
    ratios: np.ndarray
    """Their powers."""
    variances: np.ndarray
    """Those that the model expects."""
    samples: float
    """The number of independent samples that they are worth."""


class NoiseModel:
    """Fits a `Noise` to data, and whitens by it. Its arguments are in the data's own units."""

    def __init__(
        self, sensors: Sensors, gain: np.ndarray, root: np.ndarray, samples: float
    ) -> None:
        """``gain`` is of the background, with the shape (locations, orientations, channels)."""
        self.sensors, self.samples = sensors, samples
        self.basis = complement(sensors.removed)
        if not self.basis.size:
            raise ValueError("projectors and rank leave nothing of the data to fit")
        self.backgrounds = _backgrounds(gain / sensors.scales)
        measured = self.basis.T @ (root / sensors.scales[:, None])
        self.power = np.sum(measured**2) / len(measured)
        covariance = sensors.covariance
        is_full = covariance is not None and np.any(covariance != np.diag(covariance.diagonal()))
        # A diagonal covariance is the floor's own shape, and needs no term beside it.
        self.covariance = covariance if is_full else np.zeros_like(self.backgrounds[0])
        self.groups = sensors.groups if is_full else sensors.groups[:0]

    @property
    def full_covariance(self) -> np.ndarray:
        """The user's covariance in the data's own units, or zeros if it is diagonal or absent."""
        return self.covariance * np.outer(self.sensors.scales, self.sensors.scales)

    def first_guess(self) -> Noise:
        covariance, size = self.sensors.covariance, len(self.basis)
        floor = np.ones(size) if covariance is None else covariance.diagonal()
        if len(self.groups):
            # A reference electrode has no variance in C, but has as much noise as any other.
            floor = np.maximum(floor, 0.1)
        floors = np.full(len(self.sensors.types), 0.1 if len(self.groups) else 1.0)
        levels = np.concatenate([np.ones(len(self.groups)), floors, [0.1] * _DEPTHS])
        return Noise(levels * (self.power or 1), floor, np.zeros(size), np.zeros(size, bool))

    def whitener(self, noise: Noise) -> np.ndarray:
        """Of shape (rank, channels). It is blind to the channels that are set aside."""
        return _whiten(self.matrix(noise), self._trusted(noise))[0] / self.sensors.scales

    def log_det(self, noise: Noise) -> float:
        """log|N| in scaled units, within the directions that the whitener keeps."""
        return _whiten(self.matrix(noise), self._trusted(noise))[1]

    def matrix(self, noise: Noise) -> np.ndarray:
        """N, in scaled units."""
        levels, floors = np.split(noise.levels[:-_DEPTHS], [len(self.groups)])
        deviations = np.sqrt(levels) @ self.groups
        diagonal = floors @ self.sensors.types * noise.floor + noise.excess
        diagonal += _LEAST * (self.power or 1)
        given = self.covariance * np.outer(deviations, deviations)
        return (
            given + np.diag(diagonal) + np.tensordot(noise.levels[-_DEPTHS:], self.backgrounds, 1)
        )

    def is_crowded(self, noise: Noise) -> bool:
        """Whether the background so outweighs the user's covariance that it must hold sources."""
        share = noise.levels[-_DEPTHS:].sum() / np.mean(self.matrix(noise).diagonal())
        return self.sensors.covariance is not None and share > _CROWDED

    def report(self, noise: Noise) -> np.ndarray:
        """Each type's level as a multiple of the covariance or, without one, each variance."""
        sensors = self.sensors
        if sensors.covariance is None:
            return self.matrix(noise).diagonal() * sensors.scales**2
        projector = self.basis @ self.basis.T
        learned, given = (
            sensors.types @ np.sum(projector @ matrix * projector, axis=1)
            for matrix in (self.matrix(noise._replace(excess=0 * noise.excess)), sensors.covariance)
        )
        return np.squeeze(learned / np.where(given > 0, given, np.nan))

    def learn(self, noise: Noise, root: np.ndarray, atoms: np.ndarray) -> Noise:
        """Improve on ``noise``, given the fields of the sources as the columns of ``atoms``."""
        if not self.power:
            return noise
        root, atoms = (columns / self.sensors.scales[:, None] for columns in (root, atoms))
        held = _Held(root, atoms @ atoms.T)
        noise = self._score(noise, held)
        precision = self._evaluate(noise._replace(excess=0 * noise.excess), held)[0]
        revised = self._with_excess(noise, precision, held)
        if self.sensors.covariance is None:
            revised = self._with_own_floors(revised, held)
        elif np.array_equal(revised.excess > 0, noise.excess > 0):
            return revised
        return self._score(revised, held)

    def _trusted(self, noise: Noise) -> np.ndarray:
        aside = np.eye(len(self.basis))[:, noise.is_bad]
        return complement(np.hstack([self.sensors.removed, aside])) if aside.size else self.basis

    def _evaluate(self, noise: Noise, held: _Held) -> tuple[np.ndarray, float]:
        """Σ⁻¹ within the measured directions, and the cost."""
        whitener, log_det = _whiten(self.matrix(noise) + held.signal, self.basis)
        return whitener.T @ whitener, log_det + np.sum((whitener @ held.root) ** 2)

    def _score(self, noise: Noise, held: _Held) -> Noise:
        precision, cost = self._evaluate(noise, held)
        for _ in range(_MOST_STEPS):
            step, saving = self._scoring_step(noise, precision, held.root)
            if saving < min(_TOL, 10 / self.samples):
                break
            for halvings in range(_MOST_HALVINGS):
                trial = noise._replace(levels=noise.levels + step / 2**halvings)
                trial_precision, trial_cost = self._evaluate(trial, held)
                if trial_cost < cost:
                    break
            else:
                break
            noise, precision, cost = trial, trial_precision, trial_cost
        return noise

    def _scoring_step(
        self, noise: Noise, precision: np.ndarray, root: np.ndarray
    ) -> tuple[np.ndarray, float]:
        """A step in the levels that keeps them positive, and the cost that it should save."""
        deviations = np.sqrt(noise.levels[: len(self.groups)]) @ self.groups
        derivatives = []
        for members in self.groups:
            half = self.covariance * np.outer(members / deviations, deviations) / 2
            derivatives.append(half + half.T)
        products = np.array(
            [
                *(precision @ derivative for derivative in derivatives),
                *(precision * (members * noise.floor) for members in self.sensors.types),
                *(precision @ self.backgrounds),
            ]
        )
        misfit = root @ (precision @ root).T - np.eye(len(precision))
        flat, turned = (x.reshape(len(x), -1) for x in (products, products.mT))
        information, descent = flat @ turned.T, flat @ misfit.ravel()

        # A level of C may only approach 0, since its root is differentiated. So may a floor, which
        # may be all the noise that there is in the null space of C.
        lowest = np.append(-0.97 * noise.levels[:-_DEPTHS], -noise.levels[-_DEPTHS:])
        scales = np.where(information.diagonal() > 0, information.diagonal(), np.inf) ** -0.5
        factor = np.linalg.cholesky(
            information * np.outer(scales, scales) + 1e-6 * np.eye(len(scales))
        )
        target = solve_triangular(factor, scales * (descent - information @ lowest), lower=True)
        step = lowest + scales * nnls(factor.T, target)[0]
        return step, descent @ step - step @ information @ step / 2

    def _errors(self, precision: np.ndarray, root: np.ndarray) -> _Errors:
        diagonal = precision.diagonal()
        variances = 1 / np.where(diagonal > 1e-12 * diagonal.max(), diagonal, np.inf)
        errors = precision @ root * np.sqrt(variances)[:, None]
        expected = precision * np.sqrt(np.outer(variances, variances))
        samples = effective_samples(errors, expected, self.samples)
        return _Errors(errors, np.sum(errors**2, axis=1), variances, samples)

    def _with_excess(self, noise: Noise, precision: np.ndarray, held: _Held) -> Noise:
        """Find the noisy channels, worst first, since each makes its neighbours look noisy too."""
        excess, is_bad = np.zeros_like(noise.excess), np.zeros_like(noise.is_bad)
        limit = _CONTRADICTS if len(self.groups) else _CONTRADICTS_UNMEASURED
        errors = self._errors(precision, held.root)
        for _ in range(self.basis.shape[1] // 5):
            ratios, samples = errors.ratios, errors.samples
            # The median of a few samples' power is below its mean, and worth a third of them.
            relative = self._against_type(ratios) * stats.chi2.median(samples) / samples
            worst = np.argmax(relative * (excess == 0))
            chance = chance_ratio(samples, samples * len(ratios) / 3, len(ratios))
            if relative[worst] < max(chance, _NOISY):
                break
            added = max(ratios[worst] - 1, ratios[worst] / 2) * errors.variances[worst]
            column, course = precision[worst], errors.courses[worst]
            precision = precision - np.outer(column, column) / (1 / added + column[worst])
            errors = self._errors(precision, held.root)
            # An error that the other channels still share is an artefact's, not this channel's.
            shared = np.sum((errors.courses @ course) ** 2) / ratios[worst]
            if shared > max(_SHARED, 4 / self.samples) * max(errors.ratios.sum(), ratios[worst]):
                break
            excess[worst] = added
            is_bad[worst] = (
                relative[worst] > limit and added > _CALIBRATION * held.signal[worst, worst]
            )
        return noise._replace(excess=excess, is_bad=is_bad)

    def _with_own_floors(self, noise: Noise, held: _Held) -> Noise:
        """One step of MacKay's rule in each channel's floor, under a prior whose centre is 1."""
        _, ratios, variances, samples = self._errors(self._evaluate(noise, held)[0], held.root)
        # The share of a channel's error that is its own noise is all that tells of that noise.
        floors = noise.levels[len(self.groups) : -_DEPTHS] @ self.sensors.types * noise.floor
        weights = samples * floors / np.where(variances > 0, variances, np.inf)
        floor = (weights * ratios * noise.floor + _PRIOR_SAMPLES) / (weights + _PRIOR_SAMPLES)
        return noise._replace(floor=floor)

    def _against_type(self, values: np.ndarray) -> np.ndarray:
        medians = np.array([np.median(values[members]) for members in self.sensors.types])
        return values / (np.where(medians > 0, medians, np.inf) @ self.sensors.types)


def _backgrounds(gain: np.ndarray) -> np.ndarray:
    """G Gᵀ at each depth, with a mean variance of 1. Deeper locations have weaker fields."""
    order = np.argsort(np.sum(gain**2, axis=(1, 2)), kind="stable")
    layers = [gain[layer].reshape(-1, gain.shape[2]) for layer in np.array_split(order, _DEPTHS)]
    return np.array([rows.T @ rows * rows.shape[1] / (np.sum(rows**2) or 1) for rows in layers])


def _whiten(matrix: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, float]:
    """A whitener of a covariance within the span of a basis, and its log-determinant there."""
    factor = np.linalg.cholesky(basis.T @ matrix @ basis)
    return solve_triangular(factor, basis.T, lower=True), 2 * np.log(factor.diagonal()).sum()
