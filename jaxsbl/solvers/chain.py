"""A hidden Markov chain along the atoms, whose state is 0 for off, or else a level of variance."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import matmul

LEVELS = 7

# Counts that are added to those seen, so that no transition becomes impossible: for starting or
# ending a run, for changing the level within one, and for all the levels together.
_EDGES, _CHANGES, _CHOICES = 0.5, 0.01, 0.1


def first_transitions(dtype: np.dtype) -> Array:
    """Those of runs of five atoms that cover a quarter of the dictionary, at any level."""
    counts = np.full((LEVELS + 1, LEVELS + 1), 15 / LEVELS)
    counts[0, 0], counts[1:, 1:] = 200, (60 * np.eye(LEVELS) + 1 / LEVELS) / LEVELS
    return transitions_from(jnp.asarray(counts, dtype))


def transitions_from(counts: Array) -> Array:
    """The probability of each state given the one before, from how often each pair was seen.

    A few runs cannot determine a whole matrix. So it is made of the chances that a run starts, that
    it ends and that its level changes, and of one distribution for every new level.
    """
    within, stays = counts[1:, 1:].sum(), jnp.diagonal(counts)[1:]
    starts = (counts[0, 1:].sum() + _EDGES) / (counts[0].sum() + 2 * _EDGES)
    ends = (counts[1:, 0].sum() + _EDGES) / (counts[1:].sum() + 2 * _EDGES)
    changes = (jnp.maximum(within - stays.sum(), 0) + _CHANGES) / (within + 1)
    chosen = jnp.maximum(counts[:, 1:].sum(axis=0) - stays, 0) + _CHOICES / LEVELS
    chosen /= chosen.sum()
    goes_on = (1 - ends) * ((1 - changes) * jnp.eye(LEVELS, dtype=counts.dtype) + changes * chosen)
    from_off = jnp.append(1 - starts, starts * chosen)
    return jnp.vstack([from_off, jnp.pad(goes_on, ((0, 0), (1, 0)), constant_values=ends)])


def marginals(
    log_likelihoods: Array, transitions: Array, is_atom: Array, maximises: ArrayLike
) -> tuple[Array, Array]:
    """The probability of each atom's states, and the expected count of each pair of neighbours.

    If it ``maximises``, the sums over paths become maxima, so that the likeliest state of each atom
    lies on the likeliest path, as in Viterbi's algorithm. The chain skips what is not an atom.
    """
    likelihoods = jnp.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
    # One loop passes both ways, since its turns and not their arithmetic take the time.
    both = jnp.stack([transitions, transitions.T])

    def step(messages: Array, atoms: tuple[Array, ...]) -> tuple[Array, Array]:
        likelihood, counts = atoms
        terms = (messages * likelihood)[..., None] * both
        passed = jnp.where(maximises, terms.max(axis=1), terms.sum(axis=1))
        return jnp.where(counts, passed / passed.sum(axis=1, keepdims=True), messages), messages

    first = jnp.stack([transitions[0], jnp.ones_like(transitions[0])])
    atoms = tuple(jnp.stack([x, x[::-1]], axis=1) for x in (likelihoods, is_atom[:, None]))
    messages = lax.scan(step, first, atoms)[1]
    before, after = messages[:, 0], messages[::-1, 1]

    left, right = (before * likelihoods)[:-1], (likelihoods * after)[1:]
    totals = jnp.sum(matmul(left, transitions) * right, axis=1)
    weights = (is_atom[:-1] & is_atom[1:]) / totals
    joint = before * likelihoods * after
    counts = transitions * matmul((left * weights[:, None]).T, right)
    return joint / joint.sum(axis=1, keepdims=True), counts
