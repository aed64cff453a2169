"""Priors on the amplitudes: block b of adjacent atoms has the prior N(0, γ_b C)."""

from collections.abc import Sequence
from dataclasses import field, replace
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, correlation_spectrum, epsilon, follow_root, matmul
from jaxsbl.model.arrays import as_array, is_complex
from jaxsbl.model.parts import STATIC, Part, pytree
from jaxsbl.model.whitening import is_covariance

LARGEST_UNKNOWN = 0.9999
"""A prior's unknowns are learned between 0 and this."""

# A learned phase is this many radians times its unknown's distance from ½. Two turns keep the
# bounds of the unknown half a turn away from any starting phase.
_PHASE_RANGE = 4 * np.pi
# exp(iθ) may have a modulus this far above 1 once it is rounded to single precision.
_ROUNDED_MODULUS = 1e-6


@pytree
class Prior(Part):
    """Blocks of ``size`` uncorrelated atoms, and the base of every other prior.

    To add one, subclass this, decorate it with `pytree`, and write `correlation`. If that has
    unknowns for `fit` to learn, write `unknowns` too. Other fields must be numbers or arrays.
    """

    size: Any = field(metadata=STATIC)
    """Atoms in each block, or a list of sizes. The methods see only the largest of a list."""

    is_separable: ClassVar[bool] = True
    """Whether each block has a γ of its own, and the snapshots are independent."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.size) is int and self.size > 0:
            # Every direct call makes several priors, and the general check is slow.
            return
        size = self.size.tolist() if hasattr(self.size, "tolist") else self.size
        sizes: Any = size if isinstance(size, Sequence) else [size]
        if not len(sizes) or not all(
            isinstance(each, Integral) and int(each) > 0 for each in sizes
        ):
            raise ValueError(
                f"size must be a positive integer or a list of them, not {self.size!r}"
            )
        object.__setattr__(self, "size", tuple(map(int, size)) if sizes is size else size)

    def unknowns(self) -> ArrayLike | None:
        """The starting values of what is learned, each in [0, 1); None if nothing is."""
        return None

    @property
    def is_fixed(self) -> bool:
        """Whether it is separable and has no unknowns, so that it only mixes each block's atoms."""
        return self.is_separable and self.unknowns() is None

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
class Autoregressive(Prior):
    """What `Blocks` and `Temporal` share: a process x_m = ρ x_m−1 + u_m, whose ρ may be learned."""

    rho: ArrayLike | None = None
    _has_phase: bool = field(default=False, kw_only=True, repr=False, metadata=STATIC)
    """Whether the unknowns are the modulus of ρ and its phase, as they are for complex data."""

    def unknowns(self) -> ArrayLike | None:
        if self.rho is not None:
            return None
        # Learning starts between independent and strongly correlated, with no phase.
        return np.array([0.5, 0.5]) if self._has_phase else 0.5

    def unknowns_at(self, rho: Array) -> Array:
        """The unknowns that `report` ``rho``, or the nearest that they can."""
        if not self._has_phase:
            return jnp.clip(rho.real, 0, LARGEST_UNKNOWN)
        modulus = jnp.minimum(jnp.abs(rho), LARGEST_UNKNOWN)
        return jnp.stack([modulus, 0.5 + jnp.angle(rho) / _PHASE_RANGE])

    def report(self, unknowns: Any) -> Any:
        """ρ."""
        if self.rho is not None:
            return self.rho
        if not self._has_phase:
            return unknowns
        # A phase of exactly 0 has no derivative, so it stays there until it proves significant.
        phase = jnp.where(unknowns[1] == 0.5, 0, _PHASE_RANGE * (unknowns[1] - 0.5))
        return unknowns[0] * jnp.exp(1j * phase)

    def is_valid(self, unknowns: Any) -> Array:
        return is_correlation(self.report(unknowns))


@pytree
class Blocks(Autoregressive):
    """Adjacent atoms that are switched on together: block b has the prior N(0, γ_b C).

    Parameters
    ----------
    size
        Atoms in each block, or a list with the size of each block in turn.
    rho
        The correlation ρ = E[x_m+1 x̄_m] / γ of neighbours within a block, real or complex, with
        |ρ| ≤ 1. Then C_ij = ρ^(i − j) for i ≥ j. ``None`` learns it, with a phase if the data is
        complex and the phase is significant. A positive semidefinite matrix of shape (size, size)
        is C itself. With a list of sizes it is that of the largest block, and the others take its
        first rows and columns.
    """

    rho: ArrayLike | None = 0.0

    def correlation(self, unknowns: Any) -> Array | None:
        return None if self.size == 1 else _ar1_matrix(self.report(unknowns), self.size)

    def root(self, unknowns: Any) -> Array | None:
        """The Cholesky factor of C, in closed form."""
        if self.size == 1:
            return None
        process = ar1_process(self.report(unknowns))
        return jnp.tril(_ar1_matrix(process.rho, self.size)) * process.deviations(self.size)

    def checked(self) -> Prior:
        if self.rho is None:
            return Prior(1) if self.size == 1 else self
        if isinstance(self.rho, Real) and self.rho == 0:
            return Prior(self.size)
        rho = as_array("rho", self.rho)
        if rho.shape == (self.size, self.size):
            return _KnownCorrelation(self.size, rho)
        if rho.shape:
            raise ValueError(
                f"rho must be one number or a matrix of shape {(self.size, self.size)}, not of "
                f"shape {rho.shape}"
            )
        return Blocks(self.size, rho)


