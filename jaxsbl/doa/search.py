"""From checked inputs to a `Found`: the part that `locate` and `locate_wideband` share."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.doa.correlated import correlated_sources
from jaxsbl.doa.found import Found, report
from jaxsbl.doa.manifold import Manifold, Scene
from jaxsbl.doa.region import warn_if_ambiguous
from jaxsbl.doa.uncorrelated import uncorrelated_sources
from jaxsbl.doa.waves import check_positions
from jaxsbl.linalg import (
    abs2,
    correlation_spectrum,
    entry_point,
    follow_root,
    is_direct,
    is_traced,
    safe_divide,
    safe_sqrt,
    select,
    stop_flag,
)
from jaxsbl.model.arrays import as_given, as_real
from jaxsbl.model.inputs import Data, Inputs, check_inputs, refuse_noise_model
from jaxsbl.model.masks import keep
from jaxsbl.model.padding import with_padded_snapshots
from jaxsbl.model.scaling import ZERO_NOISE, scale, user_noise
from jaxsbl.model.status import Status, first_fault

# Places beyond the most sources that may be reported, for the search to move through.
_SPARE = 2
# Impulses are looked for among at least this many snapshots.
_ENOUGH_SNAPSHOTS = 8


def check_geometry(
    positions: ArrayLike, name: str, length: ArrayLike, keeps_origin: bool
) -> tuple[Any, Any]:
    """Positions and a wavelength or speed, in NumPy unless they are traced."""
    # Map coordinates keep the digits that tell sensors apart only if centred before rounding.
    given = as_given("positions", positions)
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        is_centred = given.ndim == 2 and given.size and not keeps_origin
        centred = given - given.mean(axis=0) if is_centred else given
        arrays = check_positions(centred), as_real(name, length)
    where, size = (x if is_traced(x) else np.asarray(x) for x in arrays)
    if size.ndim > 1 or (isinstance(size, np.ndarray) and not np.all((size > 0) & (size < np.inf))):
        raise ValueError(f"{name} must be a positive number, or one for each bin, not {length!r}")
    return where, size


def check_spread(positions: Any) -> None:
    """Raise unless the sensors have an aperture."""
    if is_traced(positions):
        return
    if not len(positions) or not 0 < np.ptp(positions, axis=0).sum() < np.inf:
        raise ValueError("positions must be finite, and not all the same where they are not masked")


def check_data(data: Data, noise: ArrayLike | None, positions: Any, wavelength: Any) -> Inputs:
    """The inputs, with one atom in place of the grid's dictionary, which `_search` builds."""
    refuse_noise_model(noise)
    placeholder = np.ones((*wavelength.shape, len(positions), 1), np.complex64)
    return check_inputs(placeholder, data, noise, None)


