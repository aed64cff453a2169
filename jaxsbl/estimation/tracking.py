"""Tracking amplitudes that change from step to step, with a dictionary that may change too."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import adjoint, diagonal, epsilon, gram, matmul, safe_divide, safe_sqrt
from jaxsbl.model.arrays import as_array, as_given, as_real, is_complex, working_dtype
from jaxsbl.model.inputs import check_data
from jaxsbl.model.masks import filled
from jaxsbl.model.precision import keep_double, picks_precision
from jaxsbl.model.priors import is_correlation
from jaxsbl.model.status import DOUBTFUL, Status, checked, first_fault, rounding_status
from jaxsbl.solvers import kalman


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Filtered:
    """The posterior of each state given the observations up to its own step.

    Attributes
    ----------
    mean
        Of shape (steps, states) or (steps, states, snapshots), like the observations.
    covariance
        Of shape (steps, states, states).
    """

    mean: Array
    covariance: Array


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
        Real or complex, with |ρ| ≤ 1.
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
    return _smoother(_check_model(dictionaries, observations, gamma, rho, noise))


@picks_precision
def kalman_filter(
    dictionaries: ArrayLike,
    observations: ArrayLike,
    gamma: ArrayLike,
    rho: ArrayLike,
    noise: ArrayLike,
    *,
    init: Filtered | Smoothed | None = None,
) -> Filtered:
    """The forward half of `kalman_smoother`, which takes the same arguments.

    Parameters
    ----------
    init
        The result for the steps just before these, to continue from. γ, ρ and the noise may have
        changed since. A state whose γ was 0 then starts from its prior.

    Examples
    --------
    >>> import numpy as np, jaxsbl
    >>> tracked = None
    >>> for sample in [1.0, 2.0, 5.0]:
    ...     tracked = jaxsbl.kalman_filter([[[1.0]]], [[sample]], [1.0], 1.0, 1.0, init=tracked)
    ...     print(np.round(tracked.mean[-1], 3))
    [0.5]
    [1.]
    [2.]
    """
    model = _check_model(dictionaries, observations, gamma, rho, noise)
    if init is None:
        return _filter(model, None)
    if not isinstance(init, Filtered | Smoothed):
        raise ValueError(f"init must be a result of kalman_filter, not {type(init).__name__}")
    keep_double(init.covariance)
    states = model.atoms.shape[2]
    shapes = (states, *model.samples.shape[2:]), (states, states)
    earlier = Filtered(as_array("init", init.mean), as_array("init", init.covariance))
    if (earlier.mean.shape[1:], earlier.covariance.shape[1:]) != shapes:
        raise ValueError(
            f"each step of init must have a mean and a covariance of the shapes {shapes}, not "
            f"{earlier.mean.shape[1:]} and {earlier.covariance.shape[1:]}"
        )
    return _filter(model, earlier)


class _Model(NamedTuple):
    """The user's arguments."""

    atoms: Array
    samples: Array
    gamma: Array
    rho: Array
    noise: Array

    def in_one_precision(self, *others: Array) -> "_Model":
        dtype = working_dtype(self.atoms, self.samples)
        if any(map(is_complex, (self.rho, *others))):
            dtype = jnp.promote_types(dtype, jnp.complex64)
        real = jnp.finfo(dtype).dtype
        return _Model(
            *map(
                jnp.astype,
                self,
                (dtype, dtype, real, dtype if is_complex(self.rho) else real, real),
            )
        )

    def measurements(self) -> tuple[Array, Array]:
        """J_m and u_m. States in units of their deviation stay in range, and a γ may be 0."""
        weights = jnp.broadcast_to(self.noise**-0.5, len(self.atoms))[:, None, None]
        rows = adjoint(self.atoms * safe_sqrt(self.gamma) * weights)
        return gram(rows), matmul(rows, self.samples.reshape(*self.atoms.shape[:2], -1) * weights)

    def user_mean(self, mean: Array) -> Array:
        mean *= safe_sqrt(self.gamma)[:, None]
        return mean.reshape(*mean.shape[:2], *self.samples.shape[2:])

    def user_covariance(self, covariance: Array) -> Array:
        return covariance * safe_sqrt(self.gamma) * safe_sqrt(self.gamma)[:, None]


