"""Choosing the blocks that `Newton` works on. Sizes follow from shapes, so they are static."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.model.curvature import coherence
from jaxsbl.model.evidence import Evidence
from jaxsbl.model.problem import Parameters, Problem

# Of two candidates more coherent than this, only the better enters.
_TWINS = 0.8

_RIDGE_ATOMS, _RIDGE_SNAPSHOTS = (16, 48, 144, 432), 16
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def working_size(problem: Problem) -> int:
    """Blocks in a working set: enough for a usual support, in a step that costs about as Σ does."""
    sensors = problem.sensors
    if problem.blocks * problem.size <= sensors:
        return problem.blocks
    atoms = max(min(max(2 * sensors, 24), 192), sensors)
    # A block of several atoms fills the sensors' space sooner.
    blocks = atoms if problem.size == 1 else max(8, 2 * atoms // problem.size // 3, atoms // 16)
    return min(problem.blocks, blocks)


def pool_size(problem: Problem) -> int:
    """Blocks in a pool: all of them, unless that saves most of the work of a scan."""
    pool = max(4096 // problem.size, 8 * working_size(problem))
    return pool if problem.blocks > 2 * pool else problem.blocks


def support_capacity(problem: Problem) -> int:
    """Blocks that pruning and derivatives can hold at once."""
    freedom = len(problem.data) * problem.sensors**2
    return min(problem.blocks, max(freedom, 16), 6 * working_size(problem))


def ridge_sizes(problem: Problem) -> list[int]:
    """Blocks in each of `ridge`'s working sets: none, for shapes whose support is seldom small."""
    bins, sensors, atoms = problem.dictionary.shape
    few = bins == 1 and atoms < 2 * sensors and problem.snapshots <= _RIDGE_SNAPSHOTS
    sizes = [count // problem.size for count in _RIDGE_ATOMS if 3 * count <= sensors]
    return [size for size in sizes if few and not problem.learn_rho and 8 <= size < problem.blocks]


def largest(values: Array, count: int) -> Array:
    """The indices of the largest values, in descending order of value."""
    return lax.top_k(values.astype(jnp.float32), count)[1]


def choose_pool(problem: Problem, gamma: Array, evidence: Evidence) -> Array:
    """The support and the blocks with the highest q/s, ascending.

    In a coherent dictionary those all crowd round the strongest source at first, so while there is
    no support an even spread takes its place.
    """
    size, ratio = pool_size(problem), evidence.ratio
    spread = jnp.arange(problem.blocks) % (2 * problem.blocks // size + 1) == 0
    if problem.constants is not None:
        spread |= problem.constants.reshape(problem.blocks, -1).any(axis=1)
    held = jnp.where(jnp.any(gamma > 0), gamma > 0, spread)
    # A support too large for the pool takes turns, least stationary first.
    urgency = jnp.where(jnp.count_nonzero(held) > 3 * size // 4, 1 + jnp.abs(ratio - 1), jnp.inf)
    return jnp.sort(largest(jnp.where(held, urgency, ratio), size))


def choose_working_set(problem: Problem, parameters: Parameters, evidence: Evidence) -> Array:
    """The support, and the worst violators of which no two are near-parallel after whitening."""
    size, active, excess = working_size(problem), parameters.gamma > 0, evidence.ratio - 1
    candidates = largest(jnp.where(active, -jnp.inf, excess), min(2 * size, problem.blocks))
    entering = ~active[candidates] & (excess[candidates] > 0)
    if problem.blocks > 2 * size:
        columns = evidence.view.of(problem).take(candidates).columns(None, parameters.rho)
        entering &= ~jnp.tril(coherence(columns, problem.size) > _TWINS, -1).any(axis=1)

    # A support too large for the set takes turns, least stationary first, and always leaves room.
    # Places left over go to the blocks that are just short of violating.
    first_eighth = jnp.cumsum(entering) <= max(1, size // 8)
    tier = jnp.where(active, 2, jnp.where(excess > 0, -1, 0))
    tier = tier.at[candidates].add(entering * jnp.where(first_eighth, 4, 2))
    urgency = jnp.where(active, jnp.abs(excess), excess)
    # The root keeps the smallest excesses apart in the sum.
    bounded = jnp.sign(urgency) * (1 - 1 / (1 + jnp.sqrt(jnp.abs(urgency))))
    return largest(3 * tier + bounded, size)


def choose_neighbours(size: int, gamma: Array, ratio: Array, nearest: Array, turn: Array) -> Array:
    """The support, the worst violator ``nearest`` each of its blocks, and a scatter of others.

    In a smooth dictionary, the worst violators overall are all neighbours of one block.
    """
    excess = jnp.where(gamma > 0, 0, ratio - 1)
    worst = jnp.zeros(size, excess.dtype).at[nearest].max(excess)
    scatter = (jnp.arange(len(gamma)) + 7 * turn) * _GOLDEN_RATIO % 1
    urgency = jnp.where((excess > 0) & (excess == worst[nearest]), 1 + excess, scatter)
    return largest(jnp.where(gamma > 0, jnp.inf, urgency), size)