@pytree
class Temporal(Autoregressive):
    """Amplitudes that change slowly: each atom's snapshots are an AR(1) process of variance γ.

    The snapshots must be in order and evenly spaced. Mask any that are missing.

    Parameters
    ----------
    rho
        The correlation ρ = E[x_t+1 x̄_t] / γ of successive snapshots, real or complex, with |ρ| ≤ 1.
        ``None`` learns it, with a phase if the data is complex and the phase is significant.
    size
        As for `Blocks`. The atoms of a block share a γ, and are independent.
    """

    size: Any = field(default=1, kw_only=True, metadata=STATIC)
    is_separable: ClassVar[bool] = False

    def checked(self) -> Prior:
        if self.rho is None:
            return self
        rho = as_array("rho", self.rho)
        if rho.shape:
            raise ValueError(f"the rho of Temporal must be one number, not of shape {rho.shape}")
        return replace(self, rho=rho)


@pytree
class Clusters(Prior):
    """Runs of neighbouring atoms whose ends are unknown, as the paths of a channel make.

    The atoms of a run share one γ. `fit` chooses the runs, and learns from the data how common and
    how long they are, so that isolated atoms are found too. `Fit.gamma` has an entry for each atom.
    """

    size: Any = field(default=1, kw_only=True, repr=False, metadata=STATIC)
    is_separable: ClassVar[bool] = False

    def checked(self) -> Prior:
        if self.size != 1:
            raise ValueError("Clusters finds runs of single atoms: for known sizes, use Blocks")
        return self


def is_correlation(rho: Array) -> Array:
    """Whether |ρ| ≤ 1."""
    return jnp.abs(rho) <= 1 + _ROUNDED_MODULUS * jnp.iscomplexobj(rho)


def with_phase(prior: Prior) -> Prior:
    """The prior of complex amplitudes, in which a ρ that is learned may have a phase."""
    is_learned = isinstance(prior, Autoregressive) and prior.rho is None
    return replace(prior, _has_phase=True) if is_learned else prior  # type: ignore[call-arg]


def has_phase(prior: Prior) -> bool:
    """Whether a phase is among the prior's unknowns."""
    return isinstance(prior, Autoregressive) and prior._has_phase


class Process(NamedTuple):
    """A stationary process x_m = ρ x_m−1 + u_m of unit variance."""

    rho: Array
    driving: Array
    """The variance of u_m, 1 − |ρ|²."""

    def deviations(self, count: int) -> Array:
        """Of the first x, and then of each u."""
        return jnp.where(np.arange(count) == 0, 1, jnp.sqrt(self.driving))


def ar1_process(rho: Array) -> Process:
    """The process of a correlation whose modulus is at most 1, but for rounding."""
    # The derivative of √(1 − |ρ|²) is infinite at |ρ| = 1, though that of the covariance is not,
    # so stay one rounding below.
    largest = 1 - epsilon(rho) / 2
    rho -= lax.stop_gradient(jnp.sign(rho) * jnp.maximum(jnp.abs(rho) - largest, 0))
    if not is_complex(rho):
        return Process(rho, (1 - rho) * (1 + rho))
    driving = 1 - abs2(rho)
    return Process(rho, driving + lax.stop_gradient(jnp.maximum(epsilon(rho) - driving, 0)))


def _ar1_matrix(rho: Array, size: int) -> Array:
    lags = np.subtract.outer(*[np.arange(size, dtype=np.int32)] * 2)
    # At ρ = 0 a complex power has no derivative, and a real one has no second derivative.
    powers = jnp.cumprod(jnp.where(np.arange(size) == 0, 1, rho))[np.abs(lags)]
    return jnp.where(lags >= 0, powers, powers.conj())


def mix_blocks(columns: Array, matrix: Array | None) -> Array:
    """Multiply each block of columns on the right by one matrix, of which None is the identity."""
    if matrix is None:
        return columns
    return matmul(columns.reshape(-1, len(matrix)), matrix).reshape(columns.shape)
