"""The hidden data of PC-SBL and KC-SBL: y = Σ_m t_m, where t_m = Φ_m x_m + n_m.

x_m collects entry m of every block, in units of √γ, and n_m has a share β_m of the noise. Given y
the t_m are correlated, and the E-step needs their covariance as well as their mean. With R their
prior covariance and V = Cov(t, T y), where T whitens Σ,

    E[t tᴴ | y] = R + V (T S Tᴴ − I) Vᴴ,

so it is enough to carry the columns V, as many as there are sensors, through anything linear in t.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import adjoint, gram, inner, matmul, safe_sqrt
from jaxsbl.model.arrays import as_real
from jaxsbl.model.evidence import Evidence
from jaxsbl.model.factors import SensorFactor
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import Scaled
from jaxsbl.model.status import Status
from jaxsbl.solvers.base import Solver


class Parts(NamedTuple):
    """The sub-problems, each whitened by its own noise. Arrays start with (bins, size)."""

    rows: Array
    """Φ_mᴴ, of shape (…, blocks, sensors)."""
    hidden: Array
    """V_m, of shape (…, sensors, sensors)."""
    information: Array
    """Φ_mᴴ Φ_m."""
    observed: Array
    """Φ_mᴴ V_m, found without V_m."""


@dataclass(frozen=True)
class SplittingSolver(Solver):
    """An EM algorithm on the split. Its defaults are those of `EM`, whose pace it shares."""

    tol: ArrayLike = 1e-2
    max_steps: ArrayLike = 50_000
    shares: ArrayLike | None = None

    def admit(self, scaled: Scaled) -> Scaled:
        if not (prior := scaled.problem.prior).is_separable:
            raise ValueError(
                f"{type(self).__name__} needs Blocks, and cannot take {type(prior).__name__}: use "
                "the default, Newton()"
            )
        shares = self.noise_shares(scaled.problem)
        valid = jnp.all(shares > 0) & (jnp.abs(shares.sum() - 1) < 1e-4)
        return scaled.refuse_if(~valid, Status.BAD_SHARES)

    def noise_shares(self, problem: Problem) -> Array:
        """β_m."""
        dtype = problem.data.real.dtype
        if self.shares is None:
            return jnp.full(problem.size, 1 / problem.size, dtype)
        shares = as_real("shares", self.shares)
        if shares.shape != (problem.size,):
            raise ValueError(f"shares must have shape ({problem.size},), not {shares.shape}")
        return shares.astype(dtype)

    def split(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parts:
        """The E-step in t."""
        deviations = problem.per_atom(safe_sqrt(parameters.gamma))
        noise = (problem.variances(parameters.noise) * self.noise_shares(problem))[..., None, None]

        def by_entry(columns: Array) -> Array:
            rows = adjoint(columns * deviations)
            return rows.reshape(len(rows), problem.blocks, problem.size, -1).swapaxes(1, 2)

        rows = by_entry(problem.dictionary.columns()) / jnp.sqrt(noise)
        whitened = by_entry(evidence.whitened.dictionary.columns())
        # Cov(x_m, T y) and Cov(n_m, T y).
        whitener = cast(SensorFactor, evidence.factor).matrix
        from_signal, from_noise = whitened, jnp.sqrt(noise) * adjoint(whitener)[:, None]
        if (correlation := problem.prior.correlation(parameters.prior)) is not None:
            mixed = matmul(correlation, whitened.reshape(len(rows), problem.size, -1))
            from_signal = mixed.reshape(rows.shape)
        hidden, information = matmul(adjoint(rows), from_signal) + from_noise, gram(rows)
        return Parts(rows, hidden, information, matmul(information, from_signal) + whitened)


def is_given(problem: Problem) -> Array:
    """Which entries of the blocks, of shape (size, blocks), are not the zeros that fill them up."""
    sizes = jnp.broadcast_to(problem.amplitudes // problem.bins, problem.blocks)
    return jnp.arange(problem.size)[:, None] < sizes


def surplus(a: Array, b: Array, data: Array) -> Array:
    """What knowing y adds to Re E[a b̄], for two linear maps of t that have been applied to V.

    They have shape (bins, size, blocks, sensors), ``data`` is T Y, and the sum is over bins.
    """

    def project(rows: Array) -> Array:
        return matmul(rows.reshape(len(rows), -1, rows.shape[-1]), data).reshape(
            *rows.shape[:3], -1
        )

    return inner(project(a), project(b)).sum(axis=(0, 3)) - inner(a, b).sum(axis=(0, 3))
