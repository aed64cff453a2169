"""Finding the significant blocks and the noise together, by dropping the weakest of a dense start.

Only the noise is kept, so ρ is held and MacKay's rule serves, which compiles faster than Newton's.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.estimation.pruning import gains_and_coupling, weakest
from jaxsbl.linalg import (
    abs2,
    adjoint,
    loop_until_stopped,
    matmul,
    safe_divide,
    select,
    sequential_on_cpu,
)
from jaxsbl.model.evidence import evaluate, optimality
from jaxsbl.model.frames import View, refine_view, view_in
from jaxsbl.model.intercept import centred
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.driver import Solution, unsolved
from jaxsbl.solvers.newton import dense_start
from jaxsbl.solvers.selection import choose_pool, largest, pool_size, working_size

# The search starts this far below the data's power, and falls by this factor until it is below
# its own estimate.
_FIRST_NOISE, _DESCENT = 0.1, 30
_MAX_PASSES, _POLISHING_STEPS = 6, 200
# No scan follows the dense start, so its floor must fall low enough to show weak sources.
_DENSE_STEPS, _FLOOR_DECAY = 10, 0.45
# On a fine grid each source takes several atoms, so even a few sensors need this many.
_LEAST_ATOMS = 48
# This share of the support may be dropped at an optimality this small, or after so many steps.
_DROPPED, _SETTLED, _STEPS_PER_DROP = 0.2, 0.1, 3
# What a block must earn for its γ, in log-evidence, beyond the cost of naming it.
_PRICE = 1.0


class _Model(NamedTuple):
    """A few blocks, their solution, and its log-evidence less a penalty for their number."""

    blocks: Array
    solution: Solution
    score: Array


@sequential_on_cpu
def significant_model(
    problem: Problem, parameters: Parameters, tol: ArrayLike, skip: Array
) -> tuple[Array, Solution]:
    """The best-scoring support, and the maximum of its evidence in γ and the noise together."""
    empty = parameters._replace(gamma=jnp.zeros_like(parameters.gamma))
    size = min(problem.blocks, max(working_size(problem), _LEAST_ATOMS // problem.size))
    blocks = jnp.arange(size, dtype=jnp.int32)
    nothing = _Model(blocks, unsolved(empty.take(blocks)), jnp.array(-jnp.inf, empty.noise.dtype))

    # A fit at too high a noise misses sources, and at too low a noise it displaces them.
    def search(carry: tuple) -> tuple:
        best, noise, passes, polishing, _ = carry
        fresh = empty._replace(noise=problem.resolved(noise, empty.noise))
        blocks, start = lax.cond(
            polishing,
            lambda: (best.blocks, best.solution.parameters),
            lambda: _candidates(problem, fresh, best),
        )
        model = _eliminate(problem, nothing._replace(blocks=blocks), start, polishing, tol)
        again = (model.score > best.score + 1) & (passes < _MAX_PASSES)
        best = select(polishing | (model.score > best.score), model, best)
        below = best.solution.parameters.noise / 2
        noise = jnp.where(below < noise, below, noise / _DESCENT)
        return best, noise, passes + 1, ~again, polishing

    def run() -> _Model:
        power = abs2(centred(problem, problem.data)).sum(axis=(1, 2))
        carry = nothing, _FIRST_NOISE * safe_divide(power, problem.rank), 1, False, False
        return loop_until_stopped(problem.stop, lambda carry: ~carry[-1], search, carry)[0]

    # XLA would hoist sensors × sensors arrays out of a loop that never runs.
    best = lax.cond(skip, lambda: nothing, run)
    return best.blocks, best.solution


def _candidates(problem: Problem, empty: Parameters, best: _Model) -> tuple[Array, Parameters]:
    """The leaders of a dense start. In a large dictionary, ``best`` guides the choice of a pool."""
    pool, count = jnp.arange(problem.blocks, dtype=jnp.int32), len(best.blocks)
    if pool_size(problem) < problem.blocks:
        known = empty.gamma.at[best.blocks].set(best.solution.parameters.gamma)
        pool = choose_pool(problem, known, evaluate(problem, empty._replace(gamma=known)))
        problem, empty = problem.take(pool), empty.take(pool)
    gamma = dense_start(problem, empty, count, _DENSE_STEPS, _FLOOR_DECAY)
    leaders = largest(gamma, count)
    return pool[leaders], empty._replace(gamma=gamma[leaders])


def _eliminate(
    problem: Problem, best: _Model, start: Parameters, polishing: Array, tol: ArrayLike
) -> _Model:
    """Drop the weakest of ``best.blocks`` while fewer could win, or only converge if polishing."""
    leaders = problem.take(best.blocks)

    # Naming a support costs log C(blocks, count).
    counts = np.arange(len(best.blocks))
    prices = np.append(0, np.cumsum(_PRICE + np.log((problem.blocks - counts) / (counts + 1))))

    def advance(carry: tuple) -> tuple:
        best, parameters, view, steps, _ = carry
        view = refine_view(leaders, parameters, view)
        solution, moved = _mackay_step(leaders, parameters, view)
        count, evidence = jnp.count_nonzero(parameters.gamma), -problem.nats * solution.cost
        model = _Model(best.blocks, solution, evidence - jnp.asarray(prices, evidence.dtype)[count])
        best = select(polishing | (model.score > best.score), model, best)

        def drop() -> tuple:
            gains, coupled = gains_and_coupling(view.of(leaders), parameters)
            cut = jnp.maximum(jnp.sort(gains)[(_DROPPED * count).astype(int)], 0)
            dropped = weakest(gains, coupled, (gains <= cut) & (gains < jnp.inf))
            # Fewer blocks fit no better, and at most are named for free.
            hopeful = dropped.any() & (evidence > best.score)
            return moved._replace(gamma=jnp.where(dropped, 0, moved.gamma)), 1, ~hopeful

        polished = polishing & ((solution.optimality <= tol) | (steps >= _POLISHING_STEPS))
        ready = ~polishing & ((solution.optimality < _SETTLED) | (steps >= _STEPS_PER_DROP))
        parameters, steps, done = lax.cond(ready, drop, lambda: (moved, steps + 1, polished))
        return best, parameters, view, steps, done

    carry = best, start, view_in(leaders), 1, False
    return loop_until_stopped(problem.stop, lambda carry: ~carry[-1], advance, carry)[0]


def _mackay_step(
    problem: Problem, parameters: Parameters, view: View
) -> tuple[Solution, Parameters]:
    """The evidence on the support, and the next γ and noise."""
    evidence, frame = evaluate(problem, parameters, view), view.frame
    (gamma, noise, rho), (_, cost, s, q) = parameters, evidence

    # The noise is one more block, whose atoms are the measured directions.
    noise_s = jnp.sum(abs2(frame) * problem.measured[:, None], (1, 2)) + problem.unlisted / noise
    noise_q = jnp.sum(abs2(matmul(adjoint(matmul(frame, problem.data)), frame)), (1, 2))
    next_noise = problem.resolved(noise * safe_divide(noise_q, noise_s), noise)

    gap = jnp.maximum(optimality(gamma, s, q * (gamma > 0)), jnp.abs(next_noise / noise - 1).max())
    solution = unsolved(parameters).at(parameters, cost, gap, s, q)
    return solution, Parameters(gamma * evidence.ratio, next_noise, rho)
