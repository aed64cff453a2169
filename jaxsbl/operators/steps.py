"""One step in γ, and in ρ, from the posterior mean and the precisions of the atoms.

A threshold T above 1 adds T − 1 times the degrees of freedom, Σ γ s, to the cost. A lone atom then
stays only if its squared estimate is T times its variance, and a strong one is hardly shrunk.
Unlike dropping atoms, that needs no knowledge of which stand in for each other: those compete.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, matmul, safe_divide
from jaxsbl.model.problem import Problem
from jaxsbl.operators.ridge import Ridge, Solved

# A phase of ρ is kept if it is this many standard errors from 0.
_SIGNIFICANT_PHASE = 4


class Traces(NamedTuple):
    """Sums over the atoms of each block, in the units of `Ridge`."""

    s: Array
    q: Array
    freedom: Array
    """The degrees of freedom, γ s."""
    slope: Array
    """Their derivative in γ, were the block made of as many equal amplitudes as it is worth."""
    fisher: Array
    alone: Array
    """q/s as it would be without the block."""
    amplitudes: Array
    """How many independent ones the block is worth."""


def traces_of(ridge: Ridge, mean: Solved, precisions: Array) -> Traces:
    """Those of every block."""
    # The score that an atom would have if it were left out is not sensitive to the mean's error.
    alone = abs2(mean.scores + precisions * ridge.deviations * mean.shrunk).sum(axis=0)
    left, total = ridge.share_left(precisions), ridge.per_block
    s, amplitudes = precisions * left, jnp.ones((), precisions.dtype)
    if ridge.dictionary.size > 1:
        amplitudes = jnp.maximum(safe_divide(total(precisions) ** 2, total(precisions**2)), 1)
    return Traces(
        s=total(s),
        q=total(alone * left * left),
        freedom=total(s * ridge.deviations**2),
        slope=total(precisions) / (1 + total(precisions * ridge.deviations**2) / amplitudes) ** 2,
        fisher=total(s * s),
        alone=safe_divide(total(alone), total(precisions)),
        amplitudes=amplitudes,
    )


def step_gamma(
    traces: Traces, gamma: Array, threshold: Array, least_share: ArrayLike, momentum: Array
) -> Array:
    """The next γ. ``momentum`` is added to its root, where the step goes the same way."""
    pull = traces.s + (threshold - 1) * traces.slope
    # The first rate is MacKay's, which is safe but never changes the support. The second is a share
    # of Fisher's scoring, which is exact for a lone atom and overshoots for coherent ones.
    rate = jnp.maximum(safe_divide(gamma, pull), safe_divide(least_share, traces.fisher))
    root = jnp.sqrt(jnp.maximum(gamma + rate * (traces.q - pull), 0) * (traces.q > 0))
    is_along = momentum * (root - jnp.sqrt(gamma)) > 0
    return jnp.maximum(root + is_along * momentum, 0) ** 2


def motion(traces: Traces, gamma: Array, moved: Array) -> Array:
    """The mean relative change in γ, over the degrees of freedom before or after a step."""
    freedom = jnp.maximum(traces.freedom, jnp.minimum(moved * traces.s, 1))
    changes = safe_divide(jnp.abs(moved - gamma), jnp.maximum(moved, gamma))
    return jnp.sum(freedom * changes) / jnp.maximum(freedom.sum(), 1)


def step_correlation(problem: Problem, ridge: Ridge, shrunk: Array, precisions: Array) -> Array:
    """The unknowns of `Blocks`, by Burg's estimate of ρ from the posterior moments."""
    prior: Any = problem.prior
    root, layout = ridge.root, problem.dictionary.layout
    assert root is not None
    left = ridge.share_left(precisions).reshape(-1, problem.size)
    means = ridge.amplitudes(shrunk).reshape(len(shrunk), *left.shape)
    squares = abs2(means).sum(axis=0) + matmul(left, abs2(root).T)
    lagged = jnp.sum(means[..., 1:] * means[..., :-1].conj(), axis=0)
    lagged += matmul(left.astype(root.dtype), (root[1:] * root[:-1].conj()).T)

    # A weak block's posterior is mostly its prior, and would only hold ρ where it is.
    trust = jnp.broadcast_to((1 - left.min(axis=1, keepdims=True)) ** 2, lagged.shape)
    if layout is not None:
        trust *= jnp.arange(1, problem.size) < layout.sizes[:, None]
    power = jnp.sum(trust * (squares[:, 1:] + squares[:, :-1])) / 2
    rho = safe_divide(jnp.sum(trust.astype(lagged.dtype) * lagged), power)
    if jnp.iscomplexobj(rho):
        variance = safe_divide(1 - abs2(rho), 2 * trust.sum() * problem.snapshots)
        rho = jnp.where(rho.imag**2 > _SIGNIFICANT_PHASE**2 * variance, rho, rho.real)
    return prior.unknowns_at(rho).astype(left.dtype)
