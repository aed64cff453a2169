"""Fewer sources than sensors, in one bin, with any correlation between them.

A pass finds the noise and the signal subspace, and then the sources. If what they leave of the
snapshots has impulses, further passes weight each snapshot down by its residual.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxsbl.doa import subspace
from jaxsbl.doa.counting import choose_sources
from jaxsbl.doa.found import Sources
from jaxsbl.doa.least_squares import EMPTY, Evaluation, LeastSquares, Model
from jaxsbl.doa.manifold import Scene
from jaxsbl.doa.subspace import Axes, Signal, Subspace, outside, scales_of
from jaxsbl.estimation.implicit import solve_free
from jaxsbl.linalg import (
    abs2,
    adjoint,
    compress,
    diagonal,
    follow_root,
    gram,
    loop_until_stopped,
    matmul,
    safe_divide,
    safe_sqrt,
    sequential_on_cpu,
    solve_general,
)

_MOST_PASSES = 4
# Residual energies are impulsive if their mean square is this many times a Gaussian's, and more
# than chance would make it.
_HEAVY = 1.2
# A column with this share unexplained is not merely a source that the array hears a little wrong.
_UNEXPLAINED = 0.05
_PHASE_EXCESS = 0.6
_STRONG = 3


class _Pass(NamedTuple):
    """What a pass found, with the choices that a derivative holds fixed."""

    sources: Sources
    model: Model
    variances: Array
    rank: Array
    subspace: Subspace
    is_unequal: Array
    weights: Array | None
    """Of the snapshots, for the next pass."""
    is_impulsive: Array
    number: Array


def correlated_sources(scene: Scene, places: int) -> Sources:
    """The significant sources, of which there are at most ``places``."""
    return _follow(scene, sequential_on_cpu(partial(_search, places=places))(scene))


def _search(scene: Scene, places: int) -> _Pass:
    if scene.samples is None:
        return _one_pass(scene, places, scene.problem.data[0])
    one_pass = jax.jit(_one_pass, static_argnums=1, inline=True)

    def advance(last: _Pass) -> _Pass:
        root = lax.cond(
            last.is_impulsive,
            lambda: _weighted_root(scene, last.weights),
            lambda: scene.problem.data[0],
        )
        found = one_pass(scene, places, root)
        is_impulsive = last.is_impulsive | found.is_impulsive
        return found._replace(is_impulsive=is_impulsive, number=last.number + 1)

    def continues(last: _Pass) -> Array:
        return last.number < jnp.where(last.is_impulsive, _MOST_PASSES, 1)

    blank = jax.tree.map(jnp.zeros_like, one_pass.eval_shape(scene, places, scene.problem.data[0]))
    return loop_until_stopped(scene.problem.stop, continues, advance, blank)


def _one_pass(scene: Scene, places: int, root: Array) -> _Pass:
    axes, is_unequal = subspace.find_noise(scene, root)
    is_faulty = is_unequal & subspace.faulty_sensors(root, axes.variances)
    root, atoms = _whitened(scene, root, axes)
    span = subspace.with_weak_sources(scene, root, atoms, axes)
    signal = _without(subspace.signal_of(scene, root, axes.variances, span), is_faulty)
    method = LeastSquares(scene, signal, atoms * ~is_faulty[:, None])
    model, here, converged = choose_sources(method, method.empty(places))
    sources = _sources(scene, root, signal, model, here)._replace(converged=converged)
    weights, is_impulsive = _snapshot_weights(scene, root, signal, here)
    choices = axes.variances, axes.rank, span, is_unequal
    return _Pass(sources, model, *choices, weights, is_impulsive, jnp.int32(0))


def _whitened(scene: Scene, root: Array, axes: Axes) -> tuple[Array, Array]:
    """The root of S and the grid's atoms, with each sensor divided by its noise's deviation."""
    scales = scales_of(axes.variances)[:, None]
    return scales * root, scales * scene.problem.dictionary.columns()[0]


def _without(signal: Signal, is_faulty: Array) -> Signal:
    scales = signal.scales * ~is_faulty
    return signal._replace(
        columns=signal.columns * ~is_faulty[:, None],
        scales=scales,
        sensors=jnp.sum(scales > 0, dtype=scales.dtype),
    )


def _sources(scene: Scene, root: Array, signal: Signal, model: Model, here: Evaluation) -> Sources:
    noise = jnp.where(signal.freedom == 0, here.noise, signal.noise)
    # The noise passes into least-squares amplitudes, and is taken out of their covariance again.
    amplitudes = gram(matmul(here.to_amplitudes, matmul(adjoint(here.basis), root)))
    passed = noise * gram(here.to_amplitudes) * model.is_source * model.is_source[:, None]
    is_clear = jnp.all(diagonal(amplitudes) >= 1.1 * diagonal(passed))
    is_listed = jnp.any(jnp.arange(len(root))[:, None] == model.holds, axis=1)
    is_used = (signal.scales > 0) & ~is_listed
    variance = safe_divide(jnp.sum(is_used * safe_divide(noise, signal.scales**2)), is_used.sum())
    powers = signal.powers
    # An error in the response is mostly one of phase, which moves angles more than noise does.
    inflated = here.variances + _PHASE_EXCESS * model.is_misfitted * (here.variances - signal.noise)
    trust = safe_divide(jnp.sum(powers / inflated), jnp.sum(powers / here.variances))
    is_unexplained = jnp.any(model.is_misfitted & (here.energies > _UNEXPLAINED * powers))
    is_crowded = (is_unexplained & (signal.count > 1)) | (signal.count >= signal.sensors - 1)
    # A sensor is silent only beside others that are not. A given covariance mixes their rows.
    is_silent = scene.problem.measured[0] & (signal.scales == 0) & (signal.sensors > 0)
    return Sources(
        coordinates=model.coordinates,
        present=model.is_source,
        covariance=amplitudes - is_clear * passed,
        information=here.information * trust,
        noise=jnp.maximum(variance, scene.least_noise) if scene.learns_noise else scene.least_noise,
        set_aside=is_listed | is_silent,
        converged=jnp.array(True),
        is_crowded=is_crowded & ~subspace.has_few_snapshots(scene),
    )


def _snapshot_weights(
    scene: Scene, root: Array, signal: Signal, here: Evaluation
) -> tuple[Array | None, Array]:
    """Those of Student's t, from each snapshot's residual, and whether the residuals need them.

    Weighting by the residual, and not by the whole snapshot, spares a source that comes in bursts.
    """
    if scene.samples is None:
        return None, jnp.array(False)
    # Many sources can together explain the impulses, so only those that were found first count.
    # A direction that is left out has its noise weighted down less, which would pass for a weak
    # source there. So those stay in.
    is_present = abs2(matmul(adjoint(here.basis), root)).sum(axis=1) > _STRONG * signal.noise
    is_removed = is_present & (2 * jnp.cumsum(is_present) <= signal.sensors)
    residuals = outside(here.basis * is_removed, signal.scales[:, None] * scene.samples)
    energies, freedom = abs2(residuals).sum(axis=0), signal.sensors - is_removed.sum()
    is_measured = energies > 0
    count = jnp.maximum(is_measured.sum(dtype=freedom.dtype), 1)
    # A geometric mean is hardly moved by impulses.
    energies /= jnp.exp(jnp.log(jnp.where(is_measured, energies, 1)).sum() / count)
    weights = is_measured / (1 + freedom * energies)
    peakedness = count * abs2(safe_divide(energies, energies.sum())).sum()
    # A source that is left in the residuals may fill only one of their dimensions.
    filled = jnp.where(jnp.any(is_present & ~is_removed), 1, freedom)
    chance = (1 + 1 / filled) * (_HEAVY + 4 / jnp.sqrt(count * filled))
    return safe_divide(weights, weights.sum()), (peakedness > chance) & (freedom > 1)


def _weighted_root(scene: Scene, weights: Array | None) -> Array:
    """A root of the weighted mean of the snapshots' outer products."""
    assert scene.samples is not None
    assert weights is not None
    samples = scene.samples * safe_sqrt(weights)
    is_wide = samples.shape[1] > len(samples)
    return follow_root(compress(samples), gram(samples)) if is_wide else samples


@jax.custom_jvp
def _follow(scene: Scene, found: _Pass) -> Sources:
    """The sources, with the derivative of the equations that they solve."""
    return found.sources


@_follow.defjvp
def _follow_jvp(primals: tuple, tangents: tuple) -> tuple[Sources, Sources]:
    scene, found = primals
    raise NotImplementedError
