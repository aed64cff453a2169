"""The running averages of the probes that a fit draws in each step."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsbl.linalg import abs2, safe_divide, select
from jaxsbl.model.problem import Problem
from jaxsbl.operators.probes import BATCH, MOST_SPREAD, Probed, probes_as_needed, signs
from jaxsbl.operators.ridge import Accuracy, Ridge

# The share of a running average that each step renews.
_RENEWED = 0.25
# While γ moves, earlier probes soon mislead, and together count only as this many.
_REMEMBERED = 2


class Estimates(NamedTuple):
    relative: Array
    """Each precision over its atom's squared norm, which hardly changes while ρ is learned."""
    probes: Array
    """How many that averages."""
    is_pooled: Array
    """Whether the shortcut has held so far. Once it has failed, it is not tried again."""
    spread: Array
    block_variance: Array
    """These two are means of those in `Probed`."""
    crowding: Array
    """The sum of an atom's squared coherences with every atom, as a mean over the atoms."""


def no_estimates(ridge: Ridge) -> Estimates:
    """Those before the first step."""
    amplitudes = signs(0, (1, len(ridge.norms)), ridge.dictionary.dtype)
    squares = abs2(ridge.adjoint(ridge.apply(amplitudes))).sum()
    crowding = jnp.maximum(safe_divide(squares, jnp.sum(ridge.norms**2)), 1)
    zero = jnp.zeros((), ridge.norms.dtype)
    return Estimates(jnp.ones_like(ridge.norms), zero, jnp.array(True), zero, zero, crowding)


def probes_in_a_step(problem: Problem) -> int:
    """Without the shortcut. Many snapshots make a small excess of q/s significant."""
    return BATCH * -(-problem.data.shape[2] // BATCH)


def with_new_probes(
    problem: Problem,
    ridge: Ridge,
    before: Estimates,
    accuracy: Accuracy,
    step: Array,
    is_wanted: Array,
    is_averaging: Array,
) -> Estimates:
    """Add the probes of a step. Each has its own, so that their errors average out."""

    def renewed(average: Array, total: Array, probed: Probed) -> Array:
        return average + _RENEWED * (safe_divide(total, probed.probes) - average)

    def holds(probed: Probed) -> Array:
        most_spread = MOST_SPREAD / jnp.maximum(problem.snapshots / 4, 1)
        is_even = renewed(before.spread, probed.spread, probed) < most_spread
        return is_even & (probed.outliers == 0)

    many, singles = probes_in_a_step(problem), jnp.int32(is_wanted & before.is_pooled)
    probed, is_pooled = probes_as_needed(
        ridge, step * (many + 1), accuracy, singles, holds, is_wanted * many
    )
    kept = jnp.where(is_averaging, before.probes, _REMEMBERED) * ~before.is_pooled
    precisions = before.relative * ridge.norms
    misses = kept * ridge.share_left(precisions)
    total = probed._replace(
        scores=probed.scores + misses * precisions, misses=probed.misses + misses
    )
    after = before._replace(
        relative=safe_divide(total.precisions(ridge, is_pooled), ridge.norms),
        probes=kept + probed.probes,
        is_pooled=is_pooled,
        spread=renewed(before.spread, probed.spread, probed),
        block_variance=renewed(before.block_variance, probed.block_variance, probed),
    )
    return select(is_wanted, after, before)
