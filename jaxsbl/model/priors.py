"""The prior on the amplitudes: blocks of atoms that share a variance."""

from dataclasses import dataclass, field
from numbers import Integral

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import epsilon, matmul


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Blocks:
    """Adjacent atoms that are switched on together: block b has the prior N(0, γ_b C).

    Parameters
    ----------
    size
        Atoms in each block.
    rho
        The correlation ρ of neighbours within a block, in [0, 1], so that C_ij = ρ^|i − j|.
        ``None`` learns it.
    """

    size: int = field(metadata={"static": True})
    rho: ArrayLike | None = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.size, Integral) or self.size < 1:
            raise ValueError(f"size must be a positive integer, not {self.size!r}")


def correlation(size: int, rho: Array) -> Array:
    """C, of shape (size, size)."""
    # Unlike rho ** lag, a running product has a finite derivative at 0.
    position = jnp.arange(size)
    powers = jnp.cumprod(jnp.where(position == 0, 1, rho))
    return powers[jnp.abs(position[:, None] - position)]


def correlation_derivatives(size: int, rho: Array) -> tuple[Array, Array]:
    """The first and second derivatives of C in ρ."""
    position = jnp.arange(size, dtype=rho.dtype)
    lag = jnp.abs(position[:, None] - position)
    return lag * rho ** jnp.maximum(lag - 1, 0), lag * (lag - 1) * rho ** jnp.maximum(lag - 2, 0)


def correlation_root(size: int, rho: Array) -> Array:
    """The Cholesky factor of C, in closed form."""
    # Its derivative is infinite at ρ = 1, though C's is not, so stay one rounding below.
    rho = rho - lax.stop_gradient(jnp.maximum(rho - (1 - epsilon(rho) / 2), 0))
    innovations = jnp.where(jnp.arange(size) == 0, 1, jnp.sqrt((1 - rho) * (1 + rho)))
    return jnp.tril(correlation(size, rho)) * innovations


def mix_blocks(columns: Array, matrix: Array) -> Array:
    """Multiply each block of columns by one (size, size) matrix, on the right."""
    return matmul(columns.reshape(-1, len(matrix)), matrix).reshape(columns.shape)
