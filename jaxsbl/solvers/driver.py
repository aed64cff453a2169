"""The loop that runs any solver until it converges."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxsbl.linalg import abs2, diagonal, epsilon, loop_until_stopped, safe_divide
from jaxsbl.model.evidence import evaluate, optimality
from jaxsbl.model.frames import View, refine_view, view_in
from jaxsbl.model.precision import is_single
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import Status, first_fault
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.shared import step_shared

_RUNNING = -1
# A model with this many times the data's power can fit it only by terms that cancel.
_CANCELLING = 4


class Solution(NamedTuple):
    """Where a solver stopped, in the units of its problem."""

    parameters: Parameters
    cost: Array
    optimality: Array
    s: Array
    q: Array
    steps: Array
    status: Array

    @property
    def ended(self) -> Array:
        return self.status != _RUNNING

    def at(self, parameters: Parameters, cost: Array, gap: Array, s: Array, q: Array) -> "Solution":
        """The same run, with a new evaluation."""
        return Solution(parameters, cost, gap, s, q, self.steps, self.status)

    def take(self, blocks: Array) -> "Solution":
        """The solution of `Problem.take`, if the blocks include the support."""
        parameters = self.parameters.take(blocks)
        return self._replace(parameters=parameters, s=self.s[blocks], q=self.q[blocks])


def unsolved(start: Parameters) -> Solution:
    """A solution before its first evaluation."""
    unknown, blank = jnp.array(jnp.nan, start.gamma.dtype), jnp.zeros_like(start.gamma)
    return Solution(start, unknown, unknown, blank, blank, jnp.int32(0), jnp.int32(_RUNNING))


def minimize(solver: Solver, problem: Problem, start: Parameters) -> Solution:
    """Step until the optimality meets the tolerance, the steps run out, or nothing moves."""

    def advance(carry: tuple[Solution, View]) -> tuple[Solution, View]:
        solution, view = carry
        parameters = solution.parameters
        view = refine_view(problem, parameters, view)
        exhausted = solution.steps >= solver.max_steps
        shared_gap = jnp.zeros_like(solution.optimality)
        if problem.learn_rho:
            tol = jnp.where(exhausted | solver.updates_rho, jnp.inf, solver.tol)
            parameters, view, shared_gap = step_shared(problem, parameters, view, tol)

        evidence = evaluate(problem, parameters, view)
        gap = jnp.maximum(optimality(parameters.gamma, evidence.s, evidence.q), shared_gap)
        here = solution.at(parameters, evidence.cost, gap, evidence.s, evidence.q)
        update = partial(solver.update, problem, parameters, evidence)
        # The frame is triangular, so its diagonal gives the pivots of Σ.
        pivots, powers = diagonal(view.frame) ** -2, abs2(problem.data).sum(axis=-1)
        excess = safe_divide(pivots.max(axis=-1), powers.max(axis=-1))
        rounding = cancellation(problem, excess, parameters.noise)
        return step_unless_done(solver, solution, here, rounding, update), view

    first = unsolved(start), view_in(problem)
    return loop_until_stopped(problem.stop, lambda carry: ~carry[0].ended, advance, first)[0]


def cancellation(problem: Problem, excess: Array, noise: Array) -> Array:
    """The error in q/s where large γ cancel, so that tr Σ is ``excess`` times the data's power.

    It is 0 unless it is well beyond what `Problem.least_noise` allows for.
    """
    beyond = (excess > _CANCELLING) & (excess * problem.least_noise > 2 * noise)
    return jnp.max(beyond * epsilon(noise) * jnp.sqrt(excess * problem.power / noise))


def step_unless_done(
    solver: Solver,
    before: Solution,
    here: Solution,
    rounding: Array,
    update: Callable[[], Parameters],
) -> Solution:
    """Give a point that was just evaluated its status, and move it if that is still running."""
    gap, exhausted = here.optimality, here.steps >= solver.max_steps
    moved = lax.cond((gap > solver.tol) & ~exhausted, update, lambda: here.parameters)
    stalled = jnp.all(ravel_pytree(moved)[0] == ravel_pytree(before.parameters)[0])
    wandering = (gap >= before.optimality) & (gap < 4 * rounding)
    over = (gap <= solver.tol) | wandering | exhausted | stalled
    status = first_fault(
        (
            (2 * rounding > solver.tol) & over,
            Status.NEEDS_64_BITS if is_single(gap) else Status.STALLED,
        ),
        (gap <= solver.tol, Status.CONVERGED),
        (exhausted, Status.MAX_STEPS),
        (stalled | jnp.isnan(gap), Status.STALLED),
        (True, _RUNNING),
    )
    return here._replace(parameters=moved, steps=here.steps + (status == _RUNNING), status=status)
