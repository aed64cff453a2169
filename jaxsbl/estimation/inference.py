"""What follows from given variances: the posterior, the cost and the model's covariance."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.filters import wiener
from jaxsbl.estimation.moments import moments
from jaxsbl.estimation.result import Fit, check_fitted
from jaxsbl.linalg import adjoint, identity_like, times_adjoint
from jaxsbl.model.evidence import cost_of
from jaxsbl.model.frames import whiten_model
from jaxsbl.model.inputs import (
    Covariance,
    Data,
    Inputs,
    check_dictionary,
    check_gamma,
    check_inputs,
)
from jaxsbl.model.priors import Blocks
from jaxsbl.model.scaling import scale
from jaxsbl.model.status import checked
from jaxsbl.model.whitening import whiten


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """The Gaussian posterior of the amplitudes. With bins, each array has a leading bins axis.

    Attributes
    ----------
    mean
        Of shape (atoms,) or (atoms, snapshots), like the data; ``None`` for a `Covariance`.
    variance
        Of shape (atoms,), the same for every snapshot.
    """

    mean: Array | None
    variance: Array


def posterior(dictionary: ArrayLike, data: Data, fit: Fit) -> Posterior:
    """The posterior of the amplitudes under a fit, for the fitted data or for other data."""
    return _posterior(*check_fitted(dictionary, data, fit))


def cost(
    dictionary: ArrayLike,
    data: Data,
    gamma: ArrayLike,
    noise: ArrayLike,
    prior: Blocks | None = None,
) -> Array:
    """log|Σ| + tr(Σ⁻¹ S) at ``gamma``, of shape (blocks,). The other arguments are `fit`'s."""
    inputs = check_inputs(dictionary, data, noise, prior)
    if noise is None or inputs.learn_rho:
        raise ValueError("cost needs values for noise and rho: only fit estimates them")
    return _cost(inputs, check_gamma("gamma", gamma, inputs))


def model_covariance(dictionary: ArrayLike, fit: Fit) -> Covariance:
    """The fitted Σ = noise + Σ_b γ_b Φ_b C Φ_bᴴ: what S would be were sources uncorrelated."""
    atoms = check_dictionary(dictionary)
    silence = jnp.zeros(atoms.shape[:-1], jnp.float32)
    return Covariance(_model_covariance(*check_fitted(atoms, silence, fit)), fit.snapshots)


@checked
def _posterior(inputs: Inputs, gamma: Array) -> tuple[Posterior, Array]:
    problem, parameters, units, status = scale(inputs, gamma)
    samples = inputs.add_bins(jnp.where(status == 0, inputs.data, 0))
    samples = samples.reshape(*samples.shape[:2], -1)[..., : 0 if inputs.is_covariance else None]
    # Samples in the atoms' units give the mean in the user's, so that a large one is written once.
    problem = replace(problem, data=whiten(problem.whitener, samples))
    mean, variance = moments(problem, parameters)
    variance = inputs.drop_bins(units.user_gamma(variance))
    if inputs.is_covariance:
        return Posterior(None, variance), status
    mean = mean.reshape(*variance.shape, *inputs.data.shape[variance.ndim :])
    return Posterior(mean, variance), status


@checked
def _cost(inputs: Inputs, gamma: Array) -> tuple[Array, Array]:
    problem, parameters, units, status = scale(inputs, gamma).shortened()
    value = cost_of(problem, parameters, whiten_model(problem, parameters))
    return units.user_cost(value, problem), status


@checked
def _model_covariance(inputs: Inputs, gamma: Array) -> tuple[Array, Array]:
    problem, parameters, units, status = scale(inputs, gamma)
    atoms = problem.dictionary.astype(problem.data.dtype)
    weighted, _ = wiener(
        problem, parameters._replace(gamma=units.user_gamma(parameters.gamma)), atoms
    )
    signal = times_adjoint(weighted, atoms)
    noise = units.user_noise(parameters.noise)
    if noise.ndim < 3:
        noise = noise.reshape(len(noise), -1, 1) * identity_like(signal)
    return inputs.drop_bins(noise + (signal + adjoint(signal)) / 2), status
