"""The default solver: second-order steps on a working set, inside a pool, inside all the blocks."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, loop_until_stopped, matmul, safe_divide, times_adjoint
from jaxsbl.model.evidence import Evidence, in_support, optimality, whitened_traces
from jaxsbl.model.frames import rough_frame, whiten_model
from jaxsbl.model.intercept import about_intercept
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.base import Solver, pytree, uniform_gamma
from jaxsbl.solvers.descent import descend
from jaxsbl.solvers.driver import minimize
from jaxsbl.solvers.selection import (
    choose_pool,
    choose_working_set,
    largest,
    pool_size,
    support_capacity,
    working_size,
)

# A pool is only a sample of the blocks, on which a long start would be wasted.
_DENSE_STEPS, _POOL_DENSE_STEPS = 8, 4
# MacKay's rule alone gives up on weak sources too soon. So the start adds this share of the uniform
# γ back after each step, and less each time.
_FIRST_FLOOR, _FLOOR_DECAY = 5 / 6, 0.6
_STEPS_PER_POOL = 20


@pytree
class Newton(Solver):
    """A working-set Newton method. The cost never rises, and γ is exactly 0 off the support.

    Each step scans every block, so one that was dropped can return, and then solves for the support
    and the blocks that most want to join it. The start is a few steps of `MacKay` from a uniform γ,
    which avoids the poor minima that a greedy start finds when snapshots are few.
    """

    tol: ArrayLike = 1e-3
    max_steps: ArrayLike = 500

    def start(self, problem: Problem, parameters: Parameters, given: bool) -> Array:
        gamma = parameters.gamma
        if pool_size(problem) < problem.blocks:
            # From γ = 0, the first step makes a dense start within its pool.
            fresh = jnp.zeros_like(gamma)
        else:
            fresh = dense_start(problem, parameters)
        # A dense γ would leave through the working set a few blocks at a time.
        sparse = jnp.count_nonzero(gamma) <= max(
            support_capacity(problem) // 2, working_size(problem)
        )
        return jnp.where(sparse, gamma, fresh) if given else fresh

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        if pool_size(problem) < problem.blocks:
            blocks = choose_pool(problem, parameters.gamma, evidence)
            gamma = self._solve_pool(problem, parameters, blocks)
        else:
            everything = working_size(problem) == problem.blocks
            blocks = (
                jnp.arange(problem.blocks)
                if everything
                else choose_working_set(problem, parameters, evidence)
            )
            gap = optimality(parameters.gamma, evidence.s, evidence.q)
            final = everything and not problem.learn_rho
            tol = self.tol / 2 if final else inner_tolerance(self, gap)
            working = evidence.view.of(problem).take(blocks)
            columns, data = working.columns(None, parameters.rho), working.data
            gamma = descend(problem, columns, data, parameters.gamma[blocks], tol, self.tol)
        return parameters._replace(gamma=parameters.gamma.at[blocks].set(gamma))

    def _solve_pool(self, problem: Problem, parameters: Parameters, pool: Array) -> Array:
        """The best γ for the pool, with any support outside it counted as noise."""
        outside = parameters._replace(gamma=parameters.gamma.at[pool].set(0))
        inside = problem.take(pool).whitened(whiten_model(problem, outside).matrix)
        start = Parameters(parameters.gamma[pool], jnp.ones_like(parameters.noise), parameters.rho)
        gamma = lax.cond(
            jnp.any(parameters.gamma > 0),
            lambda: start.gamma,
            lambda: dense_start(inside, start, steps=_POOL_DENSE_STEPS),
        )
        solver = Newton(self.tol / 2, _STEPS_PER_POOL)
        return minimize(solver, inside, start._replace(gamma=gamma)).parameters.gamma


def inner_tolerance(solver: Newton, gap: Array) -> Array:
    """For a working set. Polishing what the next scan or shared step will change is wasted."""
    return jnp.maximum(solver.tol / 2, jnp.minimum(gap, 1) / 10)


class _DenseState(NamedTuple):
    gamma: Array
    floor: Array
    share: Array
    """How much of the whitened data each block explains, or 0 if its γ is on its way to zero."""
    steps: Array


def dense_start(
    problem: Problem,
    parameters: Parameters,
    most: int | None = None,
    steps: int = _DENSE_STEPS,
    decay: float = _FLOOR_DECAY,
) -> Array:
    """The leading blocks after a few rough steps of MacKay's rule, from γ plus a uniform floor."""
    start = partial(_dense_start, parameters=parameters, most=most, steps=steps, decay=decay)
    return about_intercept(problem, start)


def _dense_start(
    problem: Problem, parameters: Parameters, most: int | None, steps: int, decay: float
) -> Array:
    columns = problem.columns(None, parameters.rho)
    noise = parameters.noise[:, None, None] * problem.identity
    uniform = uniform_gamma(problem, parameters, problem.per_block(abs2(columns)))

    def step(state: _DenseState) -> _DenseState:
        gamma = state.gamma + state.floor
        signal = times_adjoint(columns * problem.per_atom(gamma), columns)
        frame = rough_frame(noise + signal)
        s, q = whitened_traces(problem, matmul(frame, columns), matmul(frame, problem.data))
        share = gamma * q * in_support(gamma, s, q)
        return _DenseState(gamma * safe_divide(q, s), state.floor * decay, share, state.steps + 1)

    first = _DenseState(parameters.gamma, uniform * _FIRST_FLOOR, 0 * uniform, jnp.int32(0))
    gamma, _, share, _ = loop_until_stopped(problem.stop, lambda x: x.steps < steps, step, first)
    gamma, size = jnp.where(share > 0, gamma, 0), working_size(problem)
    if most is None and size == problem.blocks:
        return gamma
    leaders = largest(share, most or 3 * size // 4)
    return jnp.zeros_like(gamma).at[leaders].set(gamma[leaders])
