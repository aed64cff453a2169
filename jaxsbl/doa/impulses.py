"""Weighting down the snapshots that hold impulses.

The weights follow from what the sources leave of each snapshot, and not from the whole of it, so
that a source which comes in bursts is spared.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.doa.manifold import Scene
from jaxsbl.doa.subspace import Signal, outside
from jaxsbl.linalg import abs2, adjoint, compress, follow_root, gram, matmul, safe_divide, safe_sqrt

# Residual energies are impulsive if their mean square is this many times a Gaussian's, and more
# than chance would make it.
_HEAVY = 1.2
# A direction that is left out of the residual has its noise weighted down less, which would pass
# for a weak source there. So only one with this many times the noise's power is left out.
_STRONG = 3


class Impulses(NamedTuple):
    are_present: Array
    weights: Array
    """Of the snapshots. They sum to 1."""
    is_removed: Array
    """Which vectors of the sources' basis were left out of the residuals."""


def find_impulses(scene: Scene, root: Array, signal: Signal, basis: Array) -> Impulses | None:
    """Given a whitened root of S and an orthonormal basis of the sources."""
    if scene.samples is None:
        return None
    is_strong = abs2(matmul(adjoint(basis), root)).sum(axis=1) > _STRONG * signal.noise
    # Many sources can together explain the impulses, so only those that were found first count.
    is_removed = is_strong & (2 * jnp.cumsum(is_strong) <= signal.sensors)
    weights, peakedness = snapshot_weights(scene, signal, basis * is_removed)
    freedom = signal.sensors - is_removed.sum()
    # A source that is left in the residuals may fill only one of their dimensions.
    filled = jnp.where(jnp.any(is_strong & ~is_removed), 1, freedom)
    chance = (1 + 1 / filled) * (_HEAVY + 4 / jnp.sqrt(scene.problem.snapshots * filled))
    return Impulses((peakedness > chance) & (freedom > 1), weights, is_removed)


def snapshot_weights(scene: Scene, signal: Signal, basis: Array) -> tuple[Array, Array]:
    """Those of Student's t; and the residual energies' mean square, over their squared mean."""
    assert scene.samples is not None
    energies = abs2(outside(basis, signal.scales[:, None] * scene.samples)).sum(axis=0)
    freedom, is_measured = signal.sensors - abs2(basis).sum(), energies > 0
    count = jnp.maximum(is_measured.sum(dtype=freedom.dtype), 1)
    # A geometric mean is hardly moved by impulses.
    energies /= jnp.exp(jnp.log(jnp.where(is_measured, energies, 1)).sum() / count)
    weights = is_measured / (1 + freedom * energies)
    peakedness = count * abs2(safe_divide(energies, energies.sum())).sum()
    return safe_divide(weights, weights.sum()), peakedness


def weighted_root(scene: Scene, impulses: Impulses | None) -> Array:
    """A root of S, in which the snapshots count by their weights if there are impulses."""
    if impulses is None:
        return scene.problem.data[0]

    def weighted() -> Array:
        samples = scene.samples * safe_sqrt(impulses.weights)
        is_wide = samples.shape[1] > len(samples)
        return follow_root(compress(samples), gram(samples)) if is_wide else samples

    return lax.cond(impulses.are_present, weighted, lambda: scene.problem.data[0])
