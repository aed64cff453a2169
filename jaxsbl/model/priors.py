"""Priors on the amplitudes: block b of adjacent atoms has the prior N(0, γ_b C)."""

from dataclasses import field
from numbers import Integral, Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import correlation_spectrum, epsilon, follow_root, matmul
from jaxsbl.model.arrays import as_array, is_complex
from jaxsbl.model.parts import STATIC, Part, pytree
from jaxsbl.model.whitening import is_covariance

LARGEST_UNKNOWN = 0.9999
"""A prior's unknowns are learned between 0 and this."""


@pytree
class Prior(Part):
    """Blocks of ``size`` uncorrelated atoms, and the base of every other prior.

    To add one, subclass this, decorate it with `pytree`, and write `correlation`. If that has
    unknowns for `fit` to learn, write `unknowns` too. Other fields must be numbers or arrays.
    """

    size: int = field(metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size, Integral) or self.size < 1:
            raise ValueError(f"size must be a positive integer, not {self.size!r}")

    def unknowns(self) -> ArrayLike | None:
        """The starting values of what is learned, each in [0, 1); None if nothing is."""
        return None

    def correlation(self, unknowns: Any) -> Array | None:
        """C, of shape (size, size), positive semidefinite. None stands for the identity."""
        return None

    def root(self, unknowns: Any) -> Array | None:
        """A matrix L with L Lᴴ = C."""
        matrix = self.correlation(unknowns)
        return None if matrix is None else follow_root(correlation_spectrum(matrix).root(), matrix)

    def report(self, unknowns: Any) -> ArrayLike:
        """`Fit.rho`, from which ``Blocks(size, rho)`` must give the same C."""
        matrix = self.correlation(unknowns)
        return 0.0 if matrix is None else matrix

    def checked(self) -> "Prior":
        """The prior to compile, after raising ``ValueError`` for any wrong shape."""
        return self

    def is_valid(self, unknowns: Any) -> ArrayLike:
        """Whether the values make a prior."""
        matrix = self.correlation(unknowns)
        if matrix is not None and matrix.shape != (self.size, self.size):
            raise ValueError(
                f"the correlation of blocks of {self.size} must have shape "
                f"{(self.size, self.size)}, not {matrix.shape}"
            )
        return matrix is None or is_covariance(matrix, correlation_spectrum(matrix))


@pytree
class _KnownCorrelation(Prior):
    matrix: Array | None = None

    def correlation(self, unknowns: None) -> Array | None:
        return self.matrix


@pytree
class Blocks(Prior):
    """Adjacent atoms that are switched on together: block b has the prior N(0, γ_b C).

    Parameters
    ----------
    size
        Atoms in each block.
    rho
        The correlation ρ of neighbours within a block, in [0, 1], so that C_ij = ρ^|i − j|.
        ``None`` learns it. A positive semidefinite matrix of shape (size, size) is C itself.
    """

    rho: ArrayLike | None = 0.0

    def unknowns(self) -> float | None:
        # Learning starts between independent and strongly correlated.
        return 0.5 if self.rho is None else None

    def correlation(self, unknowns: Any) -> Array | None:
        if self.size == 1:
            return None
        lags = np.abs(np.subtract.outer(*[np.arange(self.size, dtype=np.int32)] * 2))
        # The second derivative of 0⁰ would be NaN.
        return jnp.where(lags == 0, 1, self.report(unknowns) ** np.maximum(lags, 1))

    def root(self, unknowns: Any) -> Array | None:
        """The Cholesky factor of C, in closed form."""
        if self.size == 1:
            return None
        # Its derivative is infinite at ρ = 1, though C's is not, so stay one rounding below.
        rho = self.report(unknowns)
        rho -= lax.stop_gradient(jnp.maximum(rho - (1 - epsilon(rho) / 2), 0))
        innovations = jnp.where(np.arange(self.size) == 0, 1, jnp.sqrt((1 - rho) * (1 + rho)))
        return jnp.tril(jnp.asarray(Blocks(self.size, None).correlation(rho))) * innovations

    def report(self, unknowns: Any) -> Any:
        """ρ."""
        return unknowns if self.rho is None else self.rho

    def checked(self) -> Prior:
        if self.rho is None:
            return Prior(1) if self.size == 1 else self
        if isinstance(self.rho, Real) and self.rho == 0:
            return Prior(self.size)
        rho = as_array("rho", self.rho)
        if rho.shape == (self.size, self.size):
            return _KnownCorrelation(self.size, rho)
        if rho.shape or is_complex(rho):
            raise ValueError(
                f"rho must be one real number or a matrix of shape {(self.size, self.size)}, not "
                f"{rho.dtype} with shape {rho.shape}"
            )
        return Blocks(self.size, rho)

    def is_valid(self, unknowns: Any) -> Array:
        rho = self.report(unknowns)
        return (rho >= 0) & (rho <= 1)


def mix_blocks(columns: Array, matrix: Array | None) -> Array:
    """Multiply each block of columns on the right by one matrix, of which None is the identity."""
    if matrix is None:
        return columns
    return matmul(columns.reshape(-1, len(matrix)), matrix).reshape(columns.shape)
