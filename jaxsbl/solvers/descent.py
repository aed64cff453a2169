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
    loop_until_stopped,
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
_STEPS, _STEPS_AT_SADDLE = 4, 60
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
    may_be_saddle: Array
    """Whether the last step began where the Hessian was indefinite."""
    momentum: Array
    """The last step, if it was leaving a saddle. On their own, those steps grow only slowly."""


def descend(
    problem: Problem,
    columns: Array,
    data: Array,
    gamma: Array,
    tol: ArrayLike,
    final_tol: ArrayLike,
) -> Array:
    """Lower the cost over the γ of ``columns``, which like ``data`` are whitened by Σ.

    It takes a few steps towards an optimality of ``tol``. Within ``final_tol`` the fit would end,
    so there it goes on until it has left any saddle, which the gradient cannot tell from a minimum.
    """
    # Columns of unit norm keep the fourth powers in the Hessian in range.
    norms = safe_sqrt(problem.per_block(abs2(columns)))
    columns = columns * problem.per_atom(safe_divide(1, norms))
    first = _point(problem, gamma * norms * norms, columns, data)

    def unfinished(search: _Search) -> Array:
        gap = search.point.optimality
        at_saddle = search.may_be_saddle & (gap <= final_tol) & (search.steps < _STEPS_AT_SADDLE)
        wanted = ((gap > tol) & (search.steps < _STEPS)) | at_saddle
        return wanted & (search.failures < _MAX_FAILURES)

    def attempt(search: _Search) -> _Search:
        step, solved, indefinite = _newton_step(search.point, problem.size, search.damping)
        step = jnp.maximum(step + indefinite * search.momentum, -search.point.gamma)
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
            may_be_saddle=jnp.where(lower, indefinite, search.may_be_saddle),
            momentum=jnp.where(lower & indefinite & (trial.optimality <= final_tol), step, 0),
        )

    zero = jnp.int32(0)
    search = _Search(
        first,
        jnp.asarray(_FIRST_DAMPING, gamma.dtype),
        zero,
        zero,
        jnp.array(False),
        jnp.zeros_like(gamma),
    )
    search = loop_until_stopped(problem.stop, unfinished, attempt, search)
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


class _Step(NamedTuple):
    change: Array
    solved: Array
    """Whether it is the minimum of the quadratic model, and not only the best that was met."""
    indefinite: Array
    """Whether the Hessian proved indefinite, and was replaced."""


def _newton_step(point: _Point, size: int, damping: Array) -> _Step:
    """The step that minimises the cost's quadratic model over γ ≥ 0."""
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
    step = _bounded_minimum(exact, average, (point.s - point.q) * scale, lower)
    change = jnp.maximum(step.change * scale, -point.gamma)
    return step._replace(change=jnp.where(step.change <= lower, -point.gamma, change))


class _Pivoting(NamedTuple):
    best: _Step
    least: Array
    """The model's value at the best step."""
    free: Array
    """The guess at which entries are off their bounds."""
    pivots: Array


def _bounded_minimum(hessian: Array, fallback: Array, gradient: Array, lower: Array) -> _Step:
    """Minimise gᵀd + dᵀHd/2 over d ≥ ``lower``, by guessing which bounds hold and correcting.

    ``fallback`` replaces a Hessian that proves indefinite. The guesses can cycle, so this returns
    the best that it meets.
    """

    def unfinished(state: _Pivoting) -> Array:
        return ~state.best.solved & (state.pivots < _MAX_PIVOTS)

    def pivot(state: _Pivoting) -> _Pivoting:
        (best, _, indefinite), least, free, pivots = state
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
        return _Pivoting(_Step(best, done, indefinite | failed), least, guess, pivots + 1)

    no, free = jnp.array(False), (lower < 0) | (gradient < 0)
    standing = _Step(jnp.zeros_like(lower), no, no)
    first = _Pivoting(standing, jnp.zeros((), lower.dtype), free, jnp.int32(0))
    return lax.while_loop(unfinished, pivot, first).best
