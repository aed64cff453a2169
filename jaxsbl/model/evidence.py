"""The evidence: cost = log|Σ| + tr(Σ⁻¹ S), and its gradient s − q, over every block.

Σ⁻¹ is never formed. Everything is a sum of squares in the *frame* T that whitens Σ, which loses
half as many digits at high SNR.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    Whitener,
    abs2,
    adjoint,
    cholesky_whitener,
    diagonal,
    eigh,
    epsilon,
    follow_whitened,
    gram,
    identity_like,
    is_well_conditioned,
    matmul,
    safe_divide,
)
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.tiling import needs_tiles, over_tiles

_SUPPORT_TILE = 256

# Two passes gain a factor near 1/epsilon in the condition number, so this covers a float's range.
_MAX_PASSES = 48


class Evidence(NamedTuple):
    """The evidence at one point."""

    frame: Array
    """T, with T Σ Tᴴ = I, of shape (bins, sensors, sensors)."""
    cost: Array
    s: Array
    """tr(Φ_bᴴ Σ⁻¹ Φ_b), of shape (blocks,)."""
    q: Array
    """tr(Φ_bᴴ Σ⁻¹ S Σ⁻¹ Φ_b), of shape (blocks,)."""

    @property
    def ratio(self) -> Array:
        """q/s, which exceeds 1 where γ should grow, and is 0 for a block of zeros."""
        return safe_divide(self.q, self.s)


def evaluate(
    problem: Problem, parameters: Parameters, whitener: Whitener | None = None
) -> Evidence:
    """The evidence at ``parameters``; pass the whitener of Σ if it is at hand."""
    whitener = whiten_model(problem, parameters) if whitener is None else whitener
    s, q = scan(problem, whitener.matrix, parameters.rho)
    return Evidence(whitener.matrix, cost_of(problem, parameters, whitener), s, q)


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


def covariance(problem: Problem, parameters: Parameters, frame: Array) -> Array:
    """``frame`` Σ ``frame``ᴴ, summed over every block."""
    return _noise_term(parameters, frame) + _signal_term(problem, parameters, frame)


def whiten_model(problem: Problem, parameters: Parameters, near: Array | None = None) -> Whitener:
    """The whitener of Σ. It visits only the support, unless it is differentiated.

    ``near``, the frame of a nearby point, saves work at high SNR.
    """
    near = problem.identity if near is None else near
    frame = _refine_frame(*lax.stop_gradient((problem, parameters, near)))
    fixed = Whitener(frame, -2 * jnp.log(diagonal(frame)).sum(axis=-1))
    return follow_whitened(fixed, covariance(problem, parameters, frame))


def _noise_term(parameters: Parameters, frame: Array) -> Array:
    return parameters.noise[:, None, None] * gram(frame)


def _signal_term(problem: Problem, parameters: Parameters, frame: Array) -> Array:
    columns = problem.columns(frame, parameters.rho)
    return matmul(columns * problem.per_atom(parameters.gamma), adjoint(columns))


def covariance_of_support(problem: Problem, parameters: Parameters, frame: Array) -> Array:
    """`covariance`, at the cost of the support alone."""

    def term(part: Problem, gamma: Array) -> Array:
        return _signal_term(part, parameters._replace(gamma=gamma), frame)

    return sum_over_support(problem, parameters.gamma, term, _noise_term(parameters, frame))


def sum_over_support(
    problem: Problem, gamma: Array, term: Callable[[Problem, Array], Array], start: Array
) -> Array:
    """Add to ``start`` a term that is linear in γ, in as many tiles as the non-zero blocks fill."""
    tile = -(-min(max(32, 5 * problem.sensors // 4), _SUPPORT_TILE) // problem.size)
    if problem.blocks < 2 * tile:
        return start + term(problem, gamma)
    (support,) = jnp.nonzero(gamma, size=problem.blocks + tile, fill_value=problem.blocks)

    def add_tile(number: Array, total: Array) -> Array:
        blocks = lax.dynamic_slice_in_dim(support, number * tile, tile)
        return total + term(problem.take(blocks), gamma.at[blocks].get(mode="fill", fill_value=0))

    return lax.fori_loop(0, -(-jnp.count_nonzero(gamma) // tile), add_tile, start)


def rough_frame(matrix: Array, shifted: ArrayLike = True) -> Array:
    """The frame of ``matrix`` plus a shift of its diagonal that keeps rounding from failing."""
    shift = jnp.where(shifted, 4 * epsilon(matrix) * diagonal(matrix).sum(axis=-1), 0)
    return cholesky_whitener(matrix + shift[:, None, None] * identity_like(matrix)).matrix


def _refine_frame(problem: Problem, parameters: Parameters, frame: Array) -> Array:
    """Factor Σ in the frame of the last attempt, until it is well conditioned there.

    One pass serves at low SNR. Every frame is lower triangular.
    """

    def refine(carry: tuple) -> tuple:
        frame, shifted, passes, _ = carry
        matrix = covariance_of_support(problem, parameters, frame)
        step = rough_frame(matrix, shifted)
        failed = ~jnp.isfinite(abs2(step).sum(axis=1).sum(axis=-1))
        rough = ~is_well_conditioned(matrix, step)
        frame = jnp.where(failed[:, None, None], frame, matmul(step, frame))
        return frame, failed, passes + 1, jnp.any(failed | shifted | rough)

    carry = frame, jnp.zeros(len(frame), bool), 0, True
    return lax.while_loop(lambda carry: carry[3] & (carry[2] < _MAX_PASSES), refine, carry)[0]


def traces(problem: Problem, frame: Array, rho: Array | None) -> tuple[Array, Array]:
    """s and q, in one piece."""
    return whitened_traces(problem, problem.columns(frame, rho), matmul(frame, problem.data))


def whitened_traces(problem: Problem, columns: Array, data: Array) -> tuple[Array, Array]:
    """s and q, from columns and data that are already whitened by Σ."""
    return problem.per_block(abs2(columns)), problem.per_block(abs2(matmul(adjoint(data), columns)))


@jax.custom_jvp
def scan(problem: Problem, frame: Array, rho: Array | None) -> tuple[Array, Array]:
    """`traces`, tile by tile."""
    if not needs_tiles(problem):
        return traces(problem, frame, rho)

    # Where the whitened S is diagonal, s and q are two sums of the same squares: one product.
    powers, axes = eigh(gram(matmul(frame, problem.data)))
    weights = jnp.stack([jnp.ones_like(powers), jnp.maximum(powers, 0)]).reshape(2, -1)

    def scan_tile(tile: Problem, _: Array) -> Array:
        sums = matmul(weights, abs2(tile.columns(None, rho)).reshape(weights.shape[1], -1))
        return sums.reshape(2, tile.blocks, tile.size).sum(axis=-1)

    s, q = over_tiles(scan_tile, problem.whitened(matmul(adjoint(axes), frame)))
    return s, q


scan.defjvp(lambda primals, tangents: jax.jvp(traces, primals, tangents))
