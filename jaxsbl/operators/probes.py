"""Estimating each atom's *precision*, φᴴ Σ⁻¹ φ with that atom left out of Σ, by simulation.

A probe draws weights from the prior and adds noise, and the posterior mean then misses those weights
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
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, safe_divide
from jaxsbl.model.transform import fixed_key
from jaxsbl.operators.ridge import Accuracy, Ridge, Solved

# A derivative takes this many probes, since a loop of unknown length cannot be reversed.
_DERIVATIVE_PROBES = 8
DIFFERENTIABLE = Accuracy(relative=1e-3)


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


def draw(ridge: Ridge, key: Array, accuracy: Accuracy, white: Callable | None = None) -> Solved:
    """One probe. Its ``shrunk`` weights are a draw from the posterior, less its mean.

    They have its covariance, and are also Gaussian if ``white`` is the normal in place of `signs`.
    """
    dictionary, (first, second) = ridge.dictionary, jax.random.split(key)
    noise = jax.random.normal(first, (1, dictionary.matrix.shape[0]), dictionary.dtype)
    return ridge.solve(
        noise, accuracy, prior=(white or signs)(second, (1, len(ridge.norms)), dictionary.dtype)
    )


def signs(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Random numbers of modulus 1, whose squares add no error to an estimate."""
    parts = jax.random.rademacher(key, (2, *shape), jnp.finfo(dtype).dtype)
    return lax.complex(*parts) * 0.5**0.5 if dtype.kind == "c" else parts[0]


def key_of(number: ArrayLike) -> Array:
    """The key of a probe."""
    return jax.random.fold_in(jax.random.fold_in(fixed_key(), 2**31 - 1), number)


def probe(ridge: Ridge, number: ArrayLike, accuracy: Accuracy) -> Probed:
    """The sums of one probe."""
    solved = draw(ridge, key_of(number), accuracy)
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
    leverages = 1 - 1 / (1 + ridge.deviations**2 * pooled)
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
    q, s, squares = (x.reshape(-1, size).sum(axis=1) for x in (scores, precisions, precisions**2))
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
    one = jax.jit(probe, static_argnums=2)

    def add(state: tuple[Probed, Array]) -> tuple[Probed, Array]:
        total, count = state
        return jax.tree.map(jnp.add, total, one(ridge, first + count, accuracy)), count + 1

    blank = jax.tree.map(jnp.zeros_like, one.eval_shape(ridge, first + jnp.int32(0), accuracy))
    return lax.while_loop(lambda state: is_unfinished(*state), add, (blank, jnp.int32(0)))


def smooth_probes(ridge: Ridge) -> Probed:
    """The sums of a few probes, with a derivative."""
    each = jax.checkpoint(lambda number: probe(ridge, number, DIFFERENTIABLE))
    return jax.tree.map(lambda x: x.sum(axis=0), lax.map(each, jnp.arange(_DERIVATIVE_PROBES)))
