"""Factoring a stack of small matrices, such as one for each frequency bin, all at once.

On a CPU, LAPACK takes them one at a time, and for a few rows each call costs several times its
arithmetic. Gaussian elimination takes one step for each row, over the whole stack. Like those of
`lapack`, these functions have no derivatives, and give NaN for a matrix that is not positive
definite.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import lapack

# Elimination is the faster for at least this many matrices, of at most this many rows.
_LEAST_MATRICES, _MOST_ROWS = 8, 16


def cholesky_solve(matrix: Array, right: Array) -> tuple[Array, Array]:
    """L and L⁻¹ ``right``, where L Lᴴ = ``matrix``."""
    if not _suits_elimination(matrix):
        return lapack.cholesky_solve(matrix, right)

    def step(table: Array, row: Array, pivot: Array, number: Array) -> Array:
        rows, row = jnp.arange(len(table))[:, None, None], row * lax.rsqrt(pivot)
        below = table - row[: len(table), None].conj() * row
        return jnp.where(rows > number, below, jnp.where(rows == number, row, table))

    upper, solved = _eliminate(matrix, right, step)
    return jnp.tril(upper.conj().mT), solved


def solve_positive(matrix: Array, right: Array) -> Array:
    """``matrix``⁻¹ ``right``, by the method of Gauss and Jordan."""
    if not _suits_elimination(matrix):
        return lapack.solve_positive(matrix, right)

    def step(table: Array, row: Array, pivot: Array, number: Array) -> Array:
        rows, row = jnp.arange(len(table))[:, None, None], row / pivot
        column = lax.dynamic_index_in_dim(table, number, axis=1)
        return jnp.where(rows == number, row, table - column * row)

    return _eliminate(matrix, right, step)[1]


def _suits_elimination(matrix: Array) -> bool:
    return math.prod(matrix.shape[:-2]) >= _LEAST_MATRICES and 1 < matrix.shape[-1] <= _MOST_ROWS


def _eliminate(matrix: Array, right: Array, step: Callable[..., Array]) -> tuple[Array, Array]:
    """Both sides, after ``step(table, its row, that row's pivot, its number)`` for each row.

    The table holds the two sides next to each other. The stack is its last axis, which is the one
    that a CPU's vector instructions run along.
    """
    joined, rows = lax.stop_gradient(jnp.concatenate([matrix, right], axis=-1)), matrix.shape[-1]

    def advance(number: Array, table: Array) -> Array:
        pivot = table[number, number].real
        return step(table, table[number], jnp.where(pivot > 0, pivot, jnp.nan), number)

    table = jnp.moveaxis(joined.reshape(-1, *joined.shape[-2:]), 0, -1)
    joined = jnp.moveaxis(lax.fori_loop(0, rows, advance, table), -1, 0).reshape(joined.shape)
    return joined[..., :rows], joined[..., rows:]
