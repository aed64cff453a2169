"""The problem as the solvers see it: free of units, with white noise and few columns of data."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, adjoint, column_sums, coordinates, identity_like, matmul
from jaxsbl.model.priors import correlation_root, mix_blocks
from jaxsbl.model.whitening import whiten


class Parameters(NamedTuple):
    """What Σ = noise I + Σ_b γ_b Φ_b C(ρ) Φ_bᴴ depends on."""

    gamma: Array
    """Of shape (blocks,)."""
    noise: Array
    """Of shape (bins,)."""
    rho: Array | None
    """None where C = I."""

    def take(self, blocks: Array) -> "Parameters":
        """The parameters of `Problem.take`."""
        return self._replace(gamma=self.gamma[blocks])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """A dictionary and its data.

    The dictionary is whitened only as its columns are used. That spares a copy of the one large
    array, and lets a batch of trials share it whatever their noise.
    """

    dictionary: Array
    """Of shape (bins, sensors, atoms): the user's own, unless shortened or projected."""
    whitener: Array
    """Takes the dictionary to the frame of ``data``: (bins, sensors, sensors), or its diagonal."""
    data: Array
    """A root of the whitened S, no wider than it is tall; for a posterior, the snapshots."""
    size: int = field(metadata={"static": True})
    snapshots: float = field(metadata={"static": True})
    resolution: float = field(metadata={"static": True})
    """The least noise that the precision resolves, as a share of the data's power."""
    learn_rho: bool = field(default=False, metadata={"static": True})
    learn_noise: bool = field(default=False, metadata={"static": True})
    independence: float | Array = 1.0
    unlisted: float | Array = 0.0
    """Measured directions that have no row, because neither an atom nor the data enters them."""
    constants: Array | None = None
    """Which atoms the user gave as constant over the sensors, like a regression's intercept."""
    stop: Array | None = None
    """The flag that ends the solvers' loops when their caller is interrupted."""

    @property
    def sensors(self) -> int:
        return self.dictionary.shape[1]

    @property
    def blocks(self) -> int:
        return self.dictionary.shape[2] // self.size

    @property
    def is_complex(self) -> bool:
        return jnp.iscomplexobj(self.data)

    @property
    def nats(self) -> float | Array:
        """The log-evidence that one unit of cost is worth."""
        return self.independence * self.snapshots / (1 if self.is_complex else 2)

    @property
    def identity(self) -> Array:
        """The frame of the data itself."""
        return identity_like(self.data)

    @property
    def measured(self) -> Array:
        """Which rows were measured, of shape (bins, sensors)."""
        return jnp.any(jnp.atleast_3d(self.whitener) != 0, axis=-1)

    @property
    def rank(self) -> Array:
        """The number of measured directions in each bin."""
        return jnp.sum(self.measured, axis=-1, dtype=self.data.real.dtype) + self.unlisted

    @property
    def power(self) -> Array:
        """tr S in each bin."""
        return jnp.sum(abs2(self.data), axis=(1, 2))

    @property
    def least_noise(self) -> Array:
        """The noise below which rounding in the data would spoil q/s."""
        return self.resolution * self.power

    def resolved(self, noise: Array, otherwise: Array) -> Array:
        """An estimate of the noise, kept in range. A bin without data takes ``otherwise``."""
        return jnp.where(self.power > 0, jnp.maximum(noise, self.least_noise), otherwise)

    def transform(self, frame: Array) -> Array:
        """The map from the user's sensors to ``frame``."""
        if self.whitener.ndim == 2:
            return frame * self.whitener[:, None]
        return matmul(frame, self.whitener)

    def columns(self, frame: Array | None, rho: Array | None) -> Array:
        """The whitened atoms, in ``frame`` if given, with a root of C folded in so that C = I."""
        atoms = self.dictionary.astype(self.data.dtype)
        columns = whiten(self.whitener if frame is None else self.transform(frame), atoms)
        return columns if rho is None else mix_blocks(columns, correlation_root(self.size, rho))

    def per_atom(self, values: Array) -> Array:
        """Repeat a value of each block for its atoms."""
        return jnp.repeat(values, self.size, axis=-1)

    def per_block(self, values: Array) -> Array:
        """Sum an array of shape (bins, rows, atoms) over all but the blocks."""
        return column_sums(values).sum(axis=0).reshape(-1, self.size).sum(axis=1)

    def atoms_of(self, blocks: Array) -> Array:
        """The indices of the atoms in the listed blocks."""
        return (blocks[:, None] * self.size + jnp.arange(self.size)).ravel()

    def take(self, blocks: Array) -> "Problem":
        """The problem with only the listed blocks."""
        atoms = self.atoms_of(blocks)
        take = partial(jnp.take, indices=atoms, axis=-1, mode="clip")
        dictionary, constants = jax.tree.map(take, (self.dictionary, self.constants))
        return replace(self, dictionary=dictionary, constants=constants)

    def slice(self, start: Array, blocks: int) -> "Problem":
        """The problem with only a run of blocks."""
        run = lax.dynamic_slice_in_dim(self.dictionary, start * self.size, blocks * self.size, 2)
        return replace(self, dictionary=run, constants=None)

    def mask(self, keep: Array) -> "Problem":
        """The problem with zeros in place of the blocks that are not kept."""
        return replace(self, dictionary=jnp.where(self.per_atom(keep), self.dictionary, 0))

    def shortened(self) -> "Problem":
        """The same evidence on fewer rows, if the atoms and the data span far from all of them."""
        if 4 * (self.dictionary.shape[2] + self.data.shape[2]) > 3 * self.sensors:
            return self
        return self.with_rows(coordinates(self.joined()))

    def projected(self, basis: Array) -> "Problem":
        """The problem without the parts of its atoms that lie outside orthonormal columns."""
        both = [self.columns(adjoint(basis), None), matmul(adjoint(basis), self.data)]
        return self.with_rows(jnp.concatenate(both, axis=-1))

    def joined(self) -> Array:
        """The whitened atoms, and then the data."""
        return jnp.concatenate([self.columns(None, None), self.data], axis=-1)

    def with_rows(self, joined: Array) -> "Problem":
        """The problem whose `joined` is given."""
        dictionary, data = jnp.split(joined, self.dictionary.shape[2:], axis=-1)
        whitener = jnp.broadcast_to(jnp.sign(self.rank)[:, None], joined.shape[:2])
        unlisted = self.rank - whitener.sum(axis=-1)
        return replace(self, dictionary=dictionary, whitener=whitener, data=data, unlisted=unlisted)

    def whitened(self, frame: Array) -> "Problem":
        """The problem in γ alone whose unit noise is the covariance that ``frame`` whitens."""
        whitener, data = self.transform(frame), matmul(frame, self.data)
        return replace(self, whitener=whitener, data=data, learn_rho=False, learn_noise=False)