def search(
    inputs: Inputs,
    manifold: Manifold,
    sources: int | None,
    max_sources: int | None,
    init: Found | None,
    blur: Any = None,
) -> Found:
    """Find the sources. Only the bins of a recording have a ``blur``: see `Scene`."""
    for name, number in ("sources", sources), ("max_sources", max_sources):
        if number is not None and not (
            isinstance(number, Integral) and 0 < number <= manifold.region.points - _SPARE
        ):
            raise ValueError(
                f"{name} must be a positive integer below the grid's size, not {number!r}"
            )
    usual = min(math.comb(len(manifold.positions), 2), max(12, len(manifold.positions) // 2))
    length = int(sources or max_sources or usual)
    earlier = None if init is None else _check_init(init, length)
    positions = keep(manifold.positions, inputs.measured, 0)
    if manifold.function is None:
        warn_if_ambiguous(manifold.region, positions, manifold.wavelengths)

    arrays = with_padded_snapshots(inputs), manifold, earlier, blur, np.int32(sources or 0)
    is_one_bin = len(manifold.wavelengths) == 1 and blur is None
    places = max(length, usual if is_one_bin else 0) + _SPARE
    # From this number of sources, only the uncorrelated model can place them all.
    crowd = len(positions) - 1
    may_crowd = (sources or crowd) >= crowd and not _is_uniform_line(manifold, positions)
    with stop_flag() as stop:
        if not is_one_bin:
            return _uncorrelated(*arrays, stop, np.True_, False, length, places)[0]
        few, _, is_crowded = _correlated(*arrays, stop, np.True_, True, length, places)
        # A direct call compiles the second model only if the data turns out to need it.
        if not may_crowd or (is_direct() and not is_crowded):
            return few
        many, count, _ = _uncorrelated(*arrays, stop, is_crowded, False, length, places)
    if is_direct():
        return many if int(count) >= crowd else few
    return select(count >= crowd, many, few)


def _is_uniform_line(manifold: Manifold, positions: Any) -> bool:
    """Whether the array has too few different baselines to place more sources than sensors."""
    if manifold.function is not None or is_traced(positions):
        return False
    steps = np.diff(positions[np.argsort(positions[:, np.ptp(positions, axis=0).argmax()])], axis=0)
    return np.abs(steps - steps[0]).max() < 1e-3 * np.abs(steps).max()


def _check_init(init: Found, length: int) -> Any:
    """The earlier azimuths and elevations."""
    if not isinstance(init, Found):
        raise ValueError(f"init must be the Found of an earlier block, not {type(init).__name__}")
    if np.shape(init.azimuth) != (length,):
        raise ValueError(
            f"init has directions of shape {np.shape(init.azimuth)}, and this call gives "
            f"({length},): pass the same sources or max_sources to both"
        )
    return [as_real("init", angles) for angles in (init.azimuth, init.elevation)]


def _search(
    inputs: Inputs,
    manifold: Manifold,
    earlier: list | None,
    blur: Array | None,
    expected: Array,
    stop: Array | None,
    is_wanted: Array,
    may_correlate: bool,
    length: int,
    places: int,
) -> tuple[Found, Array, Array]:
    """The result, the count before it is cut to ``length``, and `Sources.is_crowded`."""
    geometry = replace(manifold, function=None)
    geometry = jax.tree.map(lambda x: x.astype(inputs.real_dtype), geometry)
    manifold, region = replace(geometry, function=manifold.function), geometry.region
    in_front = jnp.sum(region.directions(region.grid()) * region.mirror, axis=-1) >= 0
    dictionary = manifold.response(region.grid()) * in_front
    problem, given, units, fault = scale(replace(inputs, dictionary=inputs.drop_bins(dictionary)))
    least = problem.least_noise
    floor = jnp.maximum(given.noise, least) if inputs.is_noise_given else ZERO_NOISE * least
    floor = jnp.where(floor > 0, floor, 1)
    scene = Scene(replace(problem, stop=stop), manifold, floor, expected, not inputs.is_noise_given)

    if blur is not None:
        scene = replace(scene, diffuse=_diffuse_root(manifold), blur=blur)
    if not may_correlate:
        sources = uncorrelated_sources(scene, places, is_wanted)
    else:
        if not inputs.is_covariance and inputs.width >= _ENOUGH_SNAPSHOTS:
            samples = inputs.data.reshape(problem.sensors, -1)
            scene = replace(scene, samples=samples, source_unit=units.source)
        sources = correlated_sources(scene, min(places, problem.sensors - 1))

    # A learned noise cannot fall below its floor, and near it may hide weaker sources.
    at_floor = inputs.is_coarse & jnp.any(sources.noise < 1.1 * ZERO_NOISE * least)
    unresolved = at_floor if scene.learns_noise else jnp.any(2 * given.noise < least)
    variances = sources.noise[:, None]
    expressed = units.can_express(sources.power, safe_divide(1, sources.power), variances)
    status = first_fault(
        (
            ~(jnp.isfinite(dictionary.sum()) & jnp.all(manifold.wavelengths > 0)),
            Status.BAD_GEOMETRY,
        ),
        (fault != 0, fault),
        (region.step > region.beam / 1.5, Status.COARSE_GRID),
        (unresolved, Status.NEEDS_64_BITS),
        ((sources.present.sum() > length) & (expected == 0), Status.TOO_MANY_SOURCES),
        (~sources.converged, Status.STALLED),
        (~expressed, Status.OUT_OF_RANGE),
    )
    variances *= (problem.power > 0)[:, None] | (not scene.learns_noise)
    sources = sources._replace(
        covariance=units.user_gamma(sources.covariance), noise=user_noise(inputs, units, variances)
    )
    found = report(sources, region, length, None if earlier is None else jnp.stack(earlier), status)
    return found, sources.present.sum(), sources.is_crowded


_STATIC = "length", "places", "may_correlate"
# The search among correlated sources spends its time in LAPACK and in products.
_correlated = entry_point(_search, _STATIC, compiles_hastily=True)
_uncorrelated = entry_point(_search, _STATIC)


def _diffuse_root(manifold: Manifold) -> Array:
    """Of the covariance of waves from every direction, sinc(2 distance / wavelength)."""
    gaps = safe_sqrt(abs2(manifold.positions[:, None] - manifold.positions).sum(axis=-1))
    coherence = jnp.sinc(2 * gaps / manifold.wavelengths[:, None, None])
    return follow_root(correlation_spectrum(coherence).root(), coherence)
