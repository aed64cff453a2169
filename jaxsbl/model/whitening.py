"""Whitening by the noise, whether it is given as variances or as a covariance."""

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import (
    Spectrum,
    Whitener,
    adjoint,
    cholesky_whitener,
    correlation_spectrum,
    diagonal,
    epsilon,
    follow_whitener,
    gram,
    identity_like,
    matmul,
    safe_divide,
    safe_sqrt,
    times_adjoint,
)

# Relative asymmetry, or negative eigenvalue, that rounding can explain even in single precision.
_FORGIVEN = 1e-4


def whiten(whitener: Array, columns: Array) -> Array:
    """Apply a whitener of shape (bins, sensors, sensors), or one given by its diagonal."""
    if whitener.ndim == 2:
        return whitener[..., None] * columns
    return matmul(whitener.astype(columns.dtype), columns)


def whiten_variances(variances: Array) -> Whitener:
    """The diagonal that whitens independent sensors. One of variance 0 counts as not measured."""
    log_det = jnp.sum(jnp.log(jnp.where(variances > 0, variances, 1)), axis=-1)
    return Whitener(safe_divide(1, safe_sqrt(variances)), log_det)


def whiten_covariance(covariance: Array, spectrum: Spectrum) -> Whitener:
    """Whiten by a covariance, given its spectrum. Its null space counts as not measured."""
    # The spectrum's whitener is blind along D² times the null space, which is not orthogonal to
    # the range. Projecting first matters to a dictionary that was not projected with the data.
    null = _null_basis(spectrum)
    whitener = spectrum.whitener()
    whitener -= times_adjoint(matmul(whitener, null), null)

    # What turns the determinant of the equilibrated range into the pseudo-determinant.
    overlap = gram(adjoint(spectrum.deviations[..., None] * null))
    padding = identity_like(overlap) * (diagonal(overlap) == 0)[..., None]
    log_det = spectrum.log_det() - cholesky_whitener(overlap + padding).log_det
    return follow_whitener(Whitener(whitener, log_det), covariance)


def _null_basis(spectrum: Spectrum) -> Array:
    """Orthonormal columns that span the null space, padded with zeros to a square."""
    projector = gram(spectrum.vectors * ~spectrum.nonzero[..., None, :])
    # Rounding leaks between kinds of sensor, and units 1e8 apart would magnify the leak.
    leak = 10 * spectrum.rounding[..., None]
    projector = jnp.where(jnp.abs(projector) > leak, projector, 0)
    smallest = jnp.min(spectrum.deviations, where=spectrum.deviations > 0, initial=1)
    span = projector * safe_divide(smallest, spectrum.deviations)[..., None]
    overlap = correlation_spectrum(gram(adjoint(span)), spectrum.rounding)
    return times_adjoint(span, overlap.whitener())


def stored_precision(matrix: Array) -> Array:
    """The relative error of the entries: that of float32 if they have passed through it."""
    parts = lax.stop_gradient(jnp.stack([matrix.real, matrix.imag]))
    single = jnp.finfo(jnp.float32)
    rounded = jnp.all(lax.reduce_precision(parts, single.nexp, single.nmant) == parts)
    return jnp.where(rounded, float(single.eps), epsilon(matrix)).astype(parts.dtype)


def is_hermitian(matrix: Array, scale: Array) -> Array:
    """Whether the matrices equal their adjoints, but for rounding of entries of size ``scale``."""
    return jnp.all(jnp.abs(matrix - adjoint(matrix)) <= _FORGIVEN * scale)


def is_covariance(matrix: Array, spectrum: Spectrum) -> Array:
    """Whether the matrices are finite, Hermitian and positive semidefinite."""
    scale = spectrum.deviations[..., None] * spectrum.deviations[..., None, :]
    bounded = jnp.all(jnp.abs(matrix) <= 2 * scale)
    definite = jnp.all(spectrum.values[..., 0] >= -_FORGIVEN * spectrum.values[..., -1])
    return is_hermitian(matrix, scale) & bounded & definite
