"""Fitting the columns of a `Signal` by the responses of a few sources, with free amplitudes.

A column whose residual is clearly more than noise is *misfitted*: the array's response is a little
wrong, or the column is no plane wave. It then has a variance of its own, which lowers its weight
and raises what a further source must explain of it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.doa.counting import Prospect
from jaxsbl.doa.descent import Refined, coordinate_step
from jaxsbl.doa.manifold import Scene
from jaxsbl.doa.significance import price
from jaxsbl.doa.subspace import Signal, explained_by, has_few_snapshots, outside
from jaxsbl.linalg import (
    abs2,
    adjoint,
    cholesky_whitener,
    column_sums,
    diagonal,
    epsilon,
    follow_whitener,
    gram,
    identity_like,
    inner,
    matmul,
    safe_divide,
    safe_sqrt,
    times_adjoint,
)
from jaxsbl.model.parts import pytree
from jaxsbl.model.whitening import whiten

SOURCE, EMPTY = -1, -2

# A column is misfitted if the norm of its residual is this many deviations of an entry above what
# noise gives on average.
_SPREAD = 1.2
# Several missing sources can peak at one sensor by chance. That is then tried in place of a source
# only if it explains this many times as much.
_SENSOR_HANDICAP = 2
# The share of a column that an error in the array's response may leave unexplained.
_ARRAY_ERROR = 0.05
# The nats that each source but the last must gain, of several that are accepted together.
_EACH = 1.5
_GOLDEN_ANGLE = np.pi * (3 - 5**0.5)
# A source must have this many times the energy of a column that no source explains, unless its
# power over the whole array is the second number of times the noise's.
_ABOVE_COLOUR, _MOST_COLOUR = 8, 12
# Two sources have run together if their sum has less than this share of their energies.
_CANCELLED = 0.005
# The most correlation between the misfits of two columns, which keeps their covariance definite.
_CORRELATION = 0.999


class Model(NamedTuple):
    """A fixed number of places, each of which may hold a source or set a sensor aside."""

    coordinates: Array
    holds: Array
    """SOURCE, EMPTY, or the index of a sensor whose values are fitted freely."""
    is_misfitted: Array
    """For each column."""
    is_partial: Array
    """Whether sources seem to be missing, which makes the columns' misfits correlated."""

    @property
    def size(self) -> Array:
        return jnp.count_nonzero(self.holds != EMPTY)

    @property
    def is_source(self) -> Array:
        return self.holds == SOURCE


class Evaluation(NamedTuple):
    cost: Array
    """Minus the log-likelihood."""
    rounding: Array
    """Of the cost."""
    gradient: Array
    information: Array
    """The Gauss-Newton Hessian in the coordinates, which is their Fisher information."""
    basis: Array
    """Orthonormal columns that span the atoms."""
    to_amplitudes: Array
    """From coefficients on the basis."""
    residual: Array
    """Whitened along its rows."""
    energies: Array
    """Of each column's residual."""
    variances: Array
    """Of each column's entries."""
    noise: Array
    """The variance of the residuals that are not misfitted, for a signal with no ``freedom``."""
    strengths: Array
    """The rise in cost from emptying each place, with the others held."""
    explained: Array
    """The energy that only that place explains."""
    is_cancelling: Array
    """Which places have run into another. With huge and opposite amplitudes, two sources at almost
    one direction stand in for the slope of the response there."""


class _Pool(NamedTuple):
    """All that counts as noise."""

    held: Array
    """The energy outside the signal subspace, which does not depend on the model."""
    energy: Array
    """Of the residuals of the columns that are not misfitted."""
    freedom: Array


class _Weighing(NamedTuple):
    cost: Array
    whitener: Array
    energies: Array
    variances: Array
    pool: _Pool


