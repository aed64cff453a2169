"""Telling signal from noise by the eigenvalues of the data's covariance alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, column_sums, gram, matmul, principal_axes, tail_projector
from jaxsbl.model.dictionary import Dictionary
from jaxsbl.model.problem import Problem


class Subspaces(NamedTuple):
    """A split of each bin's sensor space."""

    sources: Array
    """The dimension of the signal."""
    rank: Array
    """How many eigenvalues are more than rounding."""
    projector: Array
    """On the rest of the space."""
    weakest: Array
    """The eigenvalue after the signal's, or the last one if few snapshots leave none after."""


def split_subspaces(problem: Problem, rounding: float, sources: Array | None = None) -> Subspaces:
    """Split at ``sources``, or else at the shortest description length (Wax and Kailath, 1985).

    Eigenvalues below ``rounding`` times the largest count as zero.
    """
    values, vectors = principal_axes(problem.data)
    rank = jnp.sum(values > rounding * values[:, :1], axis=-1)
    if sources is None:
        sources = _shortest_description(problem, values, rank)
    tail = jnp.arange(problem.sensors) >= sources[..., None]
    tail = jnp.broadcast_to(tail, values.shape)
    projector = tail_projector(gram(problem.data), values, vectors, tail)
    possible = jnp.arange(problem.sensors) < jnp.minimum(problem.snapshots, problem.rank[:, None])
    next_after = jnp.cumsum(tail, axis=-1) <= 1
    weakest = jnp.min(values, axis=-1, where=possible & next_after, initial=jnp.inf)
    return Subspaces(sources, rank, projector, weakest)


def _norms(dictionary: Dictionary, projector: Array) -> tuple[Array, Array]:
    outside = dictionary.mapped(projector).columns()
    return column_sums(abs2(dictionary.columns())), column_sums(abs2(outside))


@jax.custom_jvp
def atom_norms(dictionary: Dictionary, projector: Array) -> tuple[Array, Array]:
    """Each atom's squared norm, and that of its projection."""
    if not dictionary.needs_tiles:
        return _norms(dictionary, projector)
    return dictionary.over_tiles(lambda tile, _: _norms(tile, projector))


atom_norms.defjvp(lambda primals, tangents: jax.jvp(_norms, primals, tangents))


def tail_noise(problem: Problem, split: Subspaces) -> Array:
    """The variance of white noise with the power that lies outside the signal, in each bin."""
    residual = jnp.sum(abs2(matmul(split.projector, problem.data)), axis=(1, 2))
    # If the rank of S is below the number of snapshots, its null space was not measured, so count
    # only that many sensors.
    sensors = jnp.where(split.rank < problem.snapshots, split.rank, problem.rank)
    freedom = (sensors - split.sources) * jnp.maximum(1 - split.sources / problem.snapshots, 0.1)
    return residual / jnp.maximum(freedom, 0.1).astype(residual.dtype)


def _shortest_description(problem: Problem, values: Array, rank: Array) -> Array:
    # With fewer snapshots than sensors the two swap roles, and the zeros carry no information.
    order = jnp.arange(problem.sensors)
    nonzero = order < rank[:, None]
    values = jnp.where(nonzero, values / values[:, :1], 1)
    tail = jnp.maximum(rank[:, None] - order, 1)
    means = lax.cumsum(values * nonzero, axis=1, reverse=True) / tail
    spread = tail * jnp.log(means) - lax.cumsum(jnp.log(values), axis=1, reverse=True)
    samples = jnp.maximum(problem.snapshots, problem.rank).reshape(-1, 1)
    penalty = order * (2 * rank[:, None] - order) * jnp.log(samples) / 2
    return jnp.argmin(jnp.where(nonzero, samples * spread + penalty, jnp.inf), axis=-1)
