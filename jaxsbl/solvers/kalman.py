"""The Kalman filter and Rauch-Tung-Striebel smoother of a vector AR(1) process.

The measurements enter in information form, as J = Φᴴ Φ / noise and u = Φᴴ t / noise, so that no
step depends on the number of sensors. Covariances do not depend on u and have a pass of their own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    adjoint,
    diagonal,
    epsilon,
    gram,
    invert_positive,
    matmul,
    safe_sqrt,
    times_adjoint,
)
from jaxsbl.model.arrays import as_array, as_given, as_real, working_dtype
from jaxsbl.model.inputs import check_data
from jaxsbl.model.masks import filled
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.status import DOUBTFUL, Status, checked, first_fault, rounding_status


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Smoothed:
    """The posterior of the states given every observation.

    Attributes
    ----------
    mean
        Of shape (steps, states) or (steps, states, snapshots), like the observations.
    covariance
        Cov(x_m, x_m), of shape (steps, states, states).
    lag_one
        Cov(x_m+1, x_m), of shape (steps − 1, states, states).
    """

    mean: Array
    covariance: Array
    lag_one: Array


@picks_precision
def kalman_smoother(
    dictionaries: ArrayLike,
    observations: ArrayLike,
    gamma: ArrayLike,
    rho: ArrayLike,
    noise: ArrayLike,
) -> Smoothed:
    """Smooth x_m = ρ x_m−1 + u_m from t_m = Φ_m x_m + n_m, where each x_m is N(0, diag γ).

    Time and memory grow linearly with the number of steps.

    Parameters
    ----------
    dictionaries
        Φ_m, of shape (steps, sensors, states). For blocks of M atoms, Φ_m is ``Φ[:, m::M]``.
    observations
        t_m, of shape (steps, sensors) or (steps, sensors, snapshots). A sensor that is masked at
        a step was not measured then, and a snapshot that is masked throughout has a mean of 0.
    gamma
        The variance of each state, which may be 0; of shape (states,).
    rho
        In [0, 1].
    noise
        The positive variance of n_m: one number, or one for each step.

    Examples
    --------
    >>> import numpy as np, jaxsbl
    >>> ones = np.ones((3, 1, 1))
    >>> smoothed = jaxsbl.kalman_smoother(ones, [[1.0], [2.0], [5.0]], [1.0], rho=1.0, noise=1.0)
    >>> np.asarray(smoothed.mean).round(3).tolist()
    [[2.0], [2.0], [2.0]]
    """
    atoms = as_array("dictionaries", dictionaries)
    if atoms.ndim != 3 or not atoms.size:
        raise ValueError(
            f"dictionaries must have shape (steps, sensors, states), not {atoms.shape}"
        )
    samples = check_data(atoms.shape, as_given("observations", observations))
    if np.ma.is_masked(samples):
        atoms = _without_masked_sensors(atoms, np.ma.getmaskarray(samples))
    samples = as_array("observations", filled(samples))
    numbers = [as_real("gamma", gamma), as_real("rho", rho), as_real("noise", noise)]
    shapes = [number.shape for number in numbers]
    if shapes[:2] != [atoms.shape[2:], ()] or shapes[2] not in ((), atoms.shape[:1]):
        raise ValueError(
            f"for dictionaries of shape {atoms.shape}, gamma, rho and noise must have the shapes "
            f"{atoms.shape[2:]}, () and () or {atoms.shape[:1]}, not {shapes}"
        )
    return _kalman_smoother(atoms, samples, numbers)


def _without_masked_sensors(atoms: Array, mask: np.ndarray) -> Array:
    """The dictionaries with a row of zeros, which tells nothing, wherever a sensor is masked."""
    mask = mask.reshape(*atoms.shape[:2], -1)
    unmeasured = mask.all(axis=2, keepdims=True)
    if np.any(mask & ~unmeasured & ~mask.all(axis=(0, 1))):
        raise ValueError(
            "the mask of the observations must cover a sensor at a step in every snapshot, or a "
            "whole snapshot"
        )
    return jnp.where(unmeasured, 0, atoms)


@checked
def _kalman_smoother(atoms: Array, samples: Array, numbers: list[Array]) -> tuple[Smoothed, Array]:
    dtype = working_dtype(atoms, samples)
    gamma, rho, noise = (number.astype(jnp.finfo(dtype).dtype) for number in numbers)
    # States in units of their deviation keep everything in range, and let a variance be 0.
    deviations, weights = safe_sqrt(gamma), jnp.broadcast_to(noise**-0.5, len(atoms))[:, None, None]
    rows = adjoint(atoms.astype(dtype) * deviations * weights)
    observed = matmul(rows, samples.astype(dtype).reshape(*atoms.shape[:2], -1) * weights)

    information = gram(rows)
    covariances = smooth_covariances(information, jnp.ones_like(gamma), rho)
    mean = smooth_means(covariances, observed, rho)[0] * deviations[:, None]
    scale = deviations * deviations[:, None]
    # Inverting a matrix magnifies rounding by its diagonal times its inverse's.
    growth = diagonal(covariances.predicted_inverse + information) * diagonal(covariances.filtered)
    inverted = rounding_status(epsilon(gamma) * growth)
    # Observations far above the noise have lost some of its digits already.
    loudness = jnp.abs(samples).max() * weights.max()
    variances = diagonal(covariances.smoothed) * gamma
    underflows = jnp.any(gamma > 0) & (variances.max() < jnp.finfo(dtype).tiny / epsilon(gamma))
    status = first_fault(
        (~jnp.isfinite(atoms.sum()), Status.BAD_DICTIONARY),
        (~jnp.isfinite(samples.sum()), Status.BAD_DATA),
        (~jnp.all(jnp.isfinite(gamma) & (gamma >= 0)), Status.BAD_GAMMA),
        (~((rho >= 0) & (rho <= 1)), Status.BAD_RHO),
        (~jnp.all(jnp.isfinite(noise) & (noise > 0)), Status.BAD_NOISE),
        (underflows, Status.OUT_OF_RANGE),
        (inverted != 0, inverted),
        (epsilon(gamma) * loudness > DOUBTFUL, Status.NEEDS_64_BITS),
    )
    mean = mean.reshape(*mean.shape[:2], *samples.shape[2:])
    return Smoothed(mean, covariances.smoothed * scale, covariances.lag_one * scale), status


class Covariances(NamedTuple):
    """Matrices of shape (steps, states, states), but for one step less in ``lag_one``."""

    predicted_inverse: Array
    filtered: Array
    smoothed: Array
    lag_one: Array


def smooth_covariances(information: Array, gamma: Array, rho: Array) -> Covariances:
    """From J_m and a positive γ."""
    stationary = jnp.diag(gamma).astype(information.dtype)
    driving = (1 - rho) * (1 + rho) * stationary

    def forward(predicted: Array, information: Array) -> tuple[Array, tuple]:
        inverse = invert_positive(predicted)
        filtered = invert_positive(inverse + information)
        return rho**2 * filtered + driving, (inverse, filtered)

    def backward(later: Array, step: tuple) -> tuple[Array, tuple]:
        filtered, next_inverse = step
        gain = rho * matmul(filtered, next_inverse)
        lag_one = times_adjoint(later, gain)
        smoothed = filtered + matmul(gain, lag_one - rho * filtered)
        return smoothed, (smoothed, lag_one)

    _, (inverse, filtered) = lax.scan(forward, stationary, information)
    steps = filtered[:-1], inverse[1:]
    _, (smoothed, lag_one) = lax.scan(backward, filtered[-1], steps, reverse=True)
    return Covariances(inverse, filtered, jnp.concatenate([smoothed, filtered[-1:]]), lag_one)


def smooth_means(covariances: Covariances, observed: Array, rho: Array) -> tuple[Array, Array]:
    """From columns u_m, the means of x_m, and of its innovation over the innovation's variance."""
    matrices = covariances.predicted_inverse, covariances.filtered

    def forward(predicted: Array, step: tuple) -> tuple[Array, tuple]:
        inverse, filtered, observed = step
        mean = matmul(filtered, matmul(inverse, predicted) + observed)
        return rho * mean, (mean, predicted)

    def backward(later: Array, step: tuple) -> tuple[Array, tuple]:
        inverse, filtered, mean, predicted = step
        smoothed = mean + rho * matmul(filtered, later)
        score = matmul(inverse, smoothed - predicted)
        return score, (smoothed, score)

    zero = jnp.zeros_like(observed[0])
    _, filtered = lax.scan(forward, zero, (*matrices, observed))
    return lax.scan(backward, zero, (*matrices, *filtered), reverse=True)[1]
