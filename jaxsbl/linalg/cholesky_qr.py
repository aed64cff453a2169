"""A QR factorisation made of products and Cholesky factorisations, both of which a GPU batches."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg.products import (
    abs2,
    adjoint,
    epsilon,
    gram,
    identity_like,
    matmul,
    safe_divide,
)


def cholesky_qr(
    tall: Array, cholesky_solve: Callable[[Array, Array], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Q and R from repeated, shifted Cholesky factorisations of Qᴴ Q.

    Each pass factors (1 − δ) Qᴴ Q + δ I, where δ exceeds the rounding of the product, so that it
    cannot fail. For columns A of unit norm, k passes give Rᴴ R = (1 − δᵏ) Aᴴ A + δᵏ I. Enough are
    taken to bring δᵏ below epsilon², which is as much as rounding A would do.

    Q R = A always. Where the columns are exactly dependent, Q is short of unit norm.
    """
    rows, columns = tall.shape
    shift = epsilon(tall) * (4 * columns + math.sqrt(rows * columns))
    passes = math.ceil(2 * math.log(epsilon(tall)) / math.log(shift))
    # Dividing by the largest entry first keeps the squares in range.
    peaks = jnp.abs(tall).max(axis=0)
    norms = peaks * jnp.sqrt(abs2(tall * safe_divide(1, peaks)).sum(axis=0))

    def orthogonalise(_: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, vectors = factors
        overlap = (1 - shift) * gram(vectors) + shift * identity_like(vectors)
        correction, vectors = cholesky_solve(overlap, vectors)
        return matmul(lower, correction), vectors

    vectors = adjoint(tall * safe_divide(1, norms))
    lower, vectors = lax.fori_loop(0, passes, orthogonalise, (identity_like(vectors), vectors))
    return adjoint(vectors), adjoint(lower) * norms
