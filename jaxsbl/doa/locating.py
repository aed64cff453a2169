"""From snapshots or a recording to directions."""

import math
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.doa.refinement import Scene, follow_minimum
from jaxsbl.doa.region import Limits, Region, search_region, warn_if_ambiguous
from jaxsbl.doa.search import search
from jaxsbl.doa.spectra import bin_covariances
from jaxsbl.doa.waves import check_positions, plane_waves
from jaxsbl.estimation.implicit import trusted_if
from jaxsbl.estimation.result import describe_noise
from jaxsbl.linalg import (
    entry_point,
    is_concrete,
    is_direct,
    is_traced,
    safe_divide,
    sequential_on_cpu,
    stop_flag,
)
from jaxsbl.model.arrays import as_given, as_real
from jaxsbl.model.inputs import Data, Inputs, check_inputs
from jaxsbl.model.masks import keep, unmasked_along
from jaxsbl.model.noises import Noise
from jaxsbl.model.padding import with_padded_snapshots
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.scaling import ZERO_NOISE, scale, user_noise
from jaxsbl.model.status import Status, first_fault, is_invalid, raise_if_direct, report_if_direct

# Places beyond the most sources that may be reported, for the search to move through.
_SPARE = 2
# A wideband search takes about this many bins.
_BINS = 48


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Found:
    """Sources, strongest first. Entries past ``count`` are NaN.

    Attributes
    ----------
    azimuth, elevation
        In degrees. Azimuth lies in [−90, 90] for a line along y, and otherwise in [0, 360).
    power
        Of each source at one sensor.
    count
        The number of significant sources.
    noise
        The noise that was used or estimated.
    status
        A `jaxsbl.Status` code.
    """

    azimuth: Array
    elevation: Array
    power: Array
    count: Array
    noise: Array
    status: Array

    @property
    def converged(self) -> Array:
        """Whether the inputs were valid and the search ended at a maximum of the evidence."""
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        if not is_concrete(self.status) or is_traced(self):
            return f"Found(azimuth={self.azimuth!r}, ...)"
        if self.status.ndim:
            counts = f"{np.min(self.count)} to {np.max(self.count)} sources each"
            return (
                f"Found({np.sum(self.converged)} of {self.status.size} trials converged, {counts})"
            )

        def listed(name: str, form: str) -> str:
            values = np.asarray(getattr(self, name))[: int(self.count)]
            return f"{name}=[{', '.join(format(value, form) for value in values)}]"

        parts = [
            Status(int(self.status)).name.lower(),
            f"count={self.count}",
            listed("azimuth", "z.2f"),
            listed("elevation", "z.2f"),
            listed("power", ".4g"),
            describe_noise(self.noise),
        ]
        return f"Found({', '.join(parts)})"


@picks_precision
def locate(
    data: Data,
    positions: ArrayLike,
    *,
    wavelength: ArrayLike = 1.0,
    sources: int | None = None,
    noise: ArrayLike | None = None,
    azimuth: Limits = None,
    elevation: Limits = None,
    max_sources: int | None = None,
    grid: int | None = None,
) -> Found:
    """Find the directions of far-field sources, off the grid, by maximising the evidence.

    Parameters
    ----------
    data, noise
        As for `jaxsbl.fit`, with a leading bins axis if ``wavelength`` has one.
    positions, wavelength
        As for `steering`.
    sources
        The number of sources, if known. One that the data does not support is still NaN.
    azimuth, elevation
        A range (low, high) to search, or a known angle, in degrees. By default the search covers
        what the array can tell apart: half a circle for a line, a hemisphere for a plane, and
        otherwise the sphere.
    max_sources
        The length of the result unless ``sources`` is given. By default half the sensors or 12,
        whichever is more, but no more than there are pairs of sensors.
    grid
        The number of directions that the search starts from. By default it follows from the
        aperture, or from the number of sensors if ``positions`` or ``wavelength`` is traced.

    Examples
    --------
    >>> import jax
    >>> from jaxsbl import doa
    >>> data = doa.simulate(jax.random.key(0), doa.ula(10), [-20.3, 41.7], power=[2, 1], snr=20)
    >>> found = doa.locate(data, doa.ula(10))
    >>> [round(float(angle), 1) for angle in found.azimuth[: found.count]]
    [-20.3, 41.7]
    """
    positions, wavelength = _check_geometry(positions, "wavelength", wavelength)
    inputs = _check_data(data, noise, positions, wavelength)
    measured = keep(positions, inputs.measured, 0)
    _check_spread(measured)
    region = search_region(measured, wavelength, azimuth, elevation, grid)
    return _run(inputs, positions, wavelength, region, sources, max_sources)


