"""The judgements behind an estimate of the noise. `phases` puts them in order.

The estimate is the noise that maximises the evidence of the significant blocks. Using every block
would not do: many dictionaries can build the identity, so that their atoms stand in for the noise.
"""

import os
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy

from jaxsbl.estimation.pruning import significant_gain
from jaxsbl.estimation.subspace import split_subspaces, tail_noise
from jaxsbl.linalg import abs2, safe_divide
from jaxsbl.model.evidence import noise_traces
from jaxsbl.model.intercept import centred
from jaxsbl.model.problem import Problem
from jaxsbl.solvers.driver import Progress, Solution

E = lambda k, d: float(os.environ.get(k, d))

# With nothing better to go by, the first fit assumes that this share of the power is noise.
_FIRST_SHARE = 0.1
# Eigenvalues propose a level when at least this many, and more than half of them, are alike.
_LEAST_ALIKE = 5
# With fewer snapshots than this and than half the sensors, many sources can look like noise.
_ENOUGH_SNAPSHOTS = 32
# A fit confirms that level if it leaves the noise at least this q/s.
_CONFIRMED = 0.75
# What a block must earn for its γ, in log-evidence, beyond the cost of naming it.
_PRICE = E("PRICE", 1.0)


class Proposal(NamedTuple):
    """The levels of the first fit."""

    levels: Array
    is_from_eigenvalues: Array


def propose(problem: Problem, rounding: float) -> Proposal:
    """The mean of the eigenvalues of S that are alike, if there are enough, and otherwise a guess.

    Eigenvalues below ``rounding`` times the largest count as zero.
    """
    columns = problem.data.shape[2]
    varying = abs2(centred(problem, problem.data)).sum(axis=(1, 2))
    variance = _FIRST_SHARE * safe_divide(varying, problem.rank)
    is_alike = jnp.array(False)
    enough = max(_LEAST_ALIKE, min(problem.sensors // 2 - 4, _ENOUGH_SNAPSHOTS))
    if problem.has_white_noise and columns >= enough:
        split = split_subspaces(problem, rounding)
        alike, reach = split.rank - split.sources, jnp.minimum(problem.rank, problem.snapshots)
        has_snapshots = reach >= jnp.minimum(problem.rank / 2, _ENOUGH_SNAPSHOTS)
        is_clear = has_snapshots & (alike >= _LEAST_ALIKE) & (2 * alike > reach)
        is_alike = jnp.all(is_clear | (problem.power == 0))
        variance = jnp.where(is_alike, tail_noise(problem, split), variance)
    return Proposal(_levels(problem, variance), is_alike)


def propose_from_sketch(problem: Problem, sketch: Problem, proposal: Proposal) -> Proposal:
    """A better guess, where there is a sketch: what its sample of the blocks leaves of the data."""
    columns = problem.data.shape[2]
    left = abs2(sketch.data[:, -columns:]).sum(axis=(1, 2))
    guess = _levels(problem, left / jnp.maximum(problem.rank - sketch.sensors + columns, 1))
    return proposal._replace(levels=jnp.where(proposal.is_from_eigenvalues, proposal.levels, guess))


def _levels(problem: Problem, variance: Array) -> Array:
    """The levels of a mean variance in each bin."""
    share = jnp.where(problem.power > 0, safe_divide(variance * problem.rank, problem.power), 1)
    return jnp.maximum(problem.levels_at(share), problem.least_levels)


def is_confirmed(problem: Problem, progress: Progress) -> Array:
    """Whether a fit leaves nearly as much to the noise as it was told to.

    It does not if the eigenvalues were alike only because the sources outnumber the snapshots.
    """
    parameters = progress.solution.parameters
    s, q = noise_traces(problem, parameters, progress.factor)
    return jnp.all((q >= _CONFIRMED * s) | (parameters.noise <= problem.least_levels))


def absorbed_share(problem: Problem, solution: Solution) -> Array:
    """About how much of the noise the blocks that are not significant have taken for signal."""
    amplitudes = problem.bins * problem.size
    # At a stationary point, a block's power over that of what surrounds it follows from γ s.
    leverage = jnp.minimum(solution.parameters.gamma * solution.s / amplitudes, 0.999)
    power = leverage / (1 - leverage)
    is_weak = problem.nats * amplitudes * (power - jnp.log1p(power)) < significant_gain(problem)
    return amplitudes * jnp.sum(power * is_weak) / jnp.maximum(problem.rank.sum(), 1)


def price(problem: Problem, gamma: Array) -> Array:
    """What a support must earn in log-evidence: about log C(blocks, its size), and each γ's price."""
    used = jnp.count_nonzero(gamma).astype(gamma.dtype)
    counts = jnp.stack([used, problem.choices - used])
    return _PRICE * used - xlogy(counts, counts / problem.choices).sum()
