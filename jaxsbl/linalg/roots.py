"""Square roots and whiteners of covariance matrices, and their derivatives.

A root R (R Rᴴ = M) or whitener W (W M Wᴴ = I) is defined only up to a rotation, on which no
result depends. So it is computed without derivatives, by whatever method is most accurate, and
then told to follow M by a rule made of products, which stays finite at repeated eigenvalues.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg.batching import sequential_on_cpu
from jaxsbl.linalg.lapack import eigh, qr
from jaxsbl.linalg.products import (
    abs2,
    adjoint,
    diagonal,
    epsilon,
    gram,
    identity_like,
    matmul,
    safe_divide,
    safe_sqrt,
    times_adjoint,
)
from jaxsbl.linalg.stacks import cholesky_solve

_GRAM_TILE = 2048


class Spectrum(NamedTuple):
    """M = D U Λ Uᴴ D, with D² the diagonal of M, so that rank does not depend on units."""

    deviations: Array
    values: Array
    vectors: Array
    rounding: Array
    """The size below which an eigenvalue cannot be told from 0."""

    @property
    def nonzero(self) -> Array:
        return self.values > self.rounding

    def root(self) -> Array:
        return self.deviations[..., None] * self.vectors * safe_sqrt(self.values)[..., None, :]

    def log_det(self) -> Array:
        """log|M| if M has full rank; in general, without the zeros of D and of Λ."""
        values = jnp.where(self.nonzero, self.values, 1)
        deviations = jnp.where(self.deviations > 0, self.deviations, 1)
        return jnp.sum(jnp.log(values) + 2 * jnp.log(deviations), axis=-1)

    def whitener(self) -> Array:
        """A whitener, with a row of zeros for each missing rank."""
        gains = safe_divide(1, safe_sqrt(self.values * self.nonzero))
        return gains[..., None] * adjoint(safe_divide(self.vectors, self.deviations[..., None]))


def correlation_spectrum(matrix: Array, precision: Array | None = None) -> Spectrum:
    """Decompose a positive semidefinite matrix, whose entries have relative error ``precision``."""
    return _spectrum(matrix, diagonal(matrix), precision)


def _spectrum(matrix: Array, variances: Array, precision: Array | None = None) -> Spectrum:
    deviations = safe_sqrt(lax.stop_gradient(variances))
    scales = safe_divide(1, deviations)
    values, vectors = eigh(scales[..., None] * matrix * scales[..., None, :])
    error = epsilon(matrix) if precision is None else precision
    # A negative eigenvalue is rounding, whatever the dtype says.
    norm = values[..., -1:] + values.shape[-1] ** 0.5
    rounding = jnp.maximum(4 * error * norm, -4 * values[..., :1])
    return Spectrum(deviations, values, vectors, rounding)


class Whitener(NamedTuple):
    """A map W with W M Wᴴ = I, and log|M|. Where M is singular, W has rows of zeros."""

    matrix: Array
    log_det: Array


def cholesky_whitener(matrix: Array) -> Whitener:
    """Whiten a positive definite matrix. Not differentiable: see `follow_whitener`."""
    factor, inverse = cholesky_solve(matrix, identity_like(matrix))
    return Whitener(inverse, 2 * jnp.sum(jnp.log(diagonal(factor)), axis=-1))


def inflation(matrix: Array, whitener: Array) -> Array:
    """The diagonal of M times that of M⁻¹: how much each row magnifies rounding."""
    return diagonal(matrix) * abs2(whitener).sum(axis=-2)


def is_well_conditioned(matrix: Array, whitener: Array) -> Array:
    """Whether rounding in the matrices leaves their whiteners most of their digits."""
    return jnp.all(inflation(matrix, whitener) <= epsilon(matrix) ** -0.25, axis=-1)


@jax.custom_jvp
def follow_whitener(whitener: Whitener, matrix: Array) -> Whitener:
    """``whitener``, with the derivative of a whitener of ``matrix`` with a constant range."""
    return whitener


@follow_whitener.defjvp
def _whitener_jvp(primals: tuple, tangents: tuple) -> tuple[Whitener, Whitener]:
    whitener = follow_whitener(*primals)
    change = matmul(whitener.matrix, times_adjoint(tangents[1], whitener.matrix))
    return whitener, Whitener(-0.5 * matmul(change, whitener.matrix), diagonal(change).sum(-1))


@jax.custom_jvp
def follow_whitened(whitener: Whitener, whitened: Array) -> Whitener:
    """`follow_whitener`, given W M Wᴴ with W held, which keeps digits that M would lose."""
    return whitener


@follow_whitened.defjvp
def _whitened_jvp(primals: tuple, tangents: tuple) -> tuple[Whitener, Whitener]:
    def follow(whitened: Array) -> Whitener:
        held, log_det = primals[0]
        # Under vmap a custom derivative needs a batched value, hence the zeros.
        moving = follow_whitener(Whitener(identity_like(held) + 0 * held, log_det), whitened)
        return Whitener(matmul(moving.matrix, held), moving.log_det)

    return jax.jvp(follow, primals[1:], tangents[1:])


@jax.custom_jvp
def invert_positive(matrix: Array) -> Array:
    """The inverse of a positive definite matrix."""
    return gram(adjoint(cholesky_whitener(matrix).matrix))


invert_positive.defjvps(lambda change, inverse, _: -matmul(inverse, matmul(change, inverse)))


def pseudo_inverse(matrix: Array) -> Array:
    """The Moore-Penrose inverse of a positive semidefinite matrix whose rows share one unit."""
    variances = diagonal(matrix)
    common = jnp.broadcast_to(variances.mean(axis=-1, keepdims=True), variances.shape)
    return _inverse(matrix, _spectrum(matrix, common))


def _inverse(matrix: Array, spectrum: Spectrum) -> Array:
    whitener = Whitener(spectrum.whitener(), spectrum.log_det())
    return gram(adjoint(follow_whitener(whitener, matrix).matrix))


@jax.custom_jvp
def follow_root(root: Array, matrix: Array) -> Array:
    """``root``, with the derivative of a root of ``matrix`` at constant rank."""
    return root


@follow_root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root, matrix = follow_root(*primals), primals[1]
    dual = matmul(_inverse(matrix, correlation_spectrum(matrix)), root)
    change = matmul(tangents[1], dual)
    return root, change - 0.5 * matmul(root, matmul(adjoint(dual), change))


def compress(columns: Array) -> Array:
    """A square matrix with the same A Aᴴ as a wide one. Not differentiable: see `follow_root`."""
    return (_lower_factor if columns.shape[-1] < 2 * _GRAM_TILE else _lower_factor_of_many)(columns)


def _lower_factor(wide: Array) -> Array:
    return adjoint(qr(adjoint(wide))[1])


@sequential_on_cpu
def _lower_factor_of_many(wide: Array) -> Array:
    """`_lower_factor`, several times faster by way of A Aᴴ if that is well conditioned."""

    def add_tile(number: Array, total: Array) -> Array:
        return total + gram(lax.dynamic_slice_in_dim(wide, number * _GRAM_TILE, _GRAM_TILE, -1))

    tiles = wide.shape[-1] // _GRAM_TILE
    matrix = lax.fori_loop(0, tiles, add_tile, gram(wide[..., tiles * _GRAM_TILE :]))
    factor, inverse = cholesky_solve(matrix, identity_like(matrix))
    in_range = diagonal(matrix) > jnp.finfo(matrix.dtype).tiny / epsilon(matrix) * wide.shape[-1]
    accurate = is_well_conditioned(matrix, inverse).all() & in_range.all()
    return lax.cond(accurate, lambda: factor, lambda: _lower_factor(wide))


@jax.custom_jvp
def coordinates(tall: Array) -> Array:
    """The columns in an orthonormal basis of their own span, which keeps Aᴴ A."""
    return qr(tall)[1]


@jax.custom_jvp
def span_basis(tall: Array) -> Array:
    """The basis of `coordinates`. Its derivative is NaN unless the columns are independent."""
    return qr(tall)[0]


# To first order, a change outside the span leaves Aᴴ A alone, so only a second derivative inverts.
coordinates.defjvps(lambda change, _, tall: matmul(adjoint(span_basis(tall)), change))


@span_basis.defjvp
def _basis_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    basis, inside = span_basis(*primals), coordinates(*primals)
    outside = tangents[0] - matmul(basis, matmul(adjoint(basis), tangents[0]))
    return basis, matmul(outside, matmul(adjoint(inside), invert_positive(gram(inside))))


@jax.custom_jvp
def follow_axes(axes: tuple[Array, Array], matrix: Array, least_gap: Any) -> tuple[Array, Array]:
    """Eigenvalues and vectors of ``matrix``. Those within ``least_gap`` do not mix."""
    return axes


@follow_axes.defjvp
def _axes_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    values, vectors = follow_axes(*primals)
    change = matmul(adjoint(vectors), matmul(tangents[1], vectors))
    gaps = values[..., None, :] - values[..., None]
    gaps *= jnp.abs(gaps) > primals[2]
    return (values, vectors), (diagonal(change), matmul(vectors, safe_divide(change, gaps)))


def eigenvectors(matrix: Array) -> Array:
    """Those of a Hermitian matrix of norm about 1, with a derivative."""
    return follow_axes(eigh(matrix), matrix, epsilon(matrix) ** 0.6)[1]


@jax.custom_jvp
def tail_projector(matrix: Array, values: Array, vectors: Array, tail: Array) -> Array:
    """The projector on the eigenvectors of ``matrix`` that ``tail`` marks.

    Its derivative needs a gap only between the marked eigenvalues and the others.
    """
    return gram(vectors * tail[..., None, :])


@tail_projector.defjvp
def _projector_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    _, values, vectors, tail = primals
    side = tail.astype(values.dtype)
    slopes = safe_divide(
        side[..., None] - side[..., None, :], values[..., None] - values[..., None, :]
    )
    change = slopes * matmul(adjoint(vectors), matmul(tangents[0], vectors))
    return tail_projector(*primals), matmul(vectors, times_adjoint(change, vectors))
