"""Factorisations that are safe to batch. None is differentiable: `roots` adds the derivatives.

On a GPU, jaxlib batches Cholesky factorisations and triangular solves of any size, but eigenvectors
and singular vectors only of small matrices, and it forms the Q of a QR one matrix at a time.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg.batching import sequential_lapack
from jaxsbl.linalg.cholesky_qr import cholesky_qr
from jaxsbl.linalg.jacobi import jacobi_axes

# The most rows for which a GPU batches its own singular value decomposition.
_SMALL = 32
# Jacobi's rotations take some tens of launches for each row, which only a long batch repays.
_ROWS_FOR_EACH_MEMBER = 4


def _batched(
    kernel: Callable[..., Any], substitute_for: Callable[..., Any] = lambda *_: None
) -> Callable[..., Any]:
    """Extend a function of single matrices over leading axes, which all arguments share."""
    safe = sequential_lapack(kernel, substitute_for)

    @jax.jit
    @wraps(kernel)
    def extended(*matrices: Array) -> Any:
        return safe(*matrices) if matrices[0].ndim == 2 else jax.vmap(extended)(*matrices)

    return extended


def _forward(matrix: Array, right: Array) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return factor, lax.linalg.triangular_solve(factor, right, left_side=True, lower=True)


def cholesky_solve(matrix: Array, right: Array) -> tuple[Array, Array]:
    """L and L⁻¹ ``right``, where L Lᴴ = ``matrix``; NaN unless that is positive definite."""
    if matrix.shape[-1] > 1:
        return _batched_forward(matrix, right)
    factor = jnp.sqrt(lax.stop_gradient(matrix.real))
    return factor.astype(matrix.dtype), lax.stop_gradient(right) / factor


_batched_forward = _batched(_forward)


@_batched
def solve_positive(matrix: Array, right: Array) -> Array:
    """``matrix``⁻¹ ``right``; NaN unless the matrix is positive definite."""
    factor, half = _forward(matrix, right)
    return lax.linalg.triangular_solve(
        factor, half, left_side=True, lower=True, transpose_a=True, conjugate_a=True
    )


@_batched
def solve_general(matrix: Array, right: Array) -> Array:
    """``matrix``⁻¹ ``right``, for any matrix that is not singular."""
    return jnp.linalg.solve(matrix, right)


@_batched
def solve_upper(factor: Array, right: Array) -> Array:
    """``factor``⁻¹ ``right``, for an upper triangular factor."""
    return lax.linalg.triangular_solve(factor, right, left_side=True, lower=False)


@_batched
def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues and the eigenvectors of a Hermitian matrix."""
    vectors, values = lax.linalg.eigh(matrix)
    return values, vectors


def _jacobi_for(members: int, rows: int, columns: int) -> Callable | None:
    return jacobi_axes if _SMALL < rows <= _ROWS_FOR_EACH_MEMBER * members else None


@partial(_batched, substitute_for=_jacobi_for)
def principal_axes(root: Array) -> tuple[Array, Array]:
    """All eigenvalues of R Rᴴ, descending, and its eigenvectors, without forming it."""
    vectors, values, _ = jnp.linalg.svd(root)
    return jnp.pad(values**2, (0, len(root) - len(values))), vectors


def _cholesky_qr_for(members: int, rows: int, columns: int) -> Callable | None:
    return partial(cholesky_qr, cholesky_solve=cholesky_solve) if rows >= columns > 0 else None


@partial(_batched, substitute_for=_cholesky_qr_for)
def qr(tall: Array) -> tuple[Array, Array]:
    """Orthonormal columns Q and a square, upper triangular R, with Q R = ``tall``."""
    return lax.linalg.qr(tall, full_matrices=False)
