"""Estimating white noise.

Maximising the evidence in γ and the noise together does not work: many dictionaries can build the
identity, so that atoms stand in for noise. When most of the data's eigenvalues are equal, they are
the noise. Otherwise it is what the significant blocks leave unexplained.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from jaxsbl.estimation.implicit import differentiable
from jaxsbl.estimation.pruning import gains_and_coupling, leading_blocks, weakest
from jaxsbl.estimation.subspace import eigenvalue_rounding, split_subspaces, tail_noise
from jaxsbl.linalg import select, sequential_on_cpu
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import ZERO_NOISE
from jaxsbl.solvers.driver import Solution, minimize, unsolved
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.selection import working_size

# Eigenvalues are trusted when at least this many, and more than half of them, are alike.
_LEAST_WHITE = 5
# With fewer snapshots than this and than half the sensors, many sources can look like noise.
_ENOUGH_SNAPSHOTS = 32

# The search starts this far below the data's power, and falls by this factor until it is below
# its own estimate.
_FIRST_NOISE, _DESCENT = 0.1, 30
_MAX_PASSES = 6
_LOOSE = Newton(tol=0.05, max_steps=6)
_POLISHING_STEPS = 100
# The share of the support that one elimination may drop.
_DROPPED = 0.2
# What a block must earn for its γ, in log-evidence, beyond the cost of naming it.
_PRICE = 1.0


class _Model(NamedTuple):
    """A few blocks, their solution, and its log-evidence less a penalty for their number."""

    blocks: Array
    solution: Solution
    score: Array


def estimate_noise(
    problem: Problem, parameters: Parameters, is_covariance: bool, tol: ArrayLike
) -> Array:
    """The noise of each bin. In ``parameters`` it is the data's mean power."""
    noise, trusted = jnp.zeros_like(parameters.noise), jnp.zeros(len(problem.data), bool)
    reach = min(problem.sensors, problem.snapshots)
    if reach >= max(_LEAST_WHITE, min(problem.sensors / 2, _ENOUGH_SNAPSHOTS)):
        split = split_subspaces(problem, eigenvalue_rounding(problem.data, is_covariance))
        white = split.rank - split.sources
        noise, trusted = tail_noise(problem, split), (white >= _LEAST_WHITE) & (2 * white > reach)

    blocks, solution = _search_unless(trusted.all(), problem, parameters, tol)
    chosen = replace(problem.take(blocks), learn_noise=True)
    modelled = differentiable(chosen, parameters.take(blocks), solution)[0].noise
    noise = jnp.maximum(jnp.where(trusted, noise, modelled), ZERO_NOISE * problem.least_noise)
    return jnp.where(problem.power > 0, noise, parameters.noise)


@sequential_on_cpu
def _search_unless(
    skip: Array, problem: Problem, parameters: Parameters, tol: ArrayLike
) -> tuple[Array, Solution]:
    """The best-scoring support, and the maximum of its evidence in γ and the noise together."""
    empty = parameters._replace(gamma=jnp.zeros_like(parameters.gamma))
    blocks = jnp.arange(working_size(problem), dtype=jnp.int32)
    nothing = _Model(blocks, unsolved(empty.take(blocks)), jnp.array(-jnp.inf, empty.noise.dtype))

    # A fit at too high a noise misses sources, and at too low a noise it displaces them.
    def search(carry: tuple) -> tuple:
        best, noise, passes, _ = carry
        start = empty._replace(noise=jnp.maximum(noise, ZERO_NOISE * problem.least_noise))
        start = start._replace(gamma=_LOOSE.start(problem, start, False))
        generous = minimize(_LOOSE, replace(problem, learn_rho=False), start)
        blocks = leading_blocks(generous, working_size(problem))
        model = _eliminate(problem, nothing._replace(blocks=blocks), generous.parameters, tol)
        improved = model.score > best.score + 1
        best = _better(model, best)
        below = best.solution.parameters.noise / 2
        return best, jnp.where(below < noise, below, noise / _DESCENT), passes + 1, improved

    carry = nothing, _FIRST_NOISE * parameters.noise, 0, ~skip
    best = lax.while_loop(lambda carry: carry[3] & (carry[2] < _MAX_PASSES), search, carry)[0]
    return best.blocks, best.solution


def _eliminate(problem: Problem, best: _Model, parameters: Parameters, tol: ArrayLike) -> _Model:
    """Drop the weakest of ``best.blocks`` while fewer could win, and polish the best model met."""
    leaders = replace(problem.take(best.blocks), learn_noise=True)

    def score(cost: Array, count: Array) -> Array:
        # Naming a support costs log C(blocks, count), here without its constant.
        penalty = _PRICE * count - gammaln(count + 1) - gammaln(problem.blocks - count + 1)
        return -problem.nats * cost - penalty

    def thin(carry: tuple) -> tuple:
        best, parameters, polishing, _ = carry
        polish = Newton(tol, _POLISHING_STEPS)
        kept = leaders.mask(parameters.gamma > 0)
        refit = minimize(select(polishing, polish, _LOOSE), kept, parameters)
        gamma = refit.parameters.gamma
        count = jnp.count_nonzero(gamma).astype(gamma.dtype)
        model = _Model(best.blocks, refit, score(refit.cost, count))
        best = select(polishing, model, _better(model, best))

        gains, coupled = gains_and_coupling(leaders, refit.parameters)
        cut = jnp.sort(gains)[(_DROPPED * count).astype(int)]
        dropped = weakest(gains, coupled, (gains <= cut) & (gains < jnp.inf))
        thinner = refit.parameters._replace(gamma=jnp.where(dropped, 0, gamma))
        # Fewer blocks fit no better, and at most are named for free.
        hopeful = dropped.any() & (score(refit.cost, 0 * count) > best.score)
        return best, select(hopeful, thinner, best.solution.parameters), ~hopeful, polishing

    carry = best, parameters.take(best.blocks), False, False
    return lax.while_loop(lambda carry: ~carry[3], thin, carry)[0]


def _better(model: _Model, other: _Model) -> _Model:
    return select(model.score > other.score, model, other)