def _check_model(
    dictionaries: ArrayLike,
    observations: ArrayLike,
    gamma: ArrayLike,
    rho: ArrayLike,
    noise: ArrayLike,
) -> _Model:
    atoms = as_array("dictionaries", dictionaries)
    if atoms.ndim != 3 or not atoms.size:
        raise ValueError(
            f"dictionaries must have shape (steps, sensors, states), not {atoms.shape}"
        )
    samples = check_data(atoms.shape, as_given("observations", observations))
    if np.ma.is_masked(samples):
        atoms = _without_masked_sensors(atoms, np.ma.getmaskarray(samples))
    samples = as_array("observations", filled(samples))
    numbers = [as_real("gamma", gamma), as_array("rho", rho), as_real("noise", noise)]
    shapes = [number.shape for number in numbers]
    if shapes[:2] != [atoms.shape[2:], ()] or shapes[2] not in ((), atoms.shape[:1]):
        raise ValueError(
            f"for dictionaries of shape {atoms.shape}, gamma, rho and noise must have the shapes "
            f"{atoms.shape[2:]}, () and () or {atoms.shape[:1]}, not {shapes}"
        )
    return _Model(atoms, samples, *numbers)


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
def _smoother(model: _Model) -> tuple[Smoothed, Array]:
    model = model.in_one_precision()
    information, observed = model.measurements()
    matrices = kalman.smooth_covariances(information, jnp.ones_like(model.gamma), model.rho)
    mean = model.user_mean(kalman.smooth_means(matrices, observed, model.rho)[0])
    covariance, lag_one = map(model.user_covariance, (matrices.smoothed, matrices.lag_one))
    return Smoothed(mean, covariance, lag_one), _status(model, information, matrices, covariance)


@checked
def _filter(model: _Model, earlier: Filtered | None) -> tuple[Filtered, Array]:
    model = model.in_one_precision(*jax.tree.leaves(earlier))
    information, observed = model.measurements()
    mean, covariance = (None, None) if earlier is None else _first_state(model, earlier)
    ones = jnp.ones_like(model.gamma)
    matrices = kalman.filter_covariances(information, ones, model.rho, covariance)
    mean = model.user_mean(kalman.filter_means(matrices, observed, model.rho, mean)[0])
    covariance = model.user_covariance(matrices.filtered)
    status = _status(model, information, matrices, covariance)
    is_finite = jnp.isfinite(sum(x[-1].sum() for x in jax.tree.leaves(earlier)))
    return Filtered(mean, covariance), first_fault((~is_finite, Status.BAD_INIT), (True, status))


def _first_state(model: _Model, earlier: Filtered) -> tuple[Array, Array]:
    """The predicted mean and covariance one step after ``earlier``, in units of the deviations."""
    mean, covariance = (x[-1].astype(model.atoms.dtype) for x in (earlier.mean, earlier.covariance))
    scale = safe_divide(diagonal(covariance) > 0, safe_sqrt(model.gamma))
    covariance = covariance * scale * scale[:, None] + jnp.diag(scale == 0)
    mean = model.rho * mean.reshape(len(scale), -1) * scale[:, None]
    return mean, kalman.predicted_covariance(covariance, jnp.ones_like(scale), model.rho)


def _status(
    model: _Model, information: Array, matrices: kalman.Forward | kalman.Covariances, result: Array
) -> Array:
    """Of a result whose covariances, in the user's units, are ``result``."""
    atoms, samples, gamma, rho, noise = model
    # Inverting a matrix magnifies rounding by its diagonal times its inverse's.
    growth = diagonal(matrices.predicted_inverse + information) * diagonal(matrices.filtered)
    inverted = rounding_status(epsilon(gamma) * growth)
    # Observations far above the noise have lost some of its digits already.
    loudness = jnp.abs(samples).max() * noise.min() ** -0.5
    least = jnp.finfo(gamma.dtype).tiny / epsilon(gamma)
    return first_fault(
        (~jnp.isfinite(atoms.sum()), Status.BAD_DICTIONARY),
        (~jnp.isfinite(samples.sum()), Status.BAD_DATA),
        (~jnp.all(jnp.isfinite(gamma) & (gamma >= 0)), Status.BAD_GAMMA),
        (~is_correlation(rho), Status.BAD_RHO),
        (~jnp.all(jnp.isfinite(noise) & (noise > 0)), Status.BAD_NOISE),
        (jnp.any(gamma > 0) & (diagonal(result).max() < least), Status.OUT_OF_RANGE),
        (inverted != 0, inverted),
        (epsilon(gamma) * loudness > DOUBTFUL, Status.NEEDS_64_BITS),
    )
