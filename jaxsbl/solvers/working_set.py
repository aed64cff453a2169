"""Newton's method in γ ≥ 0 on a few blocks, with the rest of Σ held.

The blocks and the data are kept whitened by the current Σ. A step δ then makes that I + Z δ Zᴴ,
which is well conditioned, and whose change in cost is exact even when it is far below the rounding
error of the cost itself.
"""

from typing import NamedTuple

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
    inner,
    matmul,
    safe_divide,
    safe_sqrt,
)
from jaxsbl.model.curvature import Curvature, curvature
from jaxsbl.model.evidence import optimality
from jaxsbl.model.problem import Problem
from jaxsbl.solvers.damping import NEAR, Attempt, Descent, Quadratic, descend, newton_step

_STEPS_AT_SADDLE = 60


class _Point(NamedTuple):
    gamma: Array
    columns: Array
    data: Array
    projections: Array
    s: Array
    q: Array
    optimality: Array
    may_be_saddle: ArrayLike = False
    """Whether the step to here began where the Hessian was indefinite."""
    momentum: ArrayLike = 0.0
    """That step, if it was leaving a saddle. On their own, those steps grow only slowly."""


def solve_working_set(
    problem: Problem,
    columns: Array,
    data: Array,
    gamma: Array,
    tol: ArrayLike,
    last_tol: ArrayLike,
    most_steps: int,
) -> Array:
    """Lower the cost over the γ of ``columns``, which like ``data`` are whitened by Σ.

    It takes up to ``most_steps`` towards an optimality of ``tol``. Within ``last_tol`` the fit
    would end, so there it goes on until it has left any saddle, which the gradient cannot tell from
    a minimum.
    """

    def unfinished(state: Descent) -> Array:
        point, steps = state.point, state.steps
        at_saddle = point.may_be_saddle & (point.optimality <= last_tol)
        return jnp.where(
            at_saddle, steps < _STEPS_AT_SADDLE, (point.optimality > tol) & (steps < most_steps)
        )

    def attempt(state: Descent) -> Attempt:
        point = state.point
        parts = curvature(point.columns, point.projections, problem.size)
        model = quadratic(parts, point.gamma, point.s, point.q, point.optimality)
        change, solved, indefinite, _ = newton_step(model, state.damping)
        momentum = point.momentum * (indefinite & (state.failures == 0))
        change = jnp.maximum(change + momentum, -point.gamma)
        trial, rise = _move(problem, point, change)
        momentum = jnp.where(indefinite & (trial.optimality <= last_tol), change, 0)
        # A model whose minimum was not found can give endless tiny gains. Damping makes it easier.
        is_useful = (rise < 0) & (solved | (trial.optimality < 0.9 * point.optimality))
        return Attempt(
            trial._replace(may_be_saddle=indefinite, momentum=momentum),
            rise < 0,
            is_useful,
            state.damping,
        )

    # Columns of unit norm keep the fourth powers in the Hessian in range.
    norms = safe_sqrt(problem.per_block(abs2(columns)))
    columns = columns * problem.per_atom(safe_divide(1, norms))
    first = _point(problem, gamma * norms * norms, columns, data)
    last = descend(problem, first._replace(momentum=jnp.zeros_like(gamma)), attempt, unfinished)
    return jnp.where(
        last.steps > 0, safe_divide(safe_divide(last.point.gamma, norms), norms), gamma
    )


def _point(problem: Problem, gamma: Array, columns: Array, data: Array) -> _Point:
    projections = matmul(adjoint(data), columns)
    s, q = problem.per_block(abs2(columns)), problem.per_block(abs2(projections))
    return _Point(gamma, columns, data, projections, s, q, optimality(gamma, s, q))


def _move(problem: Problem, point: _Point, step: Array) -> tuple[_Point, Array]:
    """The point after a step, and the rise in cost."""
    addition = gram(point.columns, problem.per_atom(step))
    both = jnp.concatenate([point.columns, point.data], axis=-1)
    factor, both = cholesky_solve(identity_like(addition) + addition, both)
    moved = _point(problem, point.gamma + step, *jnp.split(both, point.columns.shape[-1:], axis=-1))

    # Each squared pivot less 1, without having added the 1.
    pivots = diagonal(addition) - jnp.sum(abs2(jnp.tril(factor, -1)), axis=-1)
    cross_q = problem.per_block(inner(point.projections, moved.projections))
    return moved, jnp.sum(jnp.log1p(pivots)) - jnp.sum(step * cross_q)


def quadratic(parts: Curvature, gamma: Array, s: Array, q: Array, gap: Array) -> Quadratic:
    """The model of the cost for a step from ``gamma``, where the optimality is ``gap``."""
    # Scaling B as if q = s changes nothing at a stationary point. Away from one it makes the step
    # of a lone atom exact, where plain Newton would only grow a small γ by half.
    balance = safe_sqrt(safe_divide(s, q))
    average = parts.average * balance * balance[:, None]
    hessian = jnp.where(gap < NEAR, 2 * average - parts.fisher, average)
    return Quadratic(s - q, hessian, average, safe_sqrt(diagonal(parts.fisher)), -gamma)
