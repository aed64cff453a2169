"""Products and elementwise helpers."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg.devices import on_accelerator

T = TypeVar("T")

# A GPU would otherwise round float32 factors to 10 bits.
_EXACT = lax.Precision.HIGHEST

# From this many columns, XLA's CPU kernel for a product and a sum is far slower than two products.
_WIDE = 2048
# From this size, Gauss's three real products beat one of twice the size.
_THREE_PRODUCTS = 128
# From this size, two real products for a complex A Aᴴ beat one of twice their joint size.
_TWO_PRODUCTS = 48
# A triangular or symmetric product is split into bands of at least this many rows. More bands
# would skip little more of the arithmetic, and each has to be compiled.
_BAND_ROWS, _MOST_BANDS = 192, 4


def matmul(a: Array, b: Array) -> Array:
    """The matrix product, at full precision on every device."""
    return _product(a, b, adjoint=False)


def times_adjoint(a: Array, b: Array) -> Array:
    """A Bᴴ, for equal leading axes. On a CPU, forming Bᴴ can take half as long as the product."""
    return _product(a, b, adjoint=True)


@partial(jax.jit, static_argnames="adjoint", inline=True)
def _product(a: Array, b: Array, adjoint: bool) -> Array:
    """XLA's CPU kernels multiply real and imaginary parts faster than complex numbers."""
    multiply = partial(jnp.matmul, precision=_EXACT)
    if adjoint:
        *leading, _, last = range(a.ndim)
        axes = ((last,), (last,)), (leading, leading)
        multiply = partial(lax.dot_general, dimension_numbers=axes, precision=_EXACT)
    if not (jnp.iscomplexobj(a) and jnp.iscomplexobj(b)):
        return multiply(a, b.conj() if adjoint else b)

    sign, free = (-1, -2) if adjoint else (1, -1)
    if min(*a.shape[-2:], b.shape[free]) >= _THREE_PRODUCTS:
        rr, ii = multiply(a.real, b.real), sign * multiply(a.imag, b.imag)
        return lax.complex(rr - ii, multiply(a.real + a.imag, b.real + sign * b.imag) - rr - ii)
    parts = multiply(jnp.concatenate([a.real, a.imag], -2), jnp.concatenate([b.real, b.imag], free))
    (rr, ri), (ir, ii) = (jnp.split(half, 2, axis=-1) for half in jnp.split(parts, 2, axis=-2))
    return lax.complex(rr - sign * ii, ir + sign * ri)


def matvec(matrix: Array, vector: Array) -> Array:
    """The product of a matrix and a vector."""
    return matmul(matrix, vector[..., None])[..., 0]


def adjoint(a: Array) -> Array:
    """Aᴴ."""
    return a.conj().mT


def gram(a: Array, weights: Array | None = None) -> Array:
    """A Aᴴ, or A diag(``weights``) Aᴴ for real weights. Its symmetry spares up to half the work."""
    weighted, size = a if weights is None else a * weights, min(a.shape[-2:])
    if jnp.iscomplexobj(a) and size >= _TWO_PRODUCTS:
        # The real part is symmetric and the imaginary part antisymmetric, so their sum holds both.
        both = times_adjoint(weighted.real + weighted.imag, a.real)
        both += times_adjoint(weighted.imag - weighted.real, a.imag)
        return lax.complex(both + both.mT, both - both.mT) / 2
    bands = _bands(a.shape[-2])
    if len(bands) == 1 or size < _BAND_ROWS:
        return times_adjoint(weighted, a)
    lower = [
        [times_adjoint(weighted[..., band, :], a[..., other, :]) for other in bands[: i + 1]]
        for i, band in enumerate(bands)
    ]
    return jnp.block(
        [row + [adjoint(below[i]) for below in lower[i + 1 :]] for i, row in enumerate(lower)]
    )


def lower_times(lower: Array, b: Array) -> Array:
    """`matmul` by a lower triangular matrix, which skips most of the zeros of a large one."""
    bands = _bands(lower.shape[-1])
    parts = [matmul(lower[..., band, : band.stop], b[..., : band.stop, :]) for band in bands]
    return jnp.concatenate(parts, axis=-2)


def _bands(rows: int) -> list[slice]:
    """The rows, in as many parts as still make fast products. An accelerator prefers one."""
    count = 1 if on_accelerator() else min(max(rows // _BAND_ROWS, 1), _MOST_BANDS)
    return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]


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
        # The kernel of JAX 0.12 for a single row is up to ten times slower than that for two.
        return matmul(jnp.ones((2, a.shape[-2]), a.dtype), a)[..., 0, :]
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


def equilibrated(matrix: Array, free: ArrayLike = True) -> tuple[Array, Array]:
    """D M D with a diagonal of ±1 and a ridge above its rounding, and D as a column.

    The ridge lets duplicate unknowns share a solution. An unknown that is not ``free``, or whose
    diagonal entry is 0, gets a row of the identity and a factor of 0, so that it is held.
    """
    scale = (safe_divide(1, safe_sqrt(jnp.abs(diagonal(matrix)))) * free)[..., None]
    ridge = jnp.where(scale > 0, 32 * epsilon(matrix), 1) * identity_like(matrix)
    return matrix * scale * scale.mT + ridge, scale


def epsilon(a: Array) -> float:
    """The relative rounding error of ``a``'s dtype."""
    return float(jnp.finfo(a.dtype).eps)


def select(condition: ArrayLike, chosen: T, otherwise: T) -> T:
    """``jnp.where`` over two pytrees of one structure."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), chosen, otherwise)


def largest(values: Array, count: int) -> Array:
    """The indices of the largest values, in descending order of value."""
    return lax.top_k(values.astype(jnp.float32), count)[1]


def branch(condition: ArrayLike, chosen: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """``lax.cond``, which traces only one side if the condition is a Python bool."""
    if isinstance(condition, bool):
        return chosen() if condition else otherwise()
    return lax.cond(condition, chosen, otherwise)


def safe_divide(numerator: ArrayLike, denominator: Array) -> Array:
    """The quotient, with value and derivative 0 where the denominator is 0."""
    zero = denominator == 0
    return jnp.where(zero, 0, numerator / jnp.where(zero, 1, denominator))


def safe_sqrt(a: Array) -> Array:
    """The square root, with value and derivative 0 where ``a`` is not positive."""
    empty = a <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, a)))
