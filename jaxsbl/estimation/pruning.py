"""Which blocks to drop: what each gains in evidence, beside what noise and misfit would give it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsbl.estimation.misfit import Misfit, measure_misfit
from jaxsbl.linalg import (
    abs2,
    adjoint,
    cholesky_solve,
    diagonal,
    eigh,
    epsilon,
    gram,
    identity_like,
    largest,
    matmul,
    safe_divide,
    safe_sqrt,
)
from jaxsbl.model import filtering
from jaxsbl.model.curvature import coherence
from jaxsbl.model.evidence import in_support
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.temporal import TemporalFactor
from jaxsbl.solvers.driver import Progress, Solution
from jaxsbl.solvers.selection import scatter, working_size

# The chance that noise alone keeps any block, if the blocks are independent and snapshots many.
_FALSE_ALARMS = 0.025
# Blocks more coherent than this may stand in for each other, so they are not dropped together.
_COUPLED = 0.1
# The misfit is measured along at least about this many atoms that are not in use.
_PROBES = 16

PRICE = 1.5
"""The log-evidence that a block must earn for its γ while the noise is unknown."""


class Gains(NamedTuple):
    """Of a few blocks."""

    gains: Array
    """The log-evidence lost by dropping each, with the others held; infinite if not in use."""
    coherence: Array
    """Of each pair."""

    def droppable(self, limit: Array) -> Array:
        """The blocks that gain no more than ``limit``, and are coupled to none that is weaker."""
        # XLA may compute a gain twice with different rounding, and so find a block weaker than
        # itself. Comparing places in one sorted order cannot do that.
        gains, order = self.gains, largest(-self.gains, len(self.gains))
        places = order.at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
        weaker = places < places[:, None]
        waits = jnp.any((self.coherence > _COUPLED) & weaker, axis=1)
        return (gains <= limit) & (gains < jnp.inf) & ~waits


def gains_of(whitened: Problem, parameters: Parameters) -> Gains:
    """The gains of every block of a problem that is whitened by Σ."""
    bins, blocks, size = whitened.bins, whitened.blocks, whitened.size
    columns = whitened.columns(parameters)
    rows = adjoint(columns).reshape(bins, blocks, size, -1)
    projections = matmul(adjoint(columns), whitened.data).reshape(bins, blocks, size, -1)
    leverage = parameters.gamma[:, None, None] * gram(rows)
    factor, residuals = cholesky_solve(identity_like(leverage) - leverage, projections)
    explained = parameters.gamma * abs2(residuals).sum(axis=(0, 2, 3))
    change = 2 * jnp.log(diagonal(factor)).sum(axis=(0, 2)) + explained
    return _gains(whitened, parameters, columns, change)


def _gains_in_time(problem: Problem, parameters: Parameters, factor: TemporalFactor) -> Gains:
    """`gains_of` under a `Temporal` prior: each atom is taken out of the channel that it sees."""
    columns = problem.dictionary.mapped(factor.rows).columns()
    if problem.size > 1:
        # The atoms of a block are independent in any basis. In an orthogonal one their gains add.
        rows = adjoint(columns).reshape(problem.bins, problem.blocks, problem.size, -1)
        rows = matmul(adjoint(eigh(gram(rows))[1]), rows)
        columns = adjoint(rows.reshape(problem.bins, -1, problem.sensors))
    own, norms = factor.seen_by(columns)
    # The series of that channel is its covariance times the atom's projection of R⁻¹ y.
    unit = adjoint(columns * safe_divide(1, safe_sqrt(norms))[:, None])
    smoothed = own.gains * filtering.coloured(own.process, matmul(unit, factor.scores.signal))
    series = own.noise[..., None] * matmul(unit, factor.scores.noise)
    series += own.signal[..., None] * smoothed

    def costs(signal: Array) -> Array:
        channels = own._replace(signal=signal)
        return filtering.costs(channels, filtering.innovations(channels, series))

    without = jnp.maximum(own.signal - problem.per_atom(parameters.gamma) * norms, 0)
    change = problem.per_block(jnp.diff(jax.vmap(costs)(jnp.stack([own.signal, without])), axis=0))
    return _gains(problem, parameters, columns, change)


def _gains(whitened: Problem, parameters: Parameters, columns: Array, change: Array) -> Gains:
    """From the rise in cost if each block were dropped."""
    # A block so strong that 1 − leverage rounds to 0 gives NaN.
    known = (parameters.gamma > 0) & ~jnp.isnan(change)
    gains = jnp.where(known, whitened.nats * change, jnp.inf)
    return Gains(gains, coherence(columns, whitened.size))


class Examined(NamedTuple):
    """The weakest blocks of a solution's support."""

    blocks: Array
    gains: Gains
    misfit: Misfit


