"""Dropping the blocks whose gain in evidence is not significant."""

from statistics import NormalDist

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    abs2,
    adjoint,
    cholesky_solve,
    diagonal,
    gram,
    identity_like,
    loop_until_stopped,
    matmul,
    sequential_on_cpu,
)
from jaxsbl.model.curvature import coherence
from jaxsbl.model.evidence import in_support
from jaxsbl.model.frames import whiten_model
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import Status, first_fault
from jaxsbl.solvers.driver import Solution, minimize
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.ridge import with_capacity
from jaxsbl.solvers.selection import largest

# The chance that noise alone keeps any block, if the blocks are independent and snapshots many.
_FALSE_ALARMS = 0.025

# Blocks more coherent than this may stand in for each other, so they are not dropped together.
_COUPLED = 0.1


def leading_blocks(solution: Solution, capacity: int) -> Array:
    """``capacity`` blocks: the support first, and the strongest of it."""
    gamma = solution.parameters.gamma
    if capacity == len(gamma):
        return jnp.arange(capacity, dtype=jnp.int32)
    supported = in_support(gamma, solution.s, solution.q)
    return largest(jnp.arctan(gamma * solution.s) + 2 * supported, capacity)


@sequential_on_cpu
def prune(problem: Problem, solution: Solution, tol: ArrayLike) -> Solution:
    """Drop the weakest insignificant blocks and refit, until every block left is significant."""
    return with_capacity(problem, solution.parameters.gamma, _prune, problem, solution, tol)


def _prune(capacity: int, problem: Problem, solution: Solution, tol: ArrayLike) -> Solution:
    # Under noise alone, twice a block's gain is the square of the positive part of a normal.
    threshold = NormalDist().inv_cdf(_FALSE_ALARMS / problem.blocks) ** 2 / 2
    blocks = leading_blocks(solution, capacity)
    leaders = problem.take(blocks).shortened()

    def thin(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
        parameters = carry[0].parameters
        kept = leaders.mask(parameters.gamma > 0)
        refit = minimize(Newton(tol), kept, parameters)
        frame = whiten_model(kept, refit.parameters).matrix
        gains, coupled = gains_and_coupling(kept.whitened(frame), refit.parameters)
        dropped = weakest(gains, coupled, gains < threshold)
        gamma = jnp.where(dropped, 0, refit.parameters.gamma)
        return refit._replace(parameters=refit.parameters._replace(gamma=gamma)), dropped.any()

    gamma = solution.parameters.gamma
    start = solution.parameters._replace(gamma=gamma * in_support(gamma, solution.s, solution.q))
    first = solution._replace(parameters=start).take(blocks)
    last, _ = loop_until_stopped(
        problem.stop, lambda carry: carry[1], thin, (first, jnp.array(True))
    )

    def spread(values: Array) -> Array:
        return jnp.zeros_like(gamma).at[blocks].set(values)

    # To second order, which is close for the weak blocks that found no place.
    lost = problem.nats * (gamma * solution.s).at[blocks].set(0) ** 2 / 2 > threshold
    status = first_fault(
        (solution.status != 0, solution.status),
        (last.status != 0, last.status),
        (lost.any(), Status.TOO_MANY_TO_PRUNE),
    )
    parameters = last.parameters._replace(gamma=spread(last.parameters.gamma))
    return Solution(
        parameters,
        last.cost,
        last.optimality,
        spread(last.s),
        spread(last.q),
        solution.steps,
        status,
    )


def gains_and_coupling(problem: Problem, parameters: Parameters) -> tuple[Array, Array]:
    """The log-evidence lost by dropping each block (inf off the support), and who is coupled.

    The problem is whitened by Σ.
    """
    columns = problem.columns(None, parameters.rho) * problem.per_atom(jnp.sqrt(parameters.gamma))
    rows = adjoint(columns).reshape(len(columns), problem.blocks, problem.size, problem.sensors)
    projections = matmul(adjoint(columns), problem.data)
    leverage = gram(rows)
    factor, residuals = cholesky_solve(
        identity_like(leverage) - leverage, projections.reshape(*rows.shape[:3], -1)
    )
    change = 2 * jnp.log(diagonal(factor)).sum(axis=(0, 2)) + abs2(residuals).sum(axis=(0, 2, 3))
    # A block so strong that 1 − leverage rounds to 0 gives NaN.
    known = (parameters.gamma > 0) & ~jnp.isnan(change)
    gains = jnp.where(known, problem.nats * change, jnp.inf)
    return gains, coherence(columns, problem.size) > _COUPLED


def weakest(gains: Array, coupled: Array, candidates: Array) -> Array:
    """The candidates that are not coupled to a weaker block."""
    order = jnp.arange(len(gains))
    weaker = (gains < gains[:, None]) | ((gains == gains[:, None]) & (order < order[:, None]))
    return candidates & ~jnp.any(coupled & weaker, axis=1)
