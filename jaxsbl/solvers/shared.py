"""A Newton step in what all blocks share: the noise, ρ, and a common factor on γ.

The factor is there because γ must follow the other two. With it, alternating this step with one
in γ converges about as fast as stepping in everything at once.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    Whitener,
    abs2,
    adjoint,
    cholesky_whitener,
    diagonal,
    epsilon,
    gram,
    identity_like,
    inner,
    matmul,
    select,
    solve_positive,
)
from jaxsbl.model.evidence import covariance_of_support, sum_over_support
from jaxsbl.model.priors import correlation_derivatives, mix_blocks
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import ZERO_NOISE

LARGEST_RHO = 0.9999
_MAX_HALVINGS = 8
_NEAR = 0.3


def shared_bounds(problem: Problem, parameters: Parameters) -> tuple[Array, Array]:
    """The least and greatest factors on γ, on 1 − ρ and on each bin's noise; 1 for a fixed one."""
    one = jnp.ones_like(parameters.noise)
    lower, upper = [0 * one[:1], one[:1], one], [jnp.inf * one[:1], one[:1], one]
    if problem.learn_rho and parameters.rho is not None:
        lower[1], upper[1] = (one[:1] * end / (1 - parameters.rho) for end in (1 - LARGEST_RHO, 1))
    if problem.learn_noise:
        lower[2], upper[2] = ZERO_NOISE * problem.least_noise / parameters.noise, jnp.inf * one
    return jnp.concatenate(lower), jnp.concatenate(upper)


def is_free(gradient: Array, lower: Array, upper: Array) -> Array:
    """Whether each factor can move from 1 against its gradient, by more than rounding."""
    return jnp.where(gradient > 0, lower < 0.999, upper > 1 + 4 * epsilon(upper))


def step_shared(
    problem: Problem, parameters: Parameters, whitener: Whitener, tol: ArrayLike
) -> tuple[Parameters, Whitener, Array]:
    """Step if the distance from stationarity exceeds ``tol``. Returns that distance too."""
    data = matmul(whitener.matrix, problem.data)
    gradient, fisher, hessian = _derivatives(problem, parameters, whitener.matrix, data)
    lower, upper = shared_bounds(problem, parameters)
    free = is_free(gradient, lower, upper) & (diagonal(fisher) > 0)
    gradient = jnp.where(free, gradient, 0)
    gap = jnp.max(jnp.abs(gradient[1:]) / jnp.maximum(1, diagonal(fisher)[1:]))

    matrices = jnp.where(free & free[:, None], jnp.stack([hessian, fisher]), identity_like(fisher))
    matrices += 1e-4 * diagonal(fisher) * identity_like(fisher)
    newton, scoring = solve_positive(matrices, -jnp.stack([gradient, gradient])[..., None])[..., 0]
    step = jnp.where((gap < _NEAR) & ~jnp.isnan(newton).any(), newton, scoring)
    # Stop at the first bound. No factor falls below a tenth at once: the model is poor near 0.
    room = jnp.where(step < 0, 1 - jnp.maximum(lower, 0.1), upper - 1)
    step /= jnp.max(jnp.abs(step) / room, where=is_free(-step, lower, upper), initial=1)

    def halve(carry: tuple) -> tuple:
        factors = jnp.clip(1 + step * 0.5 ** carry[2], lower, upper)
        trial = _rescale(problem, parameters, jnp.where(free, factors, 1))
        change = cholesky_whitener(covariance_of_support(problem, trial, whitener.matrix))
        misfit = jnp.sum(abs2(matmul(change.matrix, data)) - abs2(data))
        rounding = 4 * epsilon(data) * (jnp.sum(abs2(data)) + jnp.sum(problem.rank))
        unmeasured = (problem.sensors - problem.rank) * jnp.log(trial.noise / parameters.noise)
        lower_cost = jnp.sum(change.log_det - unmeasured) + misfit < rounding
        moved = Whitener(matmul(change.matrix, whitener.matrix), whitener.log_det + change.log_det)
        best = select(lower_cost, (trial, moved), carry[0])
        return best, ~lower_cost, carry[2] + 1

    carry = (parameters, whitener), gap > tol, 0
    best, _, _ = lax.while_loop(lambda carry: carry[1] & (carry[2] < _MAX_HALVINGS), halve, carry)
    return *best, gap


def _rescale(problem: Problem, parameters: Parameters, factors: Array) -> Parameters:
    gamma, noise, rho = parameters
    if problem.learn_rho and rho is not None:
        rho = jnp.clip(rho + (1 - rho) * (1 - factors[1]), 0, LARGEST_RHO)
    return Parameters(gamma * factors[0], noise * factors[2:], rho)


def _derivatives(
    problem: Problem, parameters: Parameters, frame: Array, data: Array
) -> tuple[Array, Array, Array]:
    """The gradient, Fisher information and Hessian in the factors."""
    noise = parameters.noise[:, None, None] * gram(frame)
    signal = identity_like(noise) - noise
    noise *= jnp.any(problem.whitener != 0, axis=-1, keepdims=True)
    signal *= jnp.any(parameters.gamma > 0)
    slope, bend = _rho_terms(problem, parameters, frame)

    # In each bin Σ moves in three directions. ``tie`` says which factor drives each.
    bins = len(data)
    directions = jnp.stack([signal, slope, noise], axis=1)
    driven = jnp.stack([jnp.zeros(bins, int), jnp.ones(bins, int), 2 + jnp.arange(bins)], axis=1)
    tie = jax.nn.one_hot(driven, bins + 2, dtype=parameters.noise.dtype)

    def pairs(matrices: Array) -> Array:
        # On a CPU, these nine sums are faster than `gram` of three long rows.
        each = jnp.unstack(matrices.reshape(bins, 3, -1), axis=1)
        local = jnp.array([[inner(a, b).sum(axis=-1) for a in each] for b in each]).T
        return matmul(tie.reshape(-1, bins + 2).T, matmul(local, tie).reshape(-1, bins + 2))

    pushed = matmul(directions, data[:, None])
    gradient = diagonal(directions).sum(-1) - inner(pushed, data[:, None]).sum((-2, -1))
    fisher = pairs(directions)
    bending = diagonal(bend).sum() - inner(matmul(bend, data), data).sum()
    hessian = (2 * pairs(pushed) - fisher).at[1, 1].add(bending)
    return jnp.sum(gradient[..., None] * tie, axis=(0, 1)), fisher, hessian


def _rho_terms(problem: Problem, parameters: Parameters, frame: Array) -> Array:
    """The first and second derivatives of the whitened Σ in the factor on 1 − ρ."""
    zeros, rho = jnp.zeros((2, *frame.shape), frame.dtype), parameters.rho
    if not problem.learn_rho or rho is None:
        return zeros
    first, second = correlation_derivatives(problem.size, rho)

    def term(part: Problem, gamma: Array) -> Array:
        columns = part.columns(frame, None)
        mixed = [mix_blocks(columns, c) for c in ((rho - 1) * first, (rho - 1) ** 2 * second)]
        return jnp.stack([matmul(m * part.per_atom(gamma), adjoint(columns)) for m in mixed])

    return sum_over_support(problem, parameters.gamma, term, zeros)
