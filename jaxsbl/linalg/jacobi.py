"""Singular vectors by one-sided Jacobi rotations, which advance a whole batch of matrices at once.

Rotating two rows makes them orthogonal. Once all are, their squared norms are the eigenvalues of
R Rᴴ, and the product of the rotations holds its eigenvectors.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg.products import abs2, adjoint, epsilon, safe_divide

# Up to 10 sweeps over all pairs are usual. Eigenvalues that span many decades take twice that.
_MOST_SWEEPS = 30


class _Pairs(NamedTuple):
    """The rows in two halves, whose members meet one to one. Each ends in a row of Uᴴ."""

    upper: Array
    lower: Array
    has_rotated: Array
    """Whether any pair in this sweep was not yet orthogonal."""


def jacobi_axes(root: Array) -> tuple[Array, Array]:
    """All eigenvalues of R Rᴴ, descending, and its eigenvectors, for three rows or more."""
    rows, columns = root.shape
    # Dividing by the largest entry keeps the squares in range.
    peak = jnp.abs(root).max()
    joined = jnp.concatenate([root * safe_divide(1, peak), jnp.eye(rows, dtype=root.dtype)], axis=1)
    # A row this short is rounding. If R is short of rank, such rows would never become orthogonal.
    negligible = (epsilon(root) / 4) ** 2 * abs2(joined[:, :columns]).sum(axis=1).max()

    def meet(_: Array, pairs: _Pairs) -> _Pairs:
        upper, lower, has_rotated = _rotated(pairs, columns, negligible)
        # As in a round-robin tournament, the first row stays and the others move round one place.
        return _Pairs(
            jnp.concatenate([upper[:1], lower[:1], upper[1:-1]]),
            jnp.concatenate([lower[1:], upper[-1:]]),
            has_rotated,
        )

    def sweep(state: tuple[_Pairs, Array]) -> tuple[_Pairs, Array]:
        pairs, sweeps = state
        fresh = pairs._replace(has_rotated=jnp.array(False))
        return lax.fori_loop(0, 2 * len(pairs.upper) - 1, meet, fresh), sweeps + 1

    def unfinished(state: tuple[_Pairs, Array]) -> Array:
        pairs, sweeps = state
        return pairs.has_rotated & (sweeps < _MOST_SWEEPS)

    # A row of zeros makes the number even. It never rotates, and a sweep returns it to its place.
    upper, lower = jnp.split(jnp.pad(joined, ((0, rows % 2), (0, 0))), 2)
    first = _Pairs(upper, lower, jnp.array(True)), jnp.int32(0)
    last = lax.while_loop(unfinished, sweep, first)[0]
    orthogonal, axes = jnp.split(jnp.concatenate([last.upper, last.lower])[:rows], [columns], 1)
    # Rounding in the rotations stretches both parts of a row alike, so this undoes it.
    stretch = abs2(axes).sum(axis=1)
    values = abs2(peak * orthogonal).sum(axis=1) / stretch
    order = jnp.argsort(-values)
    return values[order], adjoint(axes * lax.rsqrt(stretch)[:, None])[:, order]


def _rotated(pairs: _Pairs, columns: int, negligible: Array) -> _Pairs:
    """With each pair made orthogonal in its first ``columns``, by the smaller of two angles."""
    upper, lower = pairs.upper[:, :columns], pairs.lower[:, :columns]
    first, second = abs2(upper).sum(axis=1), abs2(lower).sum(axis=1)
    overlap = jnp.sum(upper * lower.conj(), axis=1)
    size = jnp.abs(overlap)
    rotates = size > 4 * epsilon(size) * jnp.sqrt(first) * jnp.sqrt(second)
    rotates &= jnp.minimum(first, second) > negligible

    half_gap = (second - first) / 2
    denominator = half_gap + jnp.copysign(jnp.hypot(half_gap, size), half_gap)
    tangent = safe_divide(overlap, rotates * denominator)[:, None]
    cosine = lax.rsqrt(1 + abs2(tangent))
    return _Pairs(
        cosine * (pairs.upper - tangent * pairs.lower),
        cosine * (pairs.lower + tangent.conj() * pairs.upper),
        pairs.has_rotated | rotates.any(),
    )
