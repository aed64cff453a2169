"""The problem as the solvers see it: free of units, whitened, and with few columns of data."""

from dataclasses import field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsbl.linalg import abs2, adjoint, column_sums, coordinates, identity_like, matmul
from jaxsbl.linalg.products import lower_times
from jaxsbl.model.dictionary import Dictionary
from jaxsbl.model.noises import Noise
from jaxsbl.model.parts import STATIC, pytree
from jaxsbl.model.priors import Prior, mix_blocks


class Parameters(NamedTuple):
    """What Σ = noise + Σ_b γ_b Φ_b C Φ_bᴴ depends on."""

    gamma: Array
    """Of shape (blocks,)."""
    noise: Array
    """The levels of the noise model: one for each bin, unless the user chose a `Noise`."""
    prior: Array | None
    """The unknowns of the prior, if it has any."""

    def take(self, blocks: Array) -> "Parameters":
        """The parameters of `Problem.take`."""
        return self._replace(gamma=self.gamma[blocks])


class Runs(NamedTuple):
    """Groups of atoms, in each of which γ is one factor times a fixed profile."""

    labels: Array
    """The number of each atom's group."""
    profile: Array

    def means(self, values: Array) -> Array:
        """For each atom, the mean of the values in its group."""
        terms = jnp.stack([values, jnp.ones_like(values)], axis=-1)
        totals = jax.ops.segment_sum(terms, self.labels, len(values) + 2)[self.labels]
        return totals[:, 0] / totals[:, 1]

    def pooled(self, traces: Array) -> Array:
        """s or q, shared out so that any rule for one atom's γ steps its whole group alike."""
        return self.means(self.profile * traces) / self.profile


def is_tall(rows: int, columns: int) -> bool:
    """Whether a QR factorisation, which leaves as many rows as columns, saves enough of them."""
    return 4 * columns <= 3 * rows


