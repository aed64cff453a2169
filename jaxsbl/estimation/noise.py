"""Estimating white noise.

Maximising the evidence in γ and the noise together does not work: many dictionaries can build the
identity, so that atoms stand in for noise. When most of the data's eigenvalues are equal, they are
the noise. Otherwise it is what the significant blocks leave unexplained.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from jaxsbl.estimation.implicit import differentiable
from jaxsbl.estimation.pruning import gains_and_coupling, leading_blocks, weakest
from jaxsbl.estimation.subspace import eigenvalue_rounding, split_subspaces, tail_noise
from jaxsbl.linalg import sequential_on_cpu
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import ZERO_NOISE
from jaxsbl.solvers.driver import Solution, minimize
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.selection import support_capacity

# Eigenvalues are trusted when at least this many, and more than half of them, are alike.
_LEAST_WHITE = 5
# With fewer snapshots than this and than half the sensors, many sources can look like noise.
_ENOUGH_SNAPSHOTS = 32

# The search starts this far below the data's power, so that it sees every source.
_FIRST_NOISE = 1e-4
_MAX_PASSES = 4
_LOOSE = Newton(tol=0.02, max_steps=8)
# The share of the support that one elimination may drop.
_DROPPED = 0.2


class _Model(NamedTuple):
    """A few blocks, their parameters, and their log-evidence less the cost of naming them."""

    blocks: Array
    parameters: Parameters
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
    blocks = jnp.arange(support_capacity(problem), dtype=jnp.int32)
    empty = parameters._replace(gamma=jnp.zeros_like(parameters.gamma))
    best = _Model(blocks, empty.take(blocks), jnp.array(-jnp.inf, parameters.noise.dtype))

    # Blocks fitted at too low a noise are displaced by those that fit the noise, so go round again
    # from just below the estimate while that helps.
    def search(carry: tuple) -> tuple:
        best, noise, passes, _ = carry
        start = empty._replace(noise=jnp.maximum(noise, ZERO_NOISE * problem.least_noise))
        start = start._replace(gamma=_LOOSE.start(problem, start, False))
        generous = minimize(_LOOSE, replace(problem, learn_rho=False), start)
        better = _eliminate(problem, leading_blocks(problem, generous), generous.parameters, best)
        return better, better.parameters.noise / 2, passes + 1, better.score > best.score + 1

    carry = best, _FIRST_NOISE * parameters.noise, 0, ~skip
    best = lax.while_loop(lambda carry: carry[3] & (carry[2] < _MAX_PASSES), search, carry)[0]
    polish = Newton(tol, jnp.where(skip, 0, 100))
    return best.blocks, _refit(polish, problem.take(best.blocks), best.parameters)


def _refit(solver: Newton, leaders: Problem, parameters: Parameters) -> Solution:
    return minimize(
        solver, replace(leaders.mask(parameters.gamma > 0), learn_noise=True), parameters
    )


def _eliminate(problem: Problem, blocks: Array, parameters: Parameters, best: _Model) -> _Model:
    """Drop the weakest blocks until none is left. Returns the best model met, or ``best``."""
    leaders = problem.take(blocks)

    def thin(carry: tuple) -> tuple:
        best, parameters, _ = carry
        refit = _refit(_LOOSE, leaders, parameters)
        parameters = refit.parameters
        count = jnp.count_nonzero(parameters.gamma).astype(refit.cost.dtype)
        # Every size of support is equally likely beforehand, so naming one costs log C(all, count).
        naming = -gammaln(count + 1) - gammaln(problem.blocks - count + 1)
        model = _Model(blocks, parameters, -problem.nats * refit.cost - naming)
        best = jax.tree.map(lambda a, b: jnp.where(model.score > best.score, a, b), model, best)

        gains, coupled = gains_and_coupling(leaders, parameters)
        cut = jnp.sort(gains)[(_DROPPED * count).astype(int)]
        dropped = weakest(gains, coupled, (gains <= cut) & (gains < jnp.inf))
        return best, parameters._replace(gamma=parameters.gamma * ~dropped), dropped.any()

    return lax.while_loop(lambda carry: carry[2], thin, (best, parameters.take(blocks), True))[0]
