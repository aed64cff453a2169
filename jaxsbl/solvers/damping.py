"""Damped Newton steps, as taken in γ, in a prior's unknowns, and in the directions of sources."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsbl.linalg import (
    brief_loop,
    epsilon,
    identity_like,
    loop_until_stopped,
    matmul,
    matvec,
    safe_divide,
    select,
    solve_positive,
)
from jaxsbl.model.problem import Problem

NEAR = 0.3
"""Further than this optimality from a stationary point, the Hessian is seldom positive definite."""

_FIRST_DAMPING, _DAMPING_AFTER_FAILURE, _DAMPING_FACTOR = 1e-3, 1e-2, 10.0
_MAX_FAILURES = 10
_USUAL_PIVOTS, _MAX_PIVOTS = 3, 8
# In support space an attempt costs far less than the scan around it, so a batch on an accelerator
# takes this many between scans.
_SUPPORT_SPACE_PACE = 5


class Descent(NamedTuple):
    """The state of `descend`."""

    point: Any
    damping: Array
    steps: Array
    failures: Array
    """Attempts since the last one that lowered the cost."""


class Attempt(NamedTuple):
    """Where a step led."""

    point: Any
    is_lower: Array
    is_useful: Array
    """Whether the next step may be bolder."""
    damping: Array
    """With which it was taken."""


def descend(
    problem: Problem,
    first: Any,
    attempt: Callable[[Descent], Attempt],
    unfinished: Callable[[Descent], Array],
    pace: int | None = None,
) -> Descent:
    """Keep the attempts that lower the cost, and damp the next one more after each that fails.

    ``pace`` is that of `linalg.loops.paced_loop`, if the usual one does not suit.
    """

    def advance(state: Descent) -> Descent:
        trial = attempt(state)
        bolder = jnp.maximum(trial.damping / _DAMPING_FACTOR, 10 * epsilon(state.damping))
        safer = jnp.maximum(trial.damping * _DAMPING_FACTOR, _DAMPING_AFTER_FAILURE)
        return Descent(
            point=select(trial.is_lower, trial.point, state.point),
            damping=jnp.where(trial.is_useful, bolder, safer),
            steps=state.steps + trial.is_lower,
            failures=jnp.where(trial.is_lower, 0, state.failures + 1),
        )

    def continues(state: Descent) -> Array:
        return unfinished(state) & (state.failures < _MAX_FAILURES)

    damping, zero = jnp.asarray(_FIRST_DAMPING, problem.rank.dtype), jnp.int32(0)
    pace = pace or (1 if problem.capacity is None else _SUPPORT_SPACE_PACE)
    start = Descent(first, damping, zero, zero)
    return loop_until_stopped(problem.stop, continues, advance, start, pace)


class Quadratic(NamedTuple):
    """A model of the cost, gᵀd + dᵀHd/2, for steps d that are at least ``lower``."""

    gradient: Array
    hessian: Array
    fallback: Array | None
    """Positive semidefinite, to replace an indefinite Hessian. Without it, that is damped more."""
    norms: Array
    """The square root of each unknown's Fisher information. An unknown with 0 is held."""
    lower: Array | None
    """None goes with no fallback."""


class Step(NamedTuple):
    change: Array
    solved: Array
    """Whether it is the minimum of the model, and not only the best that was met."""
    indefinite: Array
    """Whether the Hessian proved indefinite, and was replaced."""
    damping: Array


def newton_step(model: Quadratic, damping: Array) -> Step:
    """Minimise the model, with ``damping`` times the Fisher information added to its diagonal."""
    scale = safe_divide(1, model.norms)
    gradient, identity = model.gradient * scale, identity_like(model.hessian)
    hessian = model.hessian * scale * scale[:, None]
    if model.fallback is None or model.lower is None:
        step = _definite_minimum(hessian, gradient, damping)
        return step._replace(change=step.change * scale)
    fallback = model.fallback * scale * scale[:, None]
    lower = jnp.where(model.norms > 0, model.lower * model.norms, 0)
    step = _bounded_minimum(
        hessian + damping * identity, fallback + damping * identity, gradient, lower
    )
    # An unknown that reaches its bound must land on it exactly, so that a γ becomes 0.
    is_bound = (step.change <= lower) & (lower < 0)
    change = jnp.where(is_bound, model.lower, jnp.maximum(step.change * scale, model.lower))
    return step._replace(change=change, damping=damping)


def _definite_minimum(hessian: Array, gradient: Array, damping: Array) -> Step:
    """Raise the damping until the Hessian is positive definite."""

    def solve(failed: Step) -> Step:
        damping = jnp.where(
            failed.indefinite, jnp.maximum(5 * failed.damping, 1e-4), failed.damping
        )
        change = -solve_positive(hessian + damping * identity_like(hessian), gradient[:, None])[
            :, 0
        ]
        # A failed factorisation makes every entry NaN.
        return Step(change, ~jnp.isnan(change[0]), jnp.isnan(change[0]), damping)

    first = Step(gradient, jnp.array(False), jnp.array(False), damping)
    return brief_loop(
        lambda step: ~step.solved & (step.damping < 1e9), solve, first, usual=1, pace=1
    )


class _Pivoting(NamedTuple):
    best: Step
    least: Array
    """The model's value at the best step."""
    free: Array
    """The guess at which entries are off their bounds."""
    pivots: Array


def _bounded_minimum(hessian: Array, fallback: Array, gradient: Array, lower: Array) -> Step:
    """Guess which bounds hold, solve for the other entries, and correct the guess.

    The guesses can cycle, so this returns the best step that it meets.
    """

    def unfinished(state: _Pivoting) -> Array:
        return ~state.best.solved & (state.pivots < _MAX_PIVOTS)

    def pivot(state: _Pivoting) -> _Pivoting:
        (best, _, indefinite, damping), least, free, pivots = state
        matrix = jnp.where(indefinite, fallback, hessian)
        right = jnp.where(free, -gradient - matvec(matrix, jnp.where(free, 0, lower)), lower)
        reduced = jnp.where(free & free[:, None], matrix, identity_like(matrix))
        step = solve_positive(reduced, right[:, None])[:, 0]
        failed = jnp.isnan(step[0])

        feasible = jnp.maximum(step, lower)
        pull, feasible_pull = matmul(jnp.stack([step, feasible]), matrix)
        value = jnp.sum(feasible * (gradient + feasible_pull / 2))
        best, least = jnp.where(value < least, feasible, best), jnp.fmin(value, least)
        guess = jnp.where(failed, free, jnp.where(free, step > lower, gradient + pull < 0))
        done = jnp.where(failed, indefinite, jnp.all(guess == free))
        return _Pivoting(Step(best, done, indefinite | failed, damping), least, guess, pivots + 1)

    no, free = jnp.array(False), (lower < 0) | (gradient < 0)
    standing = Step(jnp.zeros_like(lower), no, no, jnp.zeros((), lower.dtype))
    first = _Pivoting(standing, jnp.zeros((), lower.dtype), free, jnp.int32(0))
    return brief_loop(unfinished, pivot, first, usual=_USUAL_PIVOTS, pace=_MAX_PIVOTS).best