@pytree
class Problem:
    """A dictionary, a prior, a noise model, and their data."""

    dictionary: Dictionary
    prior: Prior
    noise: Noise
    data: Array
    """A root of the whitened S, no wider than it is tall; for a posterior, the snapshots."""
    measured: Array
    """Which rows were measured, of shape (bins, sensors). The others hold zeros."""
    rank: Array
    """The number of measured directions in each bin, of which `shortened` lists only some."""
    snapshots: Array
    """The number of independent snapshots."""
    choices: Array
    """The number of blocks that the user gave, whatever has been padded or taken since."""
    resolution: float = field(metadata=STATIC)
    """The least noise that the precision resolves, as a share of the data's power."""
    courses: Array | None = None
    """The first snapshots, whitened and in order, if there are enough to show a spectrum."""
    capacity: int | None = field(default=None, metadata=STATIC)
    """The most blocks for which Σ is factored in support space. None chooses sensor space."""
    stop: Array | None = None
    """The flag that ends the solvers' loops when their caller is interrupted."""
    series: Array | None = None
    """For a `Temporal` prior, every whitened snapshot, divided by the root of their number."""
    gains: Array | None = None
    """The factor on the signal in each of those. A snapshot that is missing has 0."""
    runs: Runs | None = None
    """Those of `Clusters`, once they have been chosen."""
    is_continued: bool = field(default=False, metadata=STATIC)
    """Whether the first parameters are those of an earlier fit."""

    @property
    def bins(self) -> int:
        return len(self.data)

    @property
    def sensors(self) -> int:
        return self.data.shape[1]

    @property
    def blocks(self) -> int:
        return self.dictionary.blocks

    @property
    def size(self) -> int:
        """Atoms in a block."""
        return self.dictionary.size

    @property
    def amplitudes(self) -> Array | int:
        """How many each block has in a snapshot, over all bins."""
        layout = self.dictionary.layout
        return self.bins * (self.size if layout is None else layout.sizes.astype(self.rank.dtype))

    @property
    def nats(self) -> Array:
        """The log-evidence that one unit of cost is worth."""
        return self.snapshots / (1 if jnp.iscomplexobj(self.data) else 2)

    @property
    def identity(self) -> Array:
        """Of shape (bins, sensors, sensors)."""
        return identity_like(self.data)

    @property
    def power(self) -> Array:
        """tr S in each bin."""
        return jnp.sum(abs2(self.data), axis=(1, 2))

    @property
    def least_noise(self) -> Array:
        """The variance in each bin below which rounding in the data would spoil q/s."""
        return self.resolution * self.power

    @property
    def has_white_noise(self) -> bool:
        """Whether the noise model gives every sensor the same variance, so that rows may mix."""
        powers = jax.ShapeDtypeStruct(self.measured.shape, self.rank.dtype)
        variances = jax.eval_shape(lambda x: self.noise.variances(self.noise.levels(x)), powers)
        return variances.shape[-1:] in ((), (1,))

    def variances(self, levels: Array) -> Array:
        """The noise's variances, of shape (bins, sensors), or (bins, 1) if it is white."""
        variances = jnp.atleast_2d(self.noise.variances(levels))
        return jnp.broadcast_to(variances, (self.bins, variances.shape[1]))

    def levels_at(self, share: Array | float) -> Array:
        """The levels at which the noise is a share, in each bin, of the data's own variances."""
        variances = jnp.where(self.power > 0, self.power / jnp.maximum(self.rank, 1), 1)[:, None]
        if not self.has_white_noise:
            variances = jnp.where(self.measured, abs2(self.data).sum(axis=-1), variances)
        scaled = jnp.reshape(share, (-1, 1)) * variances
        return self.noise.levels(jnp.broadcast_to(scaled, self.measured.shape))

    @property
    def least_levels(self) -> Array:
        """The levels of `least_noise`."""
        return self.levels_at(self.resolution * jnp.maximum(self.rank, 1))

    def columns(self, parameters: Parameters) -> Array:
        """The whitened atoms, times a root of C, so that the amplitudes are uncorrelated."""
        return mix_blocks(self.dictionary.columns(), self.prior.root(parameters.prior))

    def per_atom(self, values: Array) -> Array:
        """Repeat a value of each block for its atoms."""
        return jnp.repeat(values, self.size, axis=-1)

    def per_block(self, values: Array) -> Array:
        """Sum an array of shape (bins, rows, atoms) over all but the blocks."""
        return column_sums(values).sum(axis=0).reshape(-1, self.size).sum(axis=1)

    def take(self, blocks: Array) -> "Problem":
        """The problem with only the listed blocks, which then form no runs."""
        return replace(self, dictionary=self.dictionary.take(blocks), runs=None)

    def mapped(self, rows: Array) -> "Problem":
        """The problem with its dictionary and its data multiplied on the left by ``rows``."""
        return replace(self, dictionary=self.dictionary.mapped(rows), data=matmul(rows, self.data))

    def atoms_after(self, lower: Array) -> Array:
        """The whitened atoms, multiplied on the left by a lower triangular matrix for each bin."""
        own, mapped = self.dictionary.whitener, self.dictionary.mapped(lower)
        if own is not None and own.ndim == 3:
            # The product with the whitener of a noise covariance is no longer triangular.
            return mapped.columns()
        rows = jnp.asarray(mapped.whitener, mapped.dtype)
        return lower_times(rows, replace(mapped, whitener=None).columns())

    def shortened(self) -> "Problem":
        """The same evidence on fewer rows, if the atoms and the data span far from all of them."""
        spanned = self.blocks * self.size + self.data.shape[2]
        if not is_tall(self.sensors, spanned) or not self.has_white_noise:
            return self
        short = self.with_rows(coordinates(self.joined()))
        # So few snapshots are their own root.
        courses, series = jax.tree.map(lambda _: short.data, (self.courses, self.series))
        return replace(short, courses=courses, series=series)

    def projected(self, basis: Array) -> "Problem":
        """The problem without the parts of its atoms that lie outside orthonormal columns."""
        return self.with_rows(self.mapped(adjoint(basis)).joined())

    def with_whitener_applied(self) -> "Problem":
        """The same problem, for many products with all of its atoms."""
        if self.dictionary.whitener is None or self.dictionary.whitener.ndim == 2:
            return self
        return replace(self, dictionary=self.dictionary.holding(self.dictionary.columns()))

    def joined(self) -> Array:
        """The whitened atoms, and then the data."""
        return jnp.concatenate([self.dictionary.columns(), self.data], axis=-1)

    def with_rows(self, joined: Array) -> "Problem":
        """The problem whose `joined` is given. Its noise must be white."""
        columns, data = jnp.split(joined, [self.blocks * self.size], axis=-1)
        dictionary, measured = self.dictionary.holding(columns), jnp.ones(data.shape[:2], bool)
        return replace(self, dictionary=dictionary, data=data, measured=measured)