def examine(problem: Problem, progress: Progress) -> Examined:
    """The gains of as many of the weakest blocks as a working set holds, and the misfit."""
    parameters, s = progress.solution.parameters, progress.solution.s
    count = min(working_size(problem) + -(-_PROBES // problem.size), problem.blocks)
    # The support comes first, weakest first, and then a scatter of the other blocks.
    in_use = 1 + 1 / (1 + parameters.gamma * s)
    blocks = largest(jnp.where(parameters.gamma > 0, in_use, scatter(problem) * (s > 0)), count)
    part, parameters = problem.take(blocks), parameters.take(blocks)
    factor = progress.factor.without_atoms()
    whitened = factor.whitened(part)
    misfit = measure_misfit(part, parameters, factor, whitened)
    if isinstance(factor, TemporalFactor):
        return Examined(blocks, _gains_in_time(part, parameters, factor), misfit)
    return Examined(blocks, gains_of(whitened, parameters), misfit)


def without_insignificant(problem: Problem, solution: Solution, examined: Examined) -> Array:
    """γ, less the weakest of the blocks that are not significant."""
    dropped = examined.gains.droppable(least_gain(problem, solution, examined))
    # Solvers other than Newton leave many blocks that are only on their way to zero.
    gamma = solution.parameters.gamma
    gamma *= in_support(gamma, solution.s, solution.q)
    return gamma.at[examined.blocks].multiply(~dropped)


def least_gain(problem: Problem, solution: Solution, examined: Examined) -> Array:
    """What the examined blocks must gain to be significant, given the misfit."""
    (dispersion, excess), is_unequal = examined.misfit, problem.dictionary.layout is not None
    limit = significant_gain(problem) * dispersion
    # An excess raises every block's gain, and widens its spread. It can be blamed on the dictionary
    # only while it is small beside the strongest source: past that it is the weaker sources, and
    # dropping them would raise it until none was left.
    amplitudes = problem.take(examined.blocks).amplitudes if is_unequal else problem.amplitudes
    from_excess = problem.nats * amplitudes * (excess - jnp.log1p(excess))
    raised = (jnp.sqrt(limit * (1 + excess)) + safe_sqrt(from_excess)) ** 2
    return jnp.clip(rough_gains(problem, solution).max() / 10, limit, raised)


def significant_gain(problem: Problem) -> Array:
    """The gain that noise alone seldom gives to any block."""
    # Under noise alone, twice a block's gain is the square of the positive part of a normal.
    # This inverts the normal's tail to within 0.05.
    surprise = jnp.log(problem.choices / _FALSE_ALARMS)
    return surprise - jnp.log(4 * jnp.pi * (surprise - 1)) / 2


def entry_price(problem: Problem, used: Array) -> Array:
    """`PRICE`, plus the cost of naming one more block where so many are ``used``."""
    return PRICE + jnp.log(jnp.maximum(problem.choices / jnp.maximum(used, 1), 1))


def strengths(problem: Problem, solution: Solution) -> Array:
    """Each block's power over that of everything else along it, such as noise and other blocks."""
    leverage = solution.parameters.gamma * solution.s / problem.amplitudes
    return leverage / jnp.maximum(1 - leverage, 8 * epsilon(leverage))


def directions_left(problem: Problem, solution: Solution) -> Array:
    """The degrees of freedom that the support leaves to the noise, over all bins."""
    return problem.rank.sum() - jnp.sum(solution.parameters.gamma * solution.s)


def rough_gains(problem: Problem, solution: Solution) -> Array:
    """The gain of every block, which is exact for single atoms at a stationary point."""
    powers = strengths(problem, solution)
    return problem.nats * problem.amplitudes * (powers - jnp.log1p(powers))
