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
from jax.scipy.signal import stft
from jax.typing import ArrayLike

from jaxsbl.doa.refinement import Scene, follow_minimum
from jaxsbl.doa.region import Limits, Region, search_region, warn_if_ambiguous
from jaxsbl.doa.search import search
from jaxsbl.doa.waves import check_positions, plane_waves
from jaxsbl.estimation.implicit import trusted_if
from jaxsbl.linalg import (
    diagonal,
    entry_point,
    gram,
    identity_like,
    is_traced,
    safe_divide,
    sequential_on_cpu,
)
from jaxsbl.model.inputs import Covariance, Data, as_array, as_real, check_inputs
from jaxsbl.model.scaling import scale
from jaxsbl.model.status import Status, first_fault, is_invalid, report_if_direct

# Places beyond the most sources that may be reported, for the search to move through.
_SPARE = 2
# A wideband search takes about this many bins, and loads each by this share of its power: a bin
# holds a range of frequencies, and no bin should outweigh the rest by being nearly free of noise.
_BINS, _LOADING = 48, 0.01


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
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
    geometry = _check_geometry(positions, "wavelength", wavelength)
    region = search_region(*geometry, azimuth, elevation, grid)
    return _run(data, noise, *geometry, region, sources, max_sources)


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
        Real samples, of shape (sensors, samples).
    sample_rate, band
        In Hz. The band (low, high) should be one that the sources fill.
    speed
        Of the waves, in the unit of ``positions`` a second.
    frame
        Samples in a frame of the short-time Fourier transform. By default, enough for about 48 bins
        in the band and for 16 crossings of the array.
    """
    positions, speed = _check_geometry(positions, "speed", speed)
    samples = as_real("signal", signal)
    if samples.ndim != 2 or len(samples) != len(positions):
        raise ValueError(f"signal must have shape ({len(positions)}, samples), not {samples.shape}")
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
    covariance = _bin_covariances(samples, int(frame), int(bins[0]), len(bins))
    return _run(covariance, None, positions, wavelengths, region, sources, max_sources)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _bin_covariances(samples: Array, frame: int, first: int, bins: int) -> Covariance:
    samples = samples - samples.mean(axis=1, keepdims=True)
    samples = safe_divide(samples, jnp.abs(samples).max())
    spectra = stft(samples, nperseg=frame, boundary=None, padded=False)[2]
    matrices = gram(spectra[:, first : first + bins].swapaxes(0, 1))
    matrices = safe_divide(matrices, diagonal(matrices).mean(axis=-1)[:, None, None])
    matrices += _LOADING * diagonal(matrices).mean(axis=-1)[:, None, None] * identity_like(matrices)
    # Frames overlap by half, and the window makes neighbouring bins depend on each other.
    return Covariance(matrices, max(1, spectra.shape[-1] / 2))


def _check_geometry(positions: ArrayLike, name: str, length: ArrayLike) -> tuple[Any, Any]:
    """Positions and a wavelength or speed, in NumPy unless they are traced."""
    with jax.ensure_compile_time_eval():
        arrays = check_positions(positions), as_real(name, length)
    where, size = (x if is_traced(x) else np.asarray(x) for x in arrays)
    if size.ndim > 1 or (isinstance(size, np.ndarray) and not np.all((size > 0) & (size < np.inf))):
        raise ValueError(f"{name} must be a positive number, or one for each bin, not {length!r}")
    if isinstance(where, np.ndarray) and not 0 < np.ptp(where, axis=0).sum() < np.inf:
        raise ValueError("positions must be finite, and not all the same")
    return where, size


def _run(
    data: Data,
    noise: ArrayLike | None,
    positions: Any,
    wavelength: Any,
    region: Region,
    sources: int | None,
    max_sources: int | None,
) -> Found:
    sensors = len(positions)
    for name, count in ("sources", sources), ("max_sources", max_sources):
        if count is not None and not (
            isinstance(count, Integral) and 0 < count <= region.points - _SPARE
        ):
            raise ValueError(
                f"{name} must be a positive integer below the grid's size, not {count!r}"
            )
    length = sources or max_sources or min(math.comb(sensors, 2), max(12, sensors // 2))
    if not isinstance(data, Covariance):
        data = as_array("data", data)
    noise = None if noise is None else as_array("noise", noise)
    warn_if_ambiguous(region, positions, wavelength)
    found = _locate(data, noise, positions, wavelength, region, int(length), sources is not None)
    report_if_direct(found, found.status, "the search", stacklevel=4)
    return found


@partial(entry_point, static=("length", "counted"))
def _locate(
    data: Data,
    noise: Array | None,
    positions: Array,
    wavelength: Array,
    region: Region,
    length: int,
    counted: bool,
) -> Found:
    # Phases keep more digits about the array's own centre, and the evidence is the same.
    real = jnp.finfo(jnp.result_type(*jax.tree.leaves(data), float, jnp.float32)).dtype
    geometry = positions - positions.mean(axis=0), wavelength, region
    positions, wavelength, region = jax.tree.map(lambda x: x.astype(real), geometry)
    directions = region.directions(region.grid())
    in_front = jnp.sum(directions * region.mirror, axis=-1) >= 0
    dictionary = plane_waves(positions, directions, wavelength) * in_front
    inputs = check_inputs(dictionary, data, noise, None)
    problem, given, units, fault = scale(inputs)
    level = jnp.maximum(given.noise, problem.least_noise)
    problem = replace(problem, learn_noise=noise is None)
    scene = Scene(problem, level, positions, jnp.atleast_1d(wavelength), region)

    places = min(length + _SPARE * (1 + counted), region.points)
    refined = sequential_on_cpu(partial(search, places=places, most=length if counted else places))(
        scene
    )
    sources = follow_minimum(scene, refined.sources)
    status = first_fault(
        (~(jnp.isfinite(dictionary.sum()) & jnp.all(wavelength > 0)), Status.BAD_GEOMETRY),
        (fault != 0, fault),
        (region.step > region.beam / 1.5, Status.COARSE_GRID),
        (sources.number > length, Status.TOO_MANY_SOURCES),
        (~refined.converged, Status.STALLED),
    )
    order = jnp.argsort(-sources.gamma)[:length]
    present = sources.present[order] & ~is_invalid(status)
    angles = region.report(region.directions(sources.unknowns[order, 1:]))
    noise = inputs.drop_bins(units.user_noise(scene.noise_with(sources)))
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
