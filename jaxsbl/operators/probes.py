"""Estimating each atom's *precision*, φᴴ Σ⁻¹ φ with that atom left out of Σ, by simulation.

A probe simulates data from the prior and the noise, and the posterior mean then misses the weights
by a draw from the posterior. With a precision S and p = γ S, an atom's squared score has the mean
S / (1 + p), and its squared miss over γ has the mean 1 / (1 + p). So their ratio estimates S. It is
never negative, and K probes give it to about √(2/K), however coherent the atoms are.

Incoherent atoms all have nearly one precision for their norm, which a single probe gives by pooling
them. Every probe also tests that *shortcut*.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, safe_divide, select
from jaxsbl.model.problem import Problem
from jaxsbl.model.transform import Purpose, fixed_key
from jaxsbl.operators.ridge import Accuracy, Ridge, Solved

# A derivative takes this many probes, since a loop of unknown length cannot be reversed.
_DERIVATIVE_PROBES = 8
DIFFERENTIABLE = Accuracy(relative=1e-3)
MOST_SPREAD = 0.1
"""The `Probed.spread` up to which the shortcut holds, with a few snapshots."""
# The share of a running average that each step renews.
_RENEWED = 0.25


class Probed(NamedTuple):
    """Sums over some probes."""

    scores: Array
    misses: Array
    """Of each weight, squared, over its prior variance."""
    spread: Array
    """The variance of the precisions over their squared mean, as the shortcut leaves it."""
    outliers: Array
    """How many probes met an atom, or a support, far beyond what the shortcut allows."""
    block_variance: Array
    """The variance of an unused block's q/s in one probe, over that of incoherent atoms."""
    errors: Array | None
    """The squared misses of the amplitudes, if they are not the weights."""

    def precisions(self, ridge: Ridge, is_pooled: ArrayLike) -> Array:
        """The estimate for each atom, in the units of `Ridge`."""
        own = safe_divide(self.scores, self.misses)
        return jnp.where(is_pooled, _pooled(ridge, self.scores, self.misses), own)


def draw(ridge: Ridge, number: ArrayLike, accuracy: Accuracy) -> Solved:
    """One probe. Its ``shrunk`` weights have the posterior's covariance, and a mean of 0."""
    dictionary = ridge.dictionary
    shape = 1, dictionary.matrix.shape[0]
    noise = jax.random.normal(fixed_key(Purpose.NOISE, number), shape, dictionary.dtype)
    return ridge.solve(
        noise, accuracy, prior=signs(number, (1, len(ridge.norms)), dictionary.dtype)
    )


