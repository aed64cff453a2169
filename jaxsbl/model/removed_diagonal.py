"""A covariance whose diagonal was set to zero, as wind-tunnel users do to remove self-noise.

The diagonal is rebuilt from the other entries: that of the matrix of low rank which fits them, plus
the white noise that would scatter them as much as they do about that matrix.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.linalg import (
    abs2,
    branch,
    diagonal,
    eigh,
    entry_point,
    epsilon,
    identity_like,
    invert_positive,
    is_traced,
    matmul,
    matvec,
    safe_divide,
    safe_sqrt,
    sequential_on_cpu,
    tail_projector,
)

_STEPS = 12
# An eigenvalue is signal if it is this many times further above the least than the lower quartile
# is. Those of noise lie within about 3.3 times.
_CLEAR = 8


def with_diagonal(matrix: Any, snapshots: Any, noise: Any) -> Any:
    """Covariances, with any removed diagonal rebuilt. ``noise`` is the given one, or None."""
    xp: Any = jnp if is_traced(matrix) else np
    values = xp.asarray(matrix)
    is_removed = ~xp.diagonal(values, axis1=-2, axis2=-1).any() & values.any()
    is_removed = is_removed if xp is jnp else bool(is_removed)
    return branch(is_removed, lambda: _rebuilt(matrix, snapshots, noise), lambda: matrix)


@entry_point
def _rebuilt(matrix: Array, snapshots: Array, noise: Array | None) -> Array:
    unit = lax.stop_gradient(jnp.abs(matrix).max())
    scaled, is_measured = safe_divide(matrix, unit), matrix.any(axis=-1)
    # A last step outside the loop carries the derivative, which Newton's method makes nearly exact.
    signal, tail, dimensions = _step(scaled, sequential_on_cpu(_signal_variances)(scaled))
    sensors = is_measured.sum(axis=-1, keepdims=True, dtype=unit.dtype)
    freedom = jnp.maximum((dimensions - matrix.shape[-1] + sensors) ** 2 - sensors, 1)
    scatter = safe_sqrt(abs2(tail).sum(axis=(-2, -1))[..., None] / freedom)
    variances = scatter * jnp.sqrt(snapshots).astype(unit.dtype)
    if noise is not None:
        noise = diagonal(noise) if noise.ndim == matrix.ndim else noise
        variances = safe_divide(noise if noise.ndim == signal.ndim else noise[..., None], unit)
    # Whatever the noise is, the result must be positive definite.
    least = -eigh(scaled + signal[..., None] * identity_like(scaled))[0][..., :1]
    variances = jnp.maximum(variances, 1.1 * least + 100 * epsilon(unit) * matrix.shape[-1])
    return matrix + (unit * is_measured * (signal + variances))[..., None] * identity_like(matrix)


def _signal_variances(matrix: Array) -> Array:
    # Under vmap this also runs on matrices that have their diagonal.
    steps = jnp.where(diagonal(matrix).any(), 0, _STEPS)
    return lax.fori_loop(0, steps, lambda _, signal: _step(matrix, signal)[0], diagonal(matrix))


def _step(matrix: Array, signal: Array) -> tuple[Array, Array, Array]:
    """Newton's, towards the diagonal that leaves least outside the signal's eigenvectors.

    Also returns what the old diagonal left there, and the dimension of that space.
    """
    sensors = matrix.shape[-1]
    whole = matrix + signal[..., None] * identity_like(matrix)
    values, vectors = eigh(whole)
    least, quartile = values[..., :1], values[..., max(sensors // 4, 1), None]
    # The tail must have more entries than there are unknowns on the diagonal.
    is_tail = (values < least + _CLEAR * (quartile - least)) | (
        np.arange(sensors) ** 2 < sensors + 1
    )
    projector = tail_projector(whole, values, vectors, is_tail)
    tail = matmul(projector, matmul(whole, projector))
    curvature = abs2(projector) + 1e-3 * identity_like(values[..., None])
    stepped = signal - matvec(invert_positive(curvature), diagonal(tail))
    return jnp.maximum(stepped, 0), tail, is_tail.sum(axis=-1, keepdims=True, dtype=values.dtype)
