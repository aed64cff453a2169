"""The loop that runs any solver until it converges."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxsbl.linalg import identity_like
from jaxsbl.model.evidence import evaluate, optimality, whiten_model
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import Status, first_fault
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.shared import step_shared

_RUNNING = -1


class Solution(NamedTuple):
    """Where a solver stopped, in the units of its problem."""

    parameters: Parameters
    cost: Array
    optimality: Array
    s: Array
    q: Array
    steps: Array
    status: Array


def unsolved(start: Parameters) -> Solution:
    """A solution before its first evaluation."""
    unknown, blank = jnp.array(jnp.nan, start.gamma.dtype), jnp.zeros_like(start.gamma)
    return Solution(start, unknown, unknown, blank, blank, jnp.int32(0), jnp.int32(_RUNNING))


def minimize(solver: Solver, problem: Problem, start: Parameters) -> Solution:
    """Step until the optimality meets the tolerance, the steps run out, or nothing moves."""

    def advance(carry: tuple[Solution, Array]) -> tuple[Solution, Array]:
        solution, frame = carry
        parameters = solution.parameters
        whitener = whiten_model(problem, parameters, frame)
        exhausted = solution.steps >= solver.max_steps
        shared_gap = jnp.zeros_like(solution.optimality)
        if problem.learn_noise or problem.learn_rho:
            tol = jnp.where(exhausted | solver.updates_rho, jnp.inf, solver.tol)
            parameters, whitener, shared_gap = step_shared(problem, parameters, whitener, tol)

        evidence = evaluate(problem, parameters, whitener)
        gap = jnp.maximum(optimality(parameters.gamma, evidence.s, evidence.q), shared_gap)
        moved = lax.cond(
            (gap > solver.tol) & ~exhausted,
            lambda: solver.update(problem, parameters, evidence),
            lambda: parameters,
        )
        stalled = jnp.all(ravel_pytree(moved)[0] == ravel_pytree(solution.parameters)[0])
        status = first_fault(
            (gap <= solver.tol, Status.CONVERGED),
            (exhausted, Status.MAX_STEPS),
            (stalled | jnp.isnan(gap), Status.STALLED),
            (True, _RUNNING),
        )
        steps = solution.steps + (status == _RUNNING)
        solution = Solution(moved, evidence.cost, gap, evidence.s, evidence.q, steps, status)
        return solution, evidence.frame

    first = unsolved(start), identity_like(problem.whitener)
    return lax.while_loop(lambda carry: carry[0].status == _RUNNING, advance, first)[0]