def signs(number: ArrayLike, shape: tuple[int, int], dtype: np.dtype) -> Array:
    """Random numbers of modulus 1, whose squares add no error to an estimate."""
    # Each takes one bit of a random word, where jax.random.rademacher would take a whole word.
    count = shape[0] * shape[1]
    words = jax.random.bits(fixed_key(Purpose.WEIGHTS, number), (2, -(-count // 32), 1), jnp.uint32)
    bits = (words >> jnp.arange(32, dtype=jnp.uint32) & 1).reshape(2, -1)[:, :count]
    parts = (2 * bits.astype(jnp.finfo(dtype).dtype) - 1).reshape(2, *shape)
    return lax.complex(*parts) * 0.5**0.5 if dtype.kind == "c" else parts[0]


def probe(ridge: Ridge, number: ArrayLike, accuracy: Accuracy) -> Probed:
    """The sums of one probe."""
    solved = draw(ridge, number, accuracy)
    scores, misses = abs2(solved.scores[0]), abs2(solved.shrunk[0])
    weights, is_used = ridge.deviations * solved.shrunk, ridge.norms > 0
    pooled = _pooled(ridge, scores, misses)

    # If the shortcut holds, what the noise and the other atoms add to each atom's score is
    # Gaussian, with the pooled precision for its variance. These ratios are then χ² variables.
    ratios = safe_divide(abs2(solved.scores + pooled * weights)[0], pooled)
    variance = 1 if jnp.iscomplexobj(weights) else 2
    mean = jnp.mean(ratios, where=is_used)
    spread = safe_divide(jnp.mean(ratios**2, where=is_used), mean**2) / (1 + variance) - 1
    # A few coherent atoms would be lost in that mean, but they matter most if they are in use.
    leverages = 1 - ridge.share_left(pooled)
    chance = 0.5 * leverages.sum() + 6 * jnp.sqrt(variance * jnp.sum(leverages**2)) + 8 * variance
    is_outlying = jnp.sum(leverages * (ratios - 1)) > chance
    is_outlying |= ratios.max() > 1.5 * variance * (jnp.log(len(ratios)) + 8)

    errors = None if ridge.root is None else abs2(ridge.amplitudes(weights)[0])
    block_variance = _block_variance(ridge, scores, pooled) / variance
    return Probed(scores, misses, spread, is_outlying.astype(mean.dtype), block_variance, errors)


def _pooled(ridge: Ridge, scores: Array, misses: Array) -> Array:
    total = jnp.sum(misses, where=ridge.norms > 0)
    return ridge.norms * safe_divide(safe_divide(scores, ridge.norms).sum(), total)


def _block_variance(ridge: Ridge, scores: Array, precisions: Array) -> Array:
    size = ridge.dictionary.size
    if size == 1:
        return jnp.zeros((), scores.dtype)
    q, s, squares = map(ridge.per_block, (scores, precisions, precisions**2))
    is_unused = (ridge.deviations[::size] == 0) & (s > 0)
    total = jnp.sum(safe_divide((q - s) ** 2, squares), where=is_unused)
    return total / jnp.maximum(is_unused.sum(), 1)


def more_probes(
    ridge: Ridge,
    first: ArrayLike,
    accuracy: Accuracy,
    is_unfinished: Callable[[Probed, Array], Array],
) -> tuple[Probed, Array]:
    """The sums of probes numbered from ``first``, and their count."""
    one = jax.jit(lambda number: probe(ridge, number, accuracy))

    def add(state: tuple[Probed, Array]) -> tuple[Probed, Array]:
        total, count = state
        return jax.tree.map(jnp.add, total, one(first + count)), count + 1

    blank = jax.tree.map(jnp.zeros_like, one.eval_shape(first + jnp.int32(0)))
    return lax.while_loop(lambda state: is_unfinished(*state), add, (blank, jnp.int32(0)))


def smooth_probes(ridge: Ridge) -> Probed:
    """The sums of a few probes, with a derivative."""
    each = jax.checkpoint(lambda number: probe(ridge, number, DIFFERENTIABLE))
    return jax.tree.map(lambda x: x.sum(axis=0), lax.map(each, jnp.arange(_DERIVATIVE_PROBES)))


class Estimates(NamedTuple):
    """Running averages of the probes of a fit."""

    relative: Array
    """Each precision over its atom's squared norm, which hardly changes while ρ is learned."""
    probes: Array
    """How many that averages."""
    is_pooled: Array
    """Whether the shortcut has held so far. Once it has failed, it is not tried again."""
    spread: Array
    block_variance: Array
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
    return max(2 if jnp.iscomplexobj(problem.data) else 4, problem.data.shape[2] // 2)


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
    many, most_spread = (
        probes_in_a_step(problem),
        MOST_SPREAD / jnp.maximum(problem.snapshots / 4, 1),
    )

    def renewed(average: Array, value: Array) -> Array:
        return average + _RENEWED * (value - average)

    def is_pooled(probed: Probed, count: Array) -> Array:
        holds = (probed.outliers == 0) & (renewed(before.spread, probed.spread) < most_spread)
        return before.is_pooled & (count == 1) & holds

    def is_unfinished(probed: Probed, count: Array) -> Array:
        return is_wanted & (count < many) & ~is_pooled(probed, count)

    probed, count = more_probes(ridge, step * many, accuracy, is_unfinished)
    # While γ moves, earlier probes soon mislead, and count only half as much as these.
    kept = (
        jnp.minimum(before.probes, jnp.where(is_averaging, jnp.inf, many / 2)) * ~before.is_pooled
    )
    precisions = before.relative * ridge.norms
    misses = kept * ridge.share_left(precisions)
    total = probed._replace(
        scores=probed.scores + misses * precisions, misses=probed.misses + misses
    )
    after = before._replace(
        relative=safe_divide(total.precisions(ridge, is_pooled(probed, count)), ridge.norms),
        probes=kept + count,
        is_pooled=is_pooled(probed, count),
        spread=renewed(before.spread, probed.spread),
        block_variance=renewed(before.block_variance, probed.block_variance / count),
    )
    return select(is_wanted, after, before)
