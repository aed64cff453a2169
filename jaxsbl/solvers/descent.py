"""Damped Newton steps in γ ≥ 0 on a few blocks, with the rest of Σ held.

The blocks and the data are kept in the frame where the current Σ is I. A step δ then makes it
I + Z δ Zᴴ, which is well conditioned, and whose change in cost is exact even when it is far
below the rounding error of the cost itself.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    abs2,
    adjoint,
    cholesky_solve,
    diagonal,
    epsilon,
    identity_like,
    inner,
    matmul,
    matvec,
    safe_divide,
    safe_sqrt,
    select,
    solve_positive,
    times_adjoint,
)
from jaxsbl.model.curvature import curvature
from jaxsbl.model.evidence import optimality
from jaxsbl.model.problem import Problem

_FIRST_DAMPING, _DAMPING_AFTER_FAILURE, _DAMPING_FACTOR = 1e-3, 1e-2, 10.0
_MAX_FAILURES = 10
_MAX_PIVOTS = 8

# Further than this from a stationary point, the Hessian is seldom positive definite.
_NEAR = 0.3


class _Point(NamedTuple):
    gamma: Array
    columns: Array
    data: Array
    projections: Array
    s: Array
    q: Array

    @property
    def optimality(self) -> Array:
        return optimality(self.gamma, self.s, self.q)


class _Search(NamedTuple):
    point: _Point
    damping: Array
    steps: Array
    failures: Array


def descend(
    problem: Problem, columns: Array, data: Array, gamma: Array, tol: ArrayLike, max_steps: int
) -> Array:
    """Lower the cost over the γ of ``columns``, which like ``data`` are whitened by Σ."""
    # Columns of unit norm keep the fourth powers in the Hessian in range.
    norms = safe_sqrt(problem.per_block(abs2(columns)))
    columns = columns * problem.per_atom(safe_divide(1, norms))
    first = _point(problem, gamma * norms * norms, columns, data)

    def unfinished(search: _Search) -> Array:
        wanted = (search.point.optimality > tol) & (search.steps < max_steps)
        return wanted & (search.failures < _MAX_FAILURES)

    def attempt(search: _Search) -> _Search:
        step, solved = _newton_step(search.point, problem.size, search.damping)
        trial, change = _move(problem, search.point, step)
        lower = change < 0
        # A model whose minimum was not found can give endless tiny gains. Damping makes it easier.
        useful = lower & (solved | (trial.optimality < 0.9 * search.point.optimality))
        return _Search(
            point=select(lower, trial, search.point),
            damping=jnp.where(
                useful,
                jnp.maximum(search.damping / _DAMPING_FACTOR, 10 * epsilon(gamma)),
                jnp.maximum(search.damping * _DAMPING_FACTOR, _DAMPING_AFTER_FAILURE),
            ),
            steps=search.steps + lower,
            failures=jnp.where(lower, 0, search.failures + 1),
        )

    zero = jnp.int32(0)
    search = _Search(first, jnp.asarray(_FIRST_DAMPING, gamma.dtype), zero, zero)
    search = lax.while_loop(unfinished, attempt, search)
    moved = safe_divide(safe_divide(search.point.gamma, norms), norms)
    return jnp.where(search.steps > 0, moved, gamma)


def _point(problem: Problem, gamma: Array, columns: Array, data: Array) -> _Point:
    projections = matmul(adjoint(data), columns)
    s, q = problem.per_block(abs2(columns)), problem.per_block(abs2(projections))
    return _Point(gamma, columns, data, projections, s, q)


def _move(problem: Problem, point: _Point, step: Array) -> tuple[_Point, Array]:
    """The point after a step, and the change in cost."""
    addition = times_adjoint(point.columns * problem.per_atom(step), point.columns)
    both = jnp.concatenate([point.columns, point.data], axis=-1)
    factor, both = cholesky_solve(identity_like(addition) + addition, both)
    moved = _point(problem, point.gamma + step, *jnp.split(both, point.columns.shape[-1:], axis=-1))

    # Each squared pivot less 1, without having added the 1.
    pivots = diagonal(addition) - jnp.sum(abs2(jnp.tril(factor, -1)), axis=-1)
    cross_q = problem.per_block(inner(point.projections, moved.projections))
    return moved, jnp.sum(jnp.log1p(pivots)) - jnp.sum(step * cross_q)


def _newton_step(point: _Point, size: int, damping: Array) -> tuple[Array, Array]:
    """The step that minimises the cost's quadratic model over γ ≥ 0, and whether it was found."""
    # Scaling B as if q = s changes nothing at a stationary point. Away from one it makes the step
    # of a lone atom exact, where plain Newton would only grow a small γ by half.
    fisher, average = curvature(point.columns, point.projections, size)
    balance = safe_sqrt(safe_divide(point.s, point.q))
    average = average * balance * balance[:, None]
    exact = jnp.where(point.optimality < _NEAR, 2 * average - fisher, average)

    norms = safe_sqrt(diagonal(fisher))
    scale = safe_divide(1, norms)
    exact, average = (
        matrix * scale * scale[:, None] + damping * identity_like(matrix)
        for matrix in (exact, average)
    )
    lower = -point.gamma * norms
    step, solved = _bounded_minimum(exact, average, (point.s - point.q) * scale, lower)
    return jnp.where(step <= lower, -point.gamma, jnp.maximum(step * scale, -point.gamma)), solved


def _bounded_minimum(
    hessian: Array, fallback: Array, gradient: Array, lower: Array
) -> tuple[Array, Array]:
    """Minimise gᵀd + dᵀHd/2 over d ≥ ``lower``, by guessing which bounds hold and correcting.

    ``fallback`` replaces a Hessian that proves indefinite. The guesses can cycle, so this returns
    the best that it meets, and whether they settled.
    """

    def pivot(carry: tuple) -> tuple:
        best, least, free, indefinite, _, pivots = carry
        matrix = jnp.where(indefinite, fallback, hessian)
        right = jnp.where(free, -gradient - matvec(matrix, jnp.where(free, 0, lower)), lower)
        reduced = jnp.where(free & free[:, None], matrix, identity_like(matrix))
        step = solve_positive(reduced, right[:, None])[:, 0]
        failed = jnp.isnan(step).any()

        feasible = jnp.maximum(step, lower)
        pull, feasible_pull = matmul(jnp.stack([step, feasible]), matrix)
        value = jnp.sum(feasible * (gradient + feasible_pull / 2))
        best, least = jnp.where(value < least, feasible, best), jnp.fmin(value, least)
        guess = jnp.where(failed, free, jnp.where(free, step > lower, gradient + pull < 0))
        done = jnp.where(failed, indefinite, jnp.all(guess == free))
        return best, least, guess, indefinite | failed, done, pivots + 1

    free = (lower < 0) | (gradient < 0)
    carry: tuple = jnp.zeros_like(lower), jnp.zeros((), lower.dtype), free, False, False, 0
    carry = lax.while_loop(lambda carry: ~carry[4] & (carry[5] < _MAX_PIVOTS), pivot, carry)
    return carry[0], carry[4]
