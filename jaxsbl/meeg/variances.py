"""Fitting the variances of whitened lead fields, and what follows from them."""

from dataclasses import replace
from numbers import Real
from typing import NamedTuple

import jax
import mne
import numpy as np

from jaxsbl.estimation.result import Fit
from jaxsbl.estimation.solving import fit_inputs
from jaxsbl.model.inputs import check_inputs
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.priors import Blocks
from jaxsbl.solvers.newton import Newton

# A few sources are padded to a multiple of this, so that most fits share one compiled program.
_SLOTS = 16
# Single precision serves up to this whitened power over the noise, and down to this tolerance.
_SINGLE_POWER, _SINGLE_TOL = 1e5, 1e-4


def check_alpha(alpha: float, noise_cov: mne.Covariance | None) -> float:
    if not (isinstance(alpha, Real) and 0 <= alpha < np.inf):
        raise ValueError(f"alpha must be a non-negative number or None, not {alpha!r}")
    if noise_cov is None:
        raise ValueError("alpha is a multiple of noise_cov, so it needs one: give both or neither")
    return float(alpha)


def fit_variances(
    dictionary: np.ndarray,
    data: np.ndarray,
    noise: float,
    size: int,
    solver: Newton,
    stacklevel: int,
) -> Fit:
    """`jaxsbl.fit` in white noise. ``stacklevel`` counts from this function, for any warning."""
    power = np.sum(data**2) / data.shape[1]
    double = bool(power > _SINGLE_POWER * noise or np.less(solver.tol, _SINGLE_TOL))

    @picks_precision
    def solve() -> Fit:
        inputs = check_inputs(dictionary, data, noise, Blocks(size))
        # This data is never a covariance by mistake, even if it is square and symmetric.
        return fit_inputs(replace(inputs, is_square=False), solver, None, False, stacklevel + 4)

    # Where single precision is sure to fall short, this spares compiling it.
    with jax.enable_x64(double):
        return jax.device_get(solve())


def padded_sources(dictionary: np.ndarray, orientations: int) -> np.ndarray:
    """The atoms of a few sources, or of none, followed by zeros."""
    columns, step = dictionary.shape[1], _SLOTS * orientations
    return np.pad(dictionary, [(0, 0), (0, -columns % step if columns else step)])


class Support(NamedTuple):
    """The active locations of a fit. Their number varies, so NumPy is quicker than compiling."""

    locations: np.ndarray
    atoms: np.ndarray
    """Whitened, with every orientation of each location."""
    gamma: np.ndarray
    """Of each atom."""
    noise: float

    @property
    def covariance(self) -> np.ndarray:
        """The whitened Σ."""
        return self.atoms * self.gamma @ self.atoms.T + self.noise * np.eye(len(self.atoms))

    def courses(self, data: np.ndarray) -> np.ndarray:
        """The posterior mean."""
        return (self.atoms * self.gamma).T @ np.linalg.solve(self.covariance, data)


def support(dictionary: np.ndarray, fit: Fit, orientations: int) -> Support:
    gamma = np.repeat(np.asarray(fit.gamma, float), fit.block_size)
    is_active = gamma.reshape(-1, orientations).any(axis=1)
    columns = is_active.repeat(orientations)
    return Support(
        np.flatnonzero(is_active), dictionary[:, columns], gamma[columns], float(fit.noise)
    )