@picks_precision
def locate_wideband(
    signal: ArrayLike,
    sample_rate: float,
    positions: ArrayLike,
    *,
    band: tuple[float, float],
    speed: ArrayLike = 343.0,
    sources: int | None = None,
    azimuth: Limits = None,
    elevation: Limits = None,
    max_sources: int | None = None,
    grid: int | None = None,
    frame: int | None = None,
) -> Found:
    """`locate` on a recording, over frequency bins that are each scaled to unit power.

    So ``power`` is a source's share of a bin's power, and ``noise`` that of each bin's noise.

    Parameters
    ----------
    signal
        Real samples, of shape (sensors, samples). In a masked array, a sensor that is masked
        throughout is left out, and so is every frame that holds another masked sample.
    sample_rate, band
        In Hz. The band (low, high) should be one that the sources fill.
    speed
        Of the waves, in the unit of ``positions`` a second.
    frame
        Samples in a frame of the short-time Fourier transform. By default, enough for about 48 bins
        in the band and for 16 crossings of the array.
    """
    positions, speed = _check_geometry(positions, "speed", speed)
    samples = as_given("signal", signal)
    if samples.ndim != 2 or len(samples) != len(positions):
        raise ValueError(f"signal must have shape ({len(positions)}, samples), not {samples.shape}")
    measured = unmasked_along(samples, 0)
    samples, positions = keep(samples, measured, 0), keep(positions, measured, 0)
    _check_spread(positions)
    if not isinstance(sample_rate, Real) or np.shape(band) != (2,) or np.ndim(speed):
        raise ValueError("sample_rate and speed must be numbers, and band a pair (low, high)")
    if not 0 <= band[0] < band[1] <= sample_rate / 2:
        raise ValueError(f"band must ascend within [0, {sample_rate / 2:g}] Hz, not {band!r}")

    if frame is None:
        wanted = _BINS * sample_rate / (band[1] - band[0])
        if isinstance(positions, np.ndarray) and isinstance(speed, np.ndarray):
            wanted = max(
                wanted, 16 * np.linalg.norm(np.ptp(positions, axis=0)) / speed * sample_rate
            )
        frame = min(2 ** math.ceil(math.log2(wanted)), samples.shape[1] // 4)
    if not isinstance(frame, Integral) or not 4 <= frame <= samples.shape[1]:
        raise ValueError(f"frames of {frame!r} do not fit a signal of shape {samples.shape}")
    frequencies = np.fft.rfftfreq(frame, 1 / sample_rate)[: (frame + 1) // 2]
    (bins,) = np.nonzero((frequencies > 0) & (band[0] <= frequencies) & (frequencies <= band[1]))
    if not len(bins):
        raise ValueError(f"frames of {frame} samples have no frequency in the band {band!r}")

    wavelengths = speed / frequencies[bins]
    region = search_region(positions, wavelengths, azimuth, elevation, grid)
    covariance, status = bin_covariances(samples, int(frame), int(bins[0]), len(bins))
    raise_if_direct(covariance, status)
    inputs = _check_data(covariance, None, positions, wavelengths)
    found = _run(inputs, positions, wavelengths, region, sources, max_sources)
    return found if is_direct() else replace(found, status=jnp.maximum(found.status, status))


def _check_geometry(positions: ArrayLike, name: str, length: ArrayLike) -> tuple[Any, Any]:
    """Positions about their centre and a wavelength or speed, in NumPy unless they are traced."""
    # Map coordinates keep the digits that tell sensors apart only if centred before rounding.
    given = as_given("positions", positions)
    with jax.ensure_compile_time_eval(), np.errstate(invalid="ignore"):
        centred = given - given.mean(axis=0) if given.ndim == 2 and given.size else given
        arrays = check_positions(centred), as_real(name, length)
    where, size = (x if is_traced(x) else np.asarray(x) for x in arrays)
    if size.ndim > 1 or (isinstance(size, np.ndarray) and not np.all((size > 0) & (size < np.inf))):
        raise ValueError(f"{name} must be a positive number, or one for each bin, not {length!r}")
    return where, size


def _check_spread(positions: Any) -> None:
    if is_traced(positions):
        return
    if not len(positions) or not 0 < np.ptp(positions, axis=0).sum() < np.inf:
        raise ValueError("positions must be finite, and not all the same where they are not masked")


def _check_data(data: Data, noise: ArrayLike | None, positions: Any, wavelength: Any) -> Inputs:
    """The inputs, with one atom in place of the grid's dictionary, which `_locate` builds."""
    if isinstance(noise, Noise):
        raise ValueError(f"noise must be given or None: only fit learns a {type(noise).__name__}")
    return check_inputs(
        np.ones((*wavelength.shape, len(positions), 1), np.complex64), data, noise, None
    )


def _run(
    inputs: Inputs,
    positions: Any,
    wavelength: Any,
    region: Region,
    sources: int | None,
    max_sources: int | None,
) -> Found:
    sensors = int(inputs.measured.sum())
    for name, count in ("sources", sources), ("max_sources", max_sources):
        if count is not None and not (
            isinstance(count, Integral) and 0 < count <= region.points - _SPARE
        ):
            raise ValueError(
                f"{name} must be a positive integer below the grid's size, not {count!r}"
            )
    length = sources or max_sources or min(math.comb(sensors, 2), max(12, sensors // 2))
    warn_if_ambiguous(region, keep(positions, inputs.measured, 0), wavelength)
    counted, inputs = sources is not None, with_padded_snapshots(inputs)
    with stop_flag() as stop:
        found = _locate(inputs, positions, wavelength, region, int(length), counted, stop)
    report_if_direct(found, found.status, "the search", stacklevel=5)
    return found


@partial(entry_point, static=("length", "counted"))
def _locate(
    inputs: Inputs,
    positions: Array,
    wavelength: Array,
    region: Region,
    length: int,
    counted: bool,
    stop: Array | None,
) -> Found:
    geometry = positions, wavelength, region
    positions, wavelength, region = jax.tree.map(lambda x: x.astype(inputs.real_dtype), geometry)
    directions = region.directions(region.grid())
    in_front = jnp.sum(directions * region.mirror, axis=-1) >= 0
    dictionary = plane_waves(positions, directions, wavelength) * in_front
    problem, given, units, fault = scale(replace(inputs, dictionary=dictionary))
    level = jnp.maximum(given.noise, problem.least_noise)
    problem, wavelengths = replace(problem, stop=stop), jnp.atleast_1d(wavelength)
    scene = Scene(problem, level, positions, wavelengths, region, not inputs.is_noise_given)

    places = min(length + _SPARE * (1 + counted), region.points)
    refined = sequential_on_cpu(partial(search, places=places, most=length if counted else places))(
        scene
    )
    sources = follow_minimum(scene, refined.sources)
    level, least = scene.noise_with(sources), problem.least_noise
    # A learned noise cannot fall below its floor, and near it may hide weaker sources.
    at_floor = inputs.is_coarse & jnp.any(level < 1.1 * ZERO_NOISE * least)
    unresolved = at_floor if scene.learns_noise else jnp.any(2 * given.noise < least)
    expressed = units.can_express(sources.gamma, safe_divide(1, sources.gamma), level[:, None])
    status = first_fault(
        (~(jnp.isfinite(dictionary.sum()) & jnp.all(wavelength > 0)), Status.BAD_GEOMETRY),
        (fault != 0, fault),
        (region.step > region.beam / 1.5, Status.COARSE_GRID),
        (unresolved, Status.NEEDS_64_BITS),
        (sources.number > length, Status.TOO_MANY_SOURCES),
        (~refined.converged, Status.STALLED),
        (~expressed, Status.OUT_OF_RANGE),
    )
    order = jnp.argsort(-sources.gamma)[:length]
    present = sources.present[order] & ~is_invalid(status)
    angles = region.report(region.directions(sources.unknowns[order, 1:]))
    noise = user_noise(inputs, units, level[:, None])
    *values, noise = trusted_if(
        (*angles, units.user_gamma(sources.gamma[order]), noise), status == 0, status
    )
    azimuth, elevation, power = (jnp.where(present, value, jnp.nan) for value in values)
    return Found(
        azimuth,
        elevation,
        power,
        present.sum(),
        jnp.where(is_invalid(status), jnp.nan, noise),
        status,
    )
