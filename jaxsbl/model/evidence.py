"""The evidence: cost = log|Σ| + tr(Σ⁻¹ S), and its gradient s − q, over every block.

Σ⁻¹ is never formed. Everything is a sum of squares in the *frame* T that whitens Σ, which loses
half as many digits at high SNR.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsbl.linalg import Whitener, abs2, adjoint, eigh, gram, matmul, safe_divide
from jaxsbl.model.frames import View, view_in, whiten_model
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.tiling import needs_tiles, over_tiles


class Evidence(NamedTuple):
    """The evidence at one point."""

    view: View
    """In the frame of Σ."""
    cost: Array
    s: Array
    """tr(Φ_bᴴ Σ⁻¹ Φ_b), of shape (blocks,)."""
    q: Array
    """tr(Φ_bᴴ Σ⁻¹ S Σ⁻¹ Φ_b), of shape (blocks,)."""

    @property
    def frame(self) -> Array:
        """T, with T Σ Tᴴ = I."""
        return self.view.frame

    @property
    def ratio(self) -> Array:
        """q/s, which exceeds 1 where γ should grow, and is 0 for a block of zeros."""
        return safe_divide(self.q, self.s)


def evaluate(problem: Problem, parameters: Parameters, view: View | None = None) -> Evidence:
    """The evidence at ``parameters``. A loop, which needs no derivative, passes the view of Σ."""
    whitener = whiten_model(problem, parameters) if view is None else view.whitener
    view = view_in(problem, whitener.matrix) if view is None else view
    s, q = scan(view.of(problem), parameters.rho)
    return Evidence(view, cost_of(problem, parameters, whitener), s, q)


def in_support(gamma: Array, s: Array, q: Array) -> Array:
    """Which blocks belong to the support, and are not merely on their way to zero.

    For a single atom this is exact: with the others held, its best γ is positive.
    """
    return (gamma > 0) & (gamma * s > 1 - safe_divide(q, s))


def optimality(gamma: Array, s: Array, q: Array) -> Array:
    """The distance from a stationary point: q/s ≤ 1 everywhere, with equality where γ > 0."""
    violation = jnp.max(safe_divide(q, s)) - 1
    imbalance = jnp.sum(gamma * jnp.abs(s - q)) / jnp.maximum(1, jnp.sum(gamma * s))
    return jnp.maximum(violation, imbalance)


def cost_of(problem: Problem, parameters: Parameters, whitener: Whitener) -> Array:
    """The cost over the measured directions, given the whitener of Σ."""
    unmeasured = (problem.sensors - problem.rank) * jnp.log(parameters.noise)
    misfit = jnp.sum(abs2(matmul(whitener.matrix, problem.data)))
    return jnp.sum(whitener.log_det - unmeasured) + misfit


def _traces(problem: Problem, rho: Array | None) -> tuple[Array, Array]:
    return whitened_traces(problem, problem.columns(None, rho), problem.data)


def whitened_traces(problem: Problem, columns: Array, data: Array) -> tuple[Array, Array]:
    """s and q, from columns and data that are already whitened by Σ."""
    return problem.per_block(abs2(columns)), problem.per_block(abs2(matmul(adjoint(data), columns)))


@jax.custom_jvp
def scan(problem: Problem, rho: Array | None) -> tuple[Array, Array]:
    """s and q over every block of a problem that is whitened by Σ."""
    if not needs_tiles(problem):
        return _traces(problem, rho)

    # Where the whitened S is diagonal, s and q are two sums of the same squares: one product.
    powers, axes = eigh(gram(problem.data))
    weights = jnp.stack([jnp.ones_like(powers), jnp.maximum(powers, 0)]).reshape(2, -1)

    def scan_tile(tile: Problem, _: Array) -> Array:
        sums = matmul(weights, abs2(tile.columns(None, rho)).reshape(weights.shape[1], -1))
        return sums.reshape(2, tile.blocks, tile.size).sum(axis=-1)

    s, q = over_tiles(scan_tile, problem.whitened(adjoint(axes)))
    return s, q


scan.defjvp(lambda primals, tangents: jax.jvp(_traces, primals, tangents))
