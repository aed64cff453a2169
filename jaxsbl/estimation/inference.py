"""What follows from given variances: the posterior, the cost and the model's covariance."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.estimation.filters import wiener
from jaxsbl.estimation.result import Fit, check_fitted
from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    identity_like,
    matmul,
    matvec,
    sequential_on_cpu,
    span_basis,
    times_adjoint,
)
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
from jaxsbl.model.priors import Blocks, correlation_root, mix_blocks
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import scale
from jaxsbl.model.status import checked
from jaxsbl.model.whitening import whiten
from jaxsbl.solvers.selection import largest, ridge_sizes, support_capacity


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
    problem = replace(problem, data=whiten(problem.whitener, samples / units.source))
    moments = _moments if _capacity(problem) is None else _moments_of_support
    mean, variance = moments(problem, parameters)
    variance = inputs.drop_bins(units.user_gamma(variance))
    if inputs.is_covariance:
        return Posterior(None, variance), status
    mean = mean.reshape(*variance.shape, *inputs.data.shape[variance.ndim :])
    return Posterior(mean * units.source, variance), status


def _moments(problem: Problem, parameters: Parameters) -> tuple[Array, Array]:
    """The scaled mean for each column of the problem's data, and the scaled variance."""
    problem = problem.shortened()
    frame = whiten_model(problem, parameters).matrix
    columns = problem.columns(frame, None)
    filters, _ = wiener(problem, parameters, columns)
    mean = matmul(adjoint(filters), matmul(frame, problem.data))
    return mean, _variance(problem, parameters, frame, columns, filters)


def _capacity(problem: Problem) -> int | None:
    """Blocks that hold the usual support, if that is a small part of the problem."""
    if sizes := ridge_sizes(problem):
        return sizes[-1]
    return support_capacity(problem) if problem.blocks > 4 * support_capacity(problem) else None


@jax.custom_jvp
@sequential_on_cpu
def _moments_of_support(problem: Problem, parameters: Parameters) -> tuple[Array, Array]:
    """`_moments`, at the cost of the support alone if that is small."""
    blocks = largest(parameters.gamma > 0, _capacity(problem) or 0)

    def spread(values: Array) -> Array:
        shape = len(values), problem.blocks * problem.size, *values.shape[2:]
        return jnp.zeros(shape, values.dtype).at[:, problem.atoms_of(blocks)].set(values)

    def support() -> tuple[Array, Array]:
        return jax.tree.map(spread, _moments(problem.take(blocks), parameters.take(blocks)))

    everything = partial(_moments, problem, parameters)
    return lax.cond(jnp.count_nonzero(parameters.gamma) <= len(blocks), support, everything)


@_moments_of_support.defjvp
def _moments_jvp(primals: tuple, tangents: tuple) -> tuple:
    """A γ of zero has a derivative too, but only its atoms' parts in the support's span count."""
    problem, parameters = primals
    if not (sizes := ridge_sizes(problem)):
        return jax.jvp(_moments, primals, tangents)
    basis = span_basis(problem.take(largest(parameters.gamma > 0, sizes[-1])).joined())

    def moments(problem: Problem, parameters: Parameters) -> tuple[Array, Array]:
        def in_span() -> tuple[Array, Array]:
            return _moments(problem.projected(basis), parameters)

        few = jnp.count_nonzero(parameters.gamma) <= sizes[-1]
        everything = partial(_moments, problem, parameters)
        return lax.cond(few, jax.checkpoint(in_span), jax.checkpoint(everything))

    return jax.jvp(moments, primals, tangents)


def _variance(
    problem: Problem, parameters: Parameters, frame: Array, columns: Array, filters: Array
) -> Array:
    prior = problem.per_atom(parameters.gamma)
    explained = column_sums(abs2(filters))

    # Prior less explained loses every digit for the atoms that the data pins down. Their variance
    # is also their filter's mean square error: noise passed, plus signal leaked or lost.
    shares = lax.stop_gradient(explained / jnp.where(prior > 0, prior, 1))
    pinned = lax.top_k(shares, min(problem.sensors, len(prior)))[1]
    chosen = adjoint(jnp.take_along_axis(filters, pinned[:, None, :], axis=2))
    errors = matmul(chosen, columns) - (pinned[..., None] == jnp.arange(len(prior)))
    if parameters.rho is not None:
        errors = mix_blocks(errors, correlation_root(problem.size, parameters.rho))
    passed = parameters.noise[:, None] * abs2(matmul(chosen, frame)).sum(axis=-1)
    exact = passed + matvec(abs2(errors), prior)
    # A maximum with 0 would halve the derivative at γ = 0.
    rest = jnp.where(explained > prior, 0, prior - explained)
    return jnp.put_along_axis(rest, pinned, exact, 1, inplace=False)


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
