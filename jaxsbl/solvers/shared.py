"""A Newton step in what all blocks share: ρ, and a common factor on γ.

The factor is there because γ must follow ρ. With it, alternating this step with one in γ converges
about as fast as stepping in everything at once.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    abs2,
    cholesky_whitener,
    diagonal,
    epsilon,
    gram,
    identity_like,
    inner,
    matmul,
    select,
    solve_positive,
    times_adjoint,
)
from jaxsbl.model.frames import View, covariance, sum_over_support, view_in
from jaxsbl.model.priors import correlation_derivatives, mix_blocks
from jaxsbl.model.problem import Parameters, Problem

LARGEST_RHO = 0.9999
_MAX_HALVINGS = 8
_NEAR = 0.3


def rho_bounds(rho: Array) -> tuple[Array, Array]:
    """The least and greatest factors on 1 − ρ."""
    return (1 - LARGEST_RHO) / (1 - rho), 1 / (1 - rho)


def is_free(gradient: Array, lower: Array, upper: Array) -> Array:
    """Whether each factor can move from 1 against its gradient, by more than rounding."""
    return jnp.where(gradient > 0, lower < 0.999, upper > 1 + 4 * epsilon(upper))


def step_shared(
    problem: Problem, parameters: Parameters, view: View, tol: ArrayLike
) -> tuple[Parameters, View, Array]:
    """Step if the distance from stationarity exceeds ``tol``. Returns that distance too."""
    gamma, noise, rho = parameters
    assert rho is not None
    whitened = view.of(problem)
    gradient, fisher, hessian = _derivatives(whitened, gamma, noise, rho, view.frame)
    lower, upper = jnp.array([(0, jnp.inf), rho_bounds(rho)], rho.dtype).T
    free = is_free(gradient, lower, upper) & (diagonal(fisher) > 0)
    gradient = jnp.where(free, gradient, 0)
    gap = jnp.abs(gradient[1]) / jnp.maximum(1, fisher[1, 1])

    matrices = jnp.where(free & free[:, None], jnp.stack([hessian, fisher]), identity_like(fisher))
    matrices += 1e-4 * diagonal(fisher) * identity_like(fisher)
    newton, scoring = solve_positive(matrices, -jnp.stack([gradient, gradient])[..., None])[..., 0]
    step = jnp.where((gap < _NEAR) & ~jnp.isnan(newton).any(), newton, scoring)
    # Stop at the first bound. No factor falls below a tenth at once: the model is poor near 0.
    room = jnp.where(step < 0, 1 - jnp.maximum(lower, 0.1), upper - 1)
    step /= jnp.max(jnp.abs(step) / room, where=is_free(-step, lower, upper), initial=1)

    def halve(carry: tuple) -> tuple:
        factors = jnp.where(free, jnp.clip(1 + step * 0.5 ** carry[2], lower, upper), 1)
        moved_rho = jnp.clip(rho + (1 - rho) * (1 - factors[1]), 0, LARGEST_RHO)
        trial = Parameters(gamma * factors[0], noise, moved_rho)
        change = cholesky_whitener(covariance(problem, trial, view))
        data = whitened.data
        misfit = jnp.sum(abs2(matmul(change.matrix, data)) - abs2(data))
        rounding = 4 * epsilon(data) * (jnp.sum(abs2(data)) + jnp.sum(problem.measured))
        lower_cost = jnp.sum(change.log_det) + misfit < rounding
        best = select(lower_cost, (trial, matmul(change.matrix, view.frame)), carry[0])
        return best, ~lower_cost, carry[2] + 1

    carry = (parameters, view.frame), gap > tol, 0
    best, _, _ = lax.while_loop(lambda carry: carry[1] & (carry[2] < _MAX_HALVINGS), halve, carry)
    return best[0], view_in(problem, best[1]), gap


def _derivatives(
    whitened: Problem, gamma: Array, noise: Array, rho: Array, frame: Array
) -> tuple[Array, Array, Array]:
    """The gradient, Fisher information and Hessian in the factors on γ and on 1 − ρ."""
    signal = (identity_like(frame) - noise[:, None, None] * gram(frame)) * jnp.any(gamma > 0)
    data, (slope, bend) = whitened.data, _rho_terms(whitened, gamma, rho)

    def pairs(matrices: list[Array]) -> Array:
        return jnp.array([[inner(a, b).sum() for a in matrices] for b in matrices])

    def cost_change(direction: Array) -> Array:
        return diagonal(direction).sum() - inner(matmul(direction, data), data).sum()

    fisher = pairs([signal, slope])
    hessian = 2 * pairs([matmul(signal, data), matmul(slope, data)]) - fisher
    gradient = jnp.stack([cost_change(signal), cost_change(slope)])
    return gradient, fisher, hessian.at[1, 1].add(cost_change(bend))


def _rho_terms(problem: Problem, gamma: Array, rho: Array) -> Array:
    """The first and second derivatives of the whitened Σ in the factor on 1 − ρ."""
    first, second = correlation_derivatives(problem.size, rho)

    def term(part: Problem, gamma: Array) -> Array:
        columns = part.columns(None, None)
        mixed = [mix_blocks(columns, c) for c in ((rho - 1) * first, (rho - 1) ** 2 * second)]
        return jnp.stack([times_adjoint(m * part.per_atom(gamma), columns) for m in mixed])

    return sum_over_support(problem, gamma, term, jnp.zeros_like(jnp.stack([problem.identity] * 2)))
