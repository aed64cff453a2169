"""The dense start: a few steps of MacKay's rule on every block.

When snapshots are few, adding blocks greedily to an empty support finds poor minima.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, gram, largest, loop_until_stopped, matmul, qr, safe_divide
from jaxsbl.linalg.products import lower_times
from jaxsbl.model.curvature import coherence
from jaxsbl.model.evidence import in_support, whitened_traces
from jaxsbl.model.factors import rough_whitener
from jaxsbl.model.intercept import about_intercept
from jaxsbl.model.padding import nominal
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.base import uniform_gamma
from jaxsbl.solvers.selection import spread_evenly, working_size

# MacKay's rule alone gives up on weak sources too soon. So each step first adds a floor to γ,
# which begins at this share of the uniform γ.
_FIRST_FLOOR = 5 / 6
# On a fine grid each source takes several atoms, so even a few sensors can need this many.
_LEAST_ATOMS = 48
# A start has nothing more to find once most blocks have less than twice an even share of the
# noise's power. It then ends, provided that each block has enough amplitudes over all snapshots:
# with fewer, the noise alone gives the cost many minima. The first step only finds the strong
# blocks, so it takes a second to see what they leave.
_QUIET, _MOST_BLOCKS, _ENOUGH_AMPLITUDES, _LEAST_STEPS = 2, 0.7, 8, 2


class Schedule(NamedTuple):
    """How thorough a dense start is."""

    steps: int | Array = 8
    decay: ArrayLike = 0.6
    """Of the floor, in each step."""
    keeps_more: ArrayLike = False
    """Whether to fill the working set and more, for a fit that can add no block afterwards."""


class _DenseState(NamedTuple):
    gamma: Array
    floor: Array
    explained: Array
    """How much of the whitened data each block explains, or 0 if its γ is on its way to zero."""
    steps: Array
    whitener: Array
    majority: Array
    """By how many the blocks whose γ could be from noise alone exceed `_MOST_BLOCKS` of all."""


def dense_start(problem: Problem, parameters: Parameters, schedule: Schedule) -> Array:
    """A γ that is 0 but for the blocks that explain most."""
    return about_intercept(problem, lambda centred: _dense_start(centred, parameters, schedule))


def dense_steps(problem: Problem, parameters: Parameters, schedule: Schedule) -> _DenseState:
    """Take the steps of a schedule from a uniform γ, or fewer if the sources stand clear sooner."""
    columns = problem.columns(parameters)
    noise = problem.variances(parameters.noise)[..., None] * problem.identity
    uniform = uniform_gamma(problem, parameters, problem.per_block(abs2(columns)))
    noise_power = jnp.sum(problem.variances(parameters.noise) * problem.measured)
    quiet_gamma = _QUIET * uniform * noise_power / problem.power.sum()
    has_enough = problem.snapshots * jnp.min(problem.amplitudes) >= _ENOUGH_AMPLITUDES
    may_end_early = has_enough & jnp.logical_not(schedule.keeps_more)
    # A pool is only a sample of the blocks, on which a long start would be wasted.
    steps = jnp.where(problem.choices > problem.blocks, schedule.steps // 2, schedule.steps)

    def step(state: _DenseState) -> _DenseState:
        gamma = state.gamma + state.floor
        signal = gram(columns, problem.per_atom(gamma))
        whitener = rough_whitener(noise + signal)
        whitened = lower_times(whitener, columns), matmul(whitener, problem.data)
        s, q = whitened_traces(problem, *whitened)
        explained, floor = gamma * q * in_support(gamma, s, q), state.floor * schedule.decay
        gamma *= safe_divide(q, s)
        votes = jnp.where(gamma < quiet_gamma, 1 - _MOST_BLOCKS, -_MOST_BLOCKS * jnp.sign(uniform))
        return _DenseState(gamma, floor, explained, state.steps + 1, whitener, votes.sum())

    def unfinished(state: _DenseState) -> Array:
        return state.steps < jnp.where(may_end_early & (state.majority > 0), _LEAST_STEPS, steps)

    zeros, floor = jnp.zeros_like(uniform), uniform * _FIRST_FLOOR
    first = _DenseState(zeros, floor, zeros, jnp.int32(0), problem.identity, zeros[0])
    return loop_until_stopped(problem.stop, unfinished, step, first)


def _dense_start(problem: Problem, parameters: Parameters, schedule: Schedule) -> Array:
    last, columns = dense_steps(problem, parameters, schedule), problem.columns(parameters)
    size = working_size(problem)
    if size == problem.blocks:
        return jnp.where(last.explained > 0, last.gamma, 0)
    usual = most = 3 * size // 4
    if schedule.keeps_more is not False and problem.capacity is None:
        most = min(problem.blocks, max(size, _LEAST_ATOMS // problem.size))
    if problem.capacity is not None:
        return _without_twins(problem, columns, last, usual)
    ranked = last.explained[largest(last.explained, most)]
    least = jnp.where(schedule.keeps_more, ranked[-1], ranked[usual - 1])
    return jnp.where(last.explained > least, last.gamma, 0)


def _without_twins(problem: Problem, columns: Array, state: _DenseState, count: int) -> Array:
    """γ on ``count`` blocks, each of which takes over from the weaker ones that are most like it.

    In a kernel dictionary the blocks that explain most all lie round the same few places.
    """
    strongest = largest(state.explained, min(6 * count, problem.blocks))
    atoms = matmul(state.whitener, columns[..., problem.dictionary.atoms_of(strongest)])
    alike = jnp.nan_to_num(coherence(atoms, problem.size))
    # The less a block is like any stronger one, the more it adds.
    novelty = 1 - jnp.tril(alike, -1).max(axis=1)
    chosen = largest(novelty * state.explained[strongest], count)
    gamma = jnp.where(state.explained > 0, state.gamma, 0)[strongest]
    merged = jnp.zeros(count, gamma.dtype).at[alike[chosen].argmax(axis=0)].add(gamma)
    return jnp.zeros_like(state.gamma).at[strongest[chosen]].set(merged)


def sketch_of(problem: Problem) -> Problem:
    """The problem within the span of its data and of an even sample of its blocks.

    In support space a dense start on every row would cost more than the whole fit. The last rows
    hold what the sample leaves of the data.
    """
    sensors = nominal(problem.sensors)
    count = min(max(_LEAST_ATOMS, sensors // 10), sensors // 3) // problem.size
    blocks = spread_evenly(problem, count)
    if problem.dictionary.constants is not None:
        # Centring needs the whole of the intercept. Without one, this is the first block again.
        blocks = jnp.append(problem.dictionary.constants.argmax() // problem.size, blocks[1:])
    return problem.projected(qr(problem.take(blocks).joined())[0])
