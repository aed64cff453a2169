"""Products and elementwise helpers."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

T = TypeVar("T")

# A GPU would otherwise round float32 factors to 10 bits.
_EXACT = lax.Precision.HIGHEST

# From this many columns, XLA's CPU kernel for a product and a sum is far slower than two products.
_WIDE = 2048
# From this size, Gauss's three real products beat one of twice the size.
_THREE_PRODUCTS = 128


def matmul(a: Array, b: Array) -> Array:
    """The matrix product, at full precision on every device."""
    return _in_real_parts(partial(jnp.matmul, precision=_EXACT), a, b, -1)


def times_adjoint(a: Array, b: Array) -> Array:
    """A Bᴴ, for equal leading axes. On a CPU, forming Bᴴ can take half as long as the product."""
    *leading, _, last = range(a.ndim)
    axes = ((last,), (last,)), (leading, leading)
    product = partial(lax.dot_general, dimension_numbers=axes, precision=_EXACT)
    return _in_real_parts(product, a, b.conj(), -2)


def _in_real_parts(product: Callable[..., Array], a: Array, b: Array, free: int) -> Array:
    """XLA's CPU kernels run real products faster than complex ones.

    ``free`` is the axis of ``b`` that the product keeps.
    """
    if not (jnp.iscomplexobj(a) and jnp.iscomplexobj(b)):
        return product(a, b)
    rows, columns = a.shape[-2], b.shape[free]
    if min(rows, columns, a.shape[-1]) >= _THREE_PRODUCTS:
        real, imaginary = product(a.real, b.real), product(a.imag, b.imag)
        both = product(a.real + a.imag, b.real + b.imag)
        return lax.complex(real - imaginary, both - real - imaginary)
    parts = product(jnp.concatenate([a.real, a.imag], -2), jnp.concatenate([b.real, b.imag], free))
    upper, lower = parts[..., :rows, :], parts[..., rows:, :]
    return lax.complex(
        upper[..., :columns] - lower[..., columns:], upper[..., columns:] + lower[..., :columns]
    )


def matvec(matrix: Array, vector: Array) -> Array:
    """The product of a matrix and a vector."""
    return matmul(matrix, vector[..., None])[..., 0]


def adjoint(a: Array) -> Array:
    """Aᴴ."""
    return a.conj().mT


def gram(a: Array) -> Array:
    """A Aᴴ."""
    return times_adjoint(a, a)


def inner(a: Array, b: Array) -> Array:
    """Re(a b̄), entry by entry."""
    if jnp.iscomplexobj(a) and jnp.iscomplexobj(b):
        return a.real * b.real + a.imag * b.imag
    return a.real * b.real


def abs2(a: Array) -> Array:
    """|a|², entry by entry, differentiable at zero."""
    return inner(a, a)


def column_sums(a: Array) -> Array:
    """The sum over rows."""
    if a.shape[-1] >= _WIDE:
        return matmul(jnp.ones((1, a.shape[-2]), a.dtype), a)[..., 0, :]
    # Under vmap, an axis of length 1 can make XLA's CPU kernel eight times slower.
    return column_sums(a[0])[None] if a.ndim > 2 and len(a) == 1 else a.sum(axis=-2)


def diagonal(a: Array) -> Array:
    """The real diagonal of a Hermitian matrix."""
    entries = a.real.reshape(*a.shape[:-2], a.shape[-1] ** 2)
    return lax.slice_in_dim(entries, 0, None, a.shape[-1] + 1, axis=-1)


def identity_like(a: Array) -> Array:
    """Identity matrices with the batch axes, rows and dtype of ``a``."""
    rows = a.shape[-2]
    return jnp.broadcast_to(jnp.eye(rows, dtype=a.dtype), (*a.shape[:-1], rows))


def epsilon(a: Array) -> float:
    """The relative rounding error of ``a``'s dtype."""
    return float(jnp.finfo(a.dtype).eps)


def select(condition: ArrayLike, chosen: T, otherwise: T) -> T:
    """``jnp.where`` over two pytrees of one structure."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def safe_divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, with value and derivative 0 where the denominator is 0."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def safe_sqrt(a: Array) -> Array:
    """The square root, with value and derivative 0 where ``a`` is not positive."""
    empty = a <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, a)))
