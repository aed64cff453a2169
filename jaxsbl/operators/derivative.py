"""The cost of a fit with an operator, and the derivatives of that fit.

At a solution the weights w are the posterior mean, and each γ is the posterior second moment of its
block. Eliminating γ from the derivatives of those two conditions leaves a symmetric system in w.
The precisions move too, which is allowed for to first order by solving that system twice.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxsbl.linalg import abs2, inner, safe_divide
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.operators.estimates import Estimates
from jaxsbl.operators.probes import BATCH, DIFFERENTIABLE, draw, signs, smooth_probes
from jaxsbl.operators.ridge import Ridge, level_of, ridge_of
from jaxsbl.operators.steps import step_correlation
from jaxsbl.solvers.driver import Solution

# The cost is a sum over the whole support, so a few probes give it.
_COST_PROBES = 2
_TOLERANCE, _MOST_STEPS = 1e-4, 500


class Optimum(NamedTuple):
    parameters: Parameters
    cost: Array
    weights: Array
    """The posterior mean, in the units of the problem."""
    precisions: Array
    is_pooled: Array


def with_cost(
    problem: Problem, solution: Solution, weights: Array, estimates: Estimates
) -> Optimum:
    """The optimum, from a solution whose cost is only tr(Σ⁻¹ S)."""
    parameters = solution.parameters
    probes = signs(0, (_COST_PROBES, weights.shape[1]), weights.dtype)
    ridge = ridge_of(problem, parameters)
    log_det = ridge.log_det(probes)
    cost = solution.cost + log_det + problem.rank[0] * jnp.log(level_of(parameters))
    return Optimum(parameters, cost, weights, estimates.relative * ridge.norms, estimates.is_pooled)


@partial(jax.custom_jvp, nondiff_argnums=(3,))
def differentiable(
    problem: Problem, given: Parameters, optimum: Optimum, learns_noise: bool
) -> Optimum:
    """The optimum, as a function of the problem and of a given noise."""
    return optimum


@differentiable.defjvp
def _optimum_jvp(learns_noise: bool, primals: tuple, tangents: tuple) -> tuple[Optimum, Optimum]:
    problem, optimum = primals[0], differentiable(*primals, learns_noise)
    parameters, weights = optimum.parameters, optimum.weights
    # The change in the parameters before anything is learned again.
    given = jax.tree.map(jnp.zeros_like, parameters)
    given = given if learns_noise else given._replace(noise=tangents[1].noise)

    def along(function: partial, moving: Parameters) -> Array:
        return jax.jvp(function, (problem, parameters), (tangents[0], moving))[1]

    ridge, level = ridge_of(problem, parameters), level_of(parameters)
    push = jnp.sqrt(level) * along(partial(_scores, weights), given)
    solve = partial(_changes, problem, ridge, optimum, push)
    # At first the precisions follow only the noise, to which they are inversely proportional.
    _, gamma = solve(-level_of(given) / level * jnp.ones_like(ridge.norms))
    log_precisions = along(partial(_log_precisions, optimum.is_pooled), given._replace(gamma=gamma))
    moved, gamma = solve(log_precisions)
    moving = given._replace(gamma=gamma)

    if learns_noise:
        power = partial(_residual_power, parameters)
        residual, change = jax.jvp(power, (problem, weights), (tangents[0], moved))
        moving = moving._replace(noise=parameters.noise * safe_divide(change, residual))
    if parameters.prior is not None:
        moving = moving._replace(prior=_prior_change(problem, optimum, moved, gamma))
    # The cost is stationary in γ, and nearly so in anything else that was learned.
    cost = along(partial(_expected_cost, weights, _errors(ridge) * jnp.sqrt(level)), given)
    still = jnp.zeros_like(optimum.precisions)
    return optimum, Optimum(moving, cost, moved, still, tangents[2].is_pooled)


def _residual(problem: Problem, parameters: Parameters, weights: Array) -> Array:
    return problem.data[0].T - ridge_of(problem, parameters).apply(weights)


def _residual_power(parameters: Parameters, problem: Problem, weights: Array) -> Array:
    return abs2(_residual(problem, parameters, weights)).sum()


def _scores(weights: Array, problem: Problem, parameters: Parameters) -> Array:
    """Φᴴ Σ⁻¹ y if the weights are the posterior mean."""
    residual = _residual(problem, parameters, weights)
    return ridge_of(problem, parameters).adjoint(residual) / level_of(parameters)


def _log_precisions(is_pooled: Array, problem: Problem, parameters: Parameters) -> Array:
    ridge = ridge_of(problem, parameters)
    precisions = smooth_probes(ridge).precisions(ridge, is_pooled)
    return jnp.log(jnp.where(precisions > 0, precisions, 1) / level_of(parameters))


def _changes(
    problem: Problem, ridge: Ridge, optimum: Optimum, push: Array, log_precisions: Array
) -> tuple[Array, Array]:
    """The changes in the weights and in γ, for changes in the scores and the precisions."""
    deviation = jnp.sqrt(level_of(optimum.parameters))
    shrunk = safe_divide(optimum.weights / deviation, ridge.deviations)
    left, per_block = ridge.share_left(optimum.precisions), ridge.per_block
    stiffness = per_block(1 - left * left)

    def growth(change: Array) -> Array:
        """The relative change in γ that a change in the shrunk weights brings."""
        return safe_divide(2 * per_block(inner(shrunk, change).sum(axis=0)), stiffness)

    def product(vectors: Array) -> Array:
        coupling = shrunk * problem.per_atom(growth(ridge.balance * vectors))
        return ridge.balanced(vectors) - ridge.balance * coupling

    direct = -safe_divide(per_block(left * (1 - left) * log_precisions), stiffness)
    right = ridge.balance * (ridge.deviations * push + shrunk * problem.per_atom(direct))
    # Called by itself on a tangent, cg could not be transposed.
    change = ridge.balance * lax.custom_linear_solve(product, right, _solve, _solve)
    gamma = optimum.parameters.gamma * (growth(change) + direct)
    return deviation * ridge.deviations * change, gamma


def _solve(product: Callable, right: Array) -> Array:
    return cg(product, right, tol=_TOLERANCE, maxiter=_MOST_STEPS)[0]


def _prior_change(problem: Problem, optimum: Optimum, moved: Array, gamma: Array) -> Array:
    def learned(weights: Array, gamma: Array) -> Array:
        parameters = optimum.parameters._replace(gamma=gamma)
        ridge = ridge_of(problem, parameters)
        shrunk = safe_divide(weights * lax.rsqrt(level_of(parameters)), ridge.deviations)
        return step_correlation(problem, ridge, shrunk, optimum.precisions)

    return jax.jvp(learned, (optimum.weights, optimum.parameters.gamma), (moved, gamma))[1]


def _errors(ridge: Ridge) -> Array:
    """Rows whose outer products sum to about the posterior covariance of the weights."""
    return ridge.deviations * draw(ridge, 0, DIFFERENTIABLE, BATCH).shrunk / BATCH**0.5


def _expected_cost(
    weights: Array, errors: Array, problem: Problem, parameters: Parameters
) -> Array:
    """What EM minimises, whose gradient is that of the cost."""
    misfit = _residual_power(parameters, problem, weights)
    misfit += abs2(ridge_of(problem, parameters).apply(errors)).sum()
    return misfit / level_of(parameters) + problem.rank[0] * jnp.log(level_of(parameters))
