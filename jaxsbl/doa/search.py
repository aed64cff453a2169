"""Choosing the sources: start from the peaks of a rough fit on the grid, then drop and add them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.doa.refinement import Refined, Scene, Sources, refine, unrefined
from jaxsbl.estimation.pruning import gains_of
from jaxsbl.linalg import abs2, largest, loop_until_stopped, principal_axes, safe_divide, select
from jaxsbl.model.evidence import scan
from jaxsbl.model.problem import Parameters
from jaxsbl.solvers.selection import choose_pool, pool_size
from jaxsbl.solvers.start import Schedule, dense_steps

# About the chance that noise alone yields a source.
_FALSE_ALARMS = 0.02
# Enough steps of MacKay's rule to part the peaks. Refining the sources does the rest.
_GRID_SCHEDULE = Schedule(steps=16, decay=0.4)
# The grid is too coarse for a noise below this share of the data's power.
_GRID_NOISE = 3e-3
# The tolerance in log-evidence and the steps of a refinement: while searching, and at the end.
_ROUGH, _FINE = (0.05, 25), (0.0, 300)
# Dropping stops this many prices below the best score.
_HOPELESS = 3


class _Search(NamedTuple):
    candidate: Sources
    best: Refined
    score: Array
    grown: Array
    """Whether adding a source to the best has been tried."""
    thorough: Array
    """Until the first descent to no sources ends. Before, many sources may stand in for noise."""
    last: Array
    done: Array
    rounds: Array


def search(scene: Scene, places: int, most: int) -> Refined:
    """At most ``most`` sources, with the highest log-evidence less a price for each."""
    problem = scene.problem
    price = _price(scene)
    allowed = jnp.count_nonzero(_crowding(scene, jnp.arange(1, places + 1)) <= 0.5)
    allowed = jnp.maximum(allowed, 1)

    def advance(state: _Search) -> _Search:
        model = refine(scene, unrefined(scene, state.candidate), *select(state.last, _FINE, _ROUGH))
        count = model.sources.number
        score = -problem.nats * model.expansion.cost - price * count / (1 - _crowding(scene, count))
        improved = state.last | ((score > state.score + 0.1) & (count <= most))
        best, best_score = select(improved, (model, score), (state.best, state.score))
        grown = state.grown & ~improved

        hopeful = state.thorough | (score > best_score - _HOPELESS * price) | (count > most)
        dropping = hopeful & (count > 0)
        adding = ~dropping & ~grown & (best.sources.number < allowed)
        last = ~(dropping | adding) | (state.rounds > 12 * places)
        candidate = lax.cond(
            dropping, lambda: _drop(scene, model, price), lambda: _add(scene, best)
        )
        candidate = select(last, best.sources, candidate)
        return _Search(
            candidate,
            best,
            best_score,
            grown | adding,
            state.thorough & dropping,
            last,
            state.last,
            state.rounds + 1,
        )

    start, no = _grid_peaks(scene, places), jnp.array(False)
    start = start._replace(present=start.present & (jnp.arange(places) < allowed))
    worst = jnp.array(-jnp.inf, start.unknowns.dtype)
    first = _Search(start, unrefined(scene, start), worst, no, ~no, no, no, jnp.int32(0))
    return loop_until_stopped(problem.stop, lambda state: ~state.done, advance, first).best


def _price(scene: Scene) -> Array:
    """The gain in log-evidence that noise alone seldom reaches anywhere, by Rice's formula."""
    rough = jnp.log(scene.region.beams / _FALSE_ALARMS)
    each = rough / scene.problem.snapshots / len(scene.noise)
    # The highest q/s of noise is well above 1 when snapshots are few, and it then gains less.
    ratio = 1 + each + jnp.sqrt(2 * each)
    return rough - jnp.log(ratio) / 2 + (scene.region.angles - 1) * jnp.log(rough)