@pytree
class LeastSquares:
    """The `counting.Method` for the columns of a signal."""

    scene: Scene
    signal: Signal
    atoms: Array
    """The grid's, in the units of the signal."""

    def empty(self, places: int) -> Model:
        coordinates = jnp.zeros((places, self.scene.region.axes), self.signal.noise.dtype)
        holds = jnp.full(places, EMPTY, jnp.int32)
        return Model(coordinates, holds, self._is_column & False, jnp.array(False))

    @property
    def _is_column(self) -> Array:
        return jnp.arange(self.signal.columns.shape[1]) < self.signal.rank

    def _scaled(self, responses: Array) -> Array:
        """Responses of shape (sensors, any), in the units of the signal."""
        return self.signal.scales[:, None] * whiten(self.scene.whitener, responses[None])[0]

    def _freedom(self, model: Model) -> Array:
        """The complex numbers that are left in each column's residual."""
        coordinates = model.is_source.sum() * self.scene.region.dimensions
        sharing = jnp.where(model.is_misfitted.any(), model.is_misfitted.sum(), self.signal.rank)
        spent = model.size + coordinates / 2 / jnp.maximum(sharing, 1)
        return jnp.maximum(self.signal.sensors - spent.astype(self.signal.noise.dtype), 0.25)

    def _pool(self, model: Model, energies: Array) -> _Pool:
        signal, is_pooled = self.signal, self._is_column & ~model.is_misfitted
        freedom = signal.freedom + is_pooled.sum() * self._freedom(model)
        # Without a floor, a fit of data that has no noise would chase rounding.
        held = signal.noise * jnp.where(signal.freedom == 0, freedom, signal.freedom)
        return _Pool(held, jnp.sum(is_pooled * energies), freedom)

    def _atoms_and_slopes(self, model: Model) -> tuple[Array, Array]:
        """Those of an empty place are zeros, and so are the slopes of one that holds a sensor."""
        sensors = len(self.signal.scales)
        waves = self.scene.manifold.with_slopes(model.coordinates)[0] * model.is_source[:, None]
        waves = waves.at[..., 0].add(jnp.arange(sensors)[:, None] == model.holds)
        waves = self._scaled(waves.reshape(sensors, -1)).reshape(waves.shape)
        return waves[..., 0], waves[..., 1:].reshape(sensors, -1)

    def _weigh(self, model: Model, residual: Array) -> _Weighing:
        """The most likely covariance between the columns of a residual."""
        floor, freedom = self.signal.noise, self._freedom(model)
        energies = column_sums(abs2(residual))
        pool, own = self._pool(model, energies), energies / freedom + floor
        noise = safe_divide(pool.held + pool.energy, pool.freedom)
        variances = jnp.where(model.is_misfitted | (noise == 0), own, noise)
        # With the full covariance of the misfit, each source of a partial model settles on a true
        # one. With its diagonal, they would settle on compromises between several.
        is_shared = model.is_partial & model.is_misfitted & model.is_misfitted[:, None]
        shared = _CORRELATION * is_shared * gram(adjoint(residual)) / freedom
        covariance = jnp.where(np.eye(len(own), dtype=bool), variances, shared) / floor
        whitener, log_det = follow_whitener(cholesky_whitener(covariance), covariance)
        of_misfit = log_det - jnp.sum(~model.is_misfitted * jnp.log(variances / floor))
        cost = freedom * of_misfit + pool.freedom * jnp.log1p(safe_divide(pool.energy, pool.held))
        return _Weighing(cost, whitener * lax.rsqrt(floor), energies, variances, pool)

    @partial(jax.jit, inline=True)
    def evaluate(self, model: Model) -> Evaluation:
        """The best amplitudes and variances at the model's coordinates."""
        columns, axes = self.signal.columns, model.coordinates.shape[1]
        atoms, slopes = self._atoms_and_slopes(model)
        overlap = gram(adjoint(atoms))
        norms = diagonal(overlap)
        overlap += jnp.where(norms > 0, 4 * epsilon(norms) * norms, 1) * identity_like(overlap)
        to_amplitudes = adjoint(follow_whitener(cholesky_whitener(overlap), overlap).matrix)
        basis = matmul(atoms, to_amplitudes)
        amplitudes = matmul(to_amplitudes, matmul(adjoint(basis), columns))
        # Projecting twice removes what rounding leaves of a strong source.
        both = outside(basis, outside(basis, jnp.concatenate([columns, slopes], axis=1)))
        residual, slopes = jnp.split(both, columns.shape[1:], axis=1)

        cost, whitener, energies, variances, pool = self._weigh(model, residual)
        both = times_adjoint(jnp.concatenate([residual, amplitudes]), whitener)
        residual, weighted = jnp.split(both, [len(columns)])
        for_slopes = jnp.repeat(weighted, axes, axis=0)
        cancelled = jnp.sum(safe_sqrt(self.signal.powers * energies) / variances)
        shares = inner(overlap, gram(amplitudes))
        apart = diagonal(shares) + diagonal(shares)[:, None]
        return Evaluation(
            cost=cost,
            rounding=8 * epsilon(cost) * (cost + cancelled),
            gradient=-2 * inner(matmul(adjoint(slopes), residual), for_slopes).sum(axis=1),
            information=2 * inner(gram(adjoint(slopes)), gram(for_slopes)),
            basis=basis,
            to_amplitudes=to_amplitudes,
            residual=residual,
            energies=energies,
            variances=variances,
            noise=safe_divide(pool.energy, pool.freedom),
            strengths=abs2(weighted).sum(axis=1) / abs2(to_amplitudes).sum(axis=1),
            explained=abs2(amplitudes).sum(axis=1) / abs2(to_amplitudes).sum(axis=1),
            is_cancelling=jnp.any(apart + 2 * shares < _CANCELLED * apart, axis=1),
        )

    def step(self, model: Model, here: Evaluation, damping: Array) -> tuple[Model, Array]:
        """Gauss and Newton's."""
        region, coordinates = self.scene.region, model.coordinates
        change = coordinate_step(region, coordinates, here.gradient, here.information, damping)
        moved = model._replace(coordinates=coordinates + change.reshape(coordinates.shape))
        return moved, -jnp.sum(change * here.gradient)

    def settled(self, refined: Refined) -> Refined:
        """With those columns misfitted whose residual noise alone would seldom leave."""
        signal, model, energies = self.signal, refined.model, refined.evaluation.energies
        freedom = self._freedom(model._replace(is_misfitted=model.is_misfitted & False))
        # With few snapshots the columns are sorted by size, and so those of noise differ too.
        sorted_among = jnp.where(has_few_snapshots(self.scene), signal.rank, 0)
        allowed = (1 + (_SPREAD + jnp.sqrt(sorted_among)) / jnp.sqrt(freedom)) ** 2
        is_smaller = self._is_column & (energies <= energies[:, None])
        levels = signal.noise * signal.freedom + jnp.sum(is_smaller * energies, axis=1)
        levels = safe_divide(levels, signal.freedom + freedom * is_smaller.sum(axis=1))
        is_noise = energies <= allowed * freedom * jnp.maximum(levels, signal.noise)
        is_misfitted = ~jnp.any(is_smaller & is_noise[:, None], axis=0) & ~is_noise
        model = model._replace(
            is_misfitted=self._is_column & is_misfitted, is_partial=jnp.array(False)
        )
        return refined._replace(model=model)

    @partial(jax.jit, inline=True)
    def is_significant(self, smaller: Refined, larger: Refined) -> Array:
        """An F-test.

        Under noise alone each ratio of residual energies has a beta distribution. Weighted by their
        means over their variances, the logarithms add up to nearly a gamma variable.
        """
        model, added = larger.model, larger.model.size - smaller.model.size
        after, before = larger.evaluation.energies, smaller.evaluation.energies
        # A misfit is judged by its own variance even if the larger model removes it, unless it is
        # neither the array's error nor a column that so many sources explain by chance.
        is_clean = ~self.is_unexplained(larger) & (2 * model.size <= self.signal.sensors + 2)
        left = 1 - smaller.model.size / self.signal.sensors
        is_source = is_clean & (before > _ARRAY_ERROR * left * self.signal.powers)
        is_misfitted = model.is_misfitted | (smaller.model.is_misfitted & ~is_source)
        model = model._replace(is_misfitted=is_misfitted)
        freedom, pool = self._freedom(model), self._pool(model, after)
        floor = freedom * self.signal.noise
        own = jnp.log(jnp.maximum(before, floor) / jnp.maximum(after, floor))
        fall = safe_divide(self._pool(model, before).energy - pool.energy, pool.held + pool.energy)
        # There is a ratio for each misfitted column, and last one for the pool.
        logs = jnp.append(own, jnp.log1p(fall))
        left = jnp.append(jnp.full_like(own, freedom), pool.freedom)
        pooled = self.signal.rank - is_misfitted.sum()
        removed = added * jnp.append(is_misfitted, pooled).astype(own.dtype)
        left = jnp.maximum(left - 0.5, left / 2)
        means, variances = jnp.log1p(removed / left), removed / left / (left + removed)
        weights = safe_divide(means, variances)
        statistic, terms = jnp.sum(weights * logs), jnp.maximum(jnp.sum(weights * means), 0.5)
        ratio = jnp.maximum(statistic / terms, 1)
        is_expected = model.is_source.sum() == self.scene.expected
        needed = price(self.scene.region, ratio, is_expected) + _EACH * (added - 1)
        # A loud signal that no model explains has at least one source.
        explained = jnp.sum(before - after)
        is_first = (model.size == 1) & (self.signal.freedom > 0) & self._is_loud(explained)
        is_first &= 3 * explained > before.sum()
        return (terms * (ratio - 1 - jnp.log(ratio)) > needed) | is_first

    def _unexplained(self, refined: Refined) -> Array:
        """Which columns are misfitted by more than an error of the array would explain."""
        is_large = refined.evaluation.energies > _ARRAY_ERROR * self.signal.powers
        return refined.model.is_misfitted & is_large

    def is_unexplained(self, refined: Refined) -> Array:
        return self._unexplained(refined).any()

    def _is_loud(self, energies: Array) -> Array:
        """Whether energies in the units of the columns are too much for any colour of the noise."""
        signal = self.signal
        return energies > _MOST_COLOUR * self.scene.problem.snapshots * signal.noise

    def is_lost(self, refined: Refined) -> Array:
        """Whether the first of a few columns is loud and unexplained, as coherent paths can be."""
        (model, here, _), signal, expected = refined, self.signal, self.scene.expected
        may_grow = (expected == 0) | (model.is_source.sum() < expected)
        is_left = model.is_misfitted[0] & (here.energies[0] > _ARRAY_ERROR / 3 * signal.powers[0])
        is_few = 3 * signal.rank <= signal.sensors
        return may_grow & is_left & is_few & self._is_loud(signal.powers[0])

    def prospect(self, refined: Refined) -> Prospect:
        signal, model, size = self.signal, refined.model, refined.model.size + 1
        left = signal.rank * (signal.sensors - size) - size * self.scene.region.dimensions / 2
        is_overdetermined = left >= jnp.where(signal.freedom == 0, 1, 0.5)
        return Prospect(
            has_room=(size <= len(model.holds)) & is_overdetermined,
            may_hide=model.is_misfitted.any() | (signal.freedom == 0),
            is_far_off=jnp.any(refined.evaluation.energies > _ARRAY_ERROR * signal.powers),
        )

    def with_another(self, refined: Refined, attempt: Array) -> Model:
        """With the source, or the sensor, that explains most of the weighted residual."""
        (model, here, _), grid = refined, self.scene.region.grid()
        atoms = jnp.concatenate([self.atoms, self._scaled(self.scene.problem.identity[0])], axis=1)
        gains = explained_by(atoms, here.basis, here.residual)
        # Coherent sources can make a sidelobe the highest peak. Each further attempt favours other
        # directions for its first two sources.
        turn = _GOLDEN_ANGLE * attempt * (1 + model.size)
        favour = 1 + jnp.cos(2 * grid.sum(axis=1) + turn) * (attempt > 0) * (model.size < 2)
        gains *= jnp.pad(favour, (0, len(gains) - len(grid)), constant_values=1)
        may_lack_sources = has_few_snapshots(self.scene) | (model.size < self.signal.rank)
        handicap = jnp.where(may_lack_sources, _SENSOR_HANDICAP, 1)
        best = (gains / jnp.where(np.arange(len(gains)) < len(grid), 1, handicap)).argmax()
        is_new = jnp.arange(len(model.holds)) == (model.holds == EMPTY).argmax()
        holds = jnp.where(best < len(grid), SOURCE, best - len(grid)).astype(jnp.int32)
        return model._replace(
            coordinates=jnp.where(is_new[:, None], grid[best % len(grid)], model.coordinates),
            holds=jnp.where(is_new, holds, model.holds),
            is_partial=self.is_unexplained(refined) & (model.size + 1 < self.signal.rank),
        )

    def to_polish(self, refined: Refined) -> Model:
        return refined.model

    def must_shrink(self, refined: Refined) -> Array:
        """Whether there are more sources than the user expects, or any is spurious."""
        expected = self.scene.expected
        is_over = (expected > 0) & (refined.model.is_source.sum() > expected)
        return is_over | self._is_spurious(refined).any()

    def _is_spurious(self, refined: Refined) -> Array:
        """Which sources have run into another, or are no more than the colour of the noise.

        Noise that is correlated between sensors gives weak columns. Many weak sources explain some
        of them, and those that remain show how strong the colour is.
        """
        (model, here, _), signal = refined, self.signal
        colour = jnp.max(self._unexplained(refined) * signal.powers)
        is_weak = (here.explained < _ABOVE_COLOUR * colour) & ~self._is_loud(here.explained)
        is_colour = model.is_source & is_weak
        return here.is_cancelling | (is_colour & (model.is_source.sum() > self.scene.expected))

    def without_weakest(self, refined: Refined) -> Model:
        model, is_spurious = refined.model, self._is_spurious(refined)
        may_go = jnp.where(self.must_shrink(refined), model.is_source, model.holds != EMPTY)
        may_go = jnp.where(is_spurious.any(), is_spurious, may_go)
        weakest = jnp.where(may_go, refined.evaluation.strengths, jnp.inf).argmin()
        return model._replace(holds=model.holds.at[weakest].set(EMPTY))