def _crowding(scene: Scene, count: Array) -> Array:
    """The share of the data left to the noise that the sources' angles could fit away."""
    problem = scene.problem
    if not scene.learns_noise:
        return jnp.zeros(count.shape, scene.noise.dtype)
    left = 2 * problem.snapshots * jnp.maximum(problem.rank - count[..., None], 1e-3).sum(axis=-1)
    has_few_snapshots = problem.snapshots < problem.rank.max()
    return has_few_snapshots * jnp.minimum(count * scene.region.angles / left, 0.9)


def _grid_peaks(scene: Scene, places: int) -> Sources:
    """The strongest peaks of a rough fit, each with the power of its neighbours."""
    problem, noise = scene.problem, scene.noise
    if scene.learns_noise:
        is_measured = jnp.arange(problem.sensors) < problem.rank[:, None]
        noise = jnp.where(is_measured, principal_axes(problem.data)[0], jnp.inf).min(axis=-1) / 2
    noise = jnp.maximum(noise, _GRID_NOISE * safe_divide(problem.power, problem.rank))
    noise = jnp.where(problem.power > 0, noise, scene.noise)
    start = Parameters(jnp.zeros(problem.blocks, noise.dtype), noise, None)
    points = jnp.arange(problem.blocks)
    if pool_size(problem) < problem.blocks:
        points = choose_pool(problem, start.gamma, *scan(problem, start))
        problem, start = problem.take(points), start.take(points)
    gamma = dense_steps(problem, start, _GRID_SCHEDULE).gamma

    strongest = largest(gamma, min(8 * places, problem.blocks))
    coordinates = scene.region.grid()[points[strongest]]
    directions = scene.region.directions(coordinates)
    near = (
        abs2(directions[:, None] - directions).sum(-1) < jnp.radians(1.7 * scene.region.step) ** 2
    )
    is_peak = (gamma[strongest] > 0) & ~jnp.tril(near, -1).any(axis=1)
    power = is_peak * jnp.sum(near * gamma[strongest], axis=1)
    peaks = largest(power, places)
    log_power = jnp.log(jnp.where(power > 0, power, 1))
    unknowns = jnp.column_stack([log_power, coordinates])[peaks]
    return Sources(unknowns, jnp.log(noise), power[peaks] > 0)


def _drop(scene: Scene, model: Refined, price: Array) -> Sources:
    """Without the weakest source, and without others that are both negligible and on their own."""
    sources = model.sources
    problem, parameters = scene.at(sources)
    gains = gains_of(model.expansion.factor.whitened(problem), parameters)
    order = jnp.where(sources.present, jnp.minimum(gains.gains, 1e30), jnp.inf)
    dropped = gains.droppable(price / 2) | (jnp.arange(len(order)) == order.argmin())
    # What they explained goes to the noise, which could be slow to grow back from near zero.
    scales = abs2(jnp.atleast_3d(jnp.asarray(problem.dictionary.whitener))).sum(axis=-1)
    lost = jnp.sum(dropped * sources.gamma) * safe_divide(scales.sum(axis=-1), problem.rank)
    log_noise = jnp.logaddexp(sources.log_noise, jnp.log(lost / 4))
    return Sources(sources.unknowns, log_noise, sources.present & ~dropped)


def _add(scene: Scene, model: Refined) -> Sources:
    """With one more source, at the grid point that gains most."""
    sources = model.sources
    s, q = scan(model.expansion.factor.whitened(scene.problem), scene.at(sources)[1])
    ratio = safe_divide(q, s)
    point, place = ratio.argmax(), sources.present.argmin()
    log_power = jnp.log(jnp.maximum(ratio[point] - 1, 1e-3) / jnp.where(s > 0, s, 1)[point])
    unknowns = sources.unknowns.at[place].set(jnp.append(log_power, scene.region.grid()[point]))
    return Sources(unknowns, sources.log_noise, sources.present.at[place].set(True))
