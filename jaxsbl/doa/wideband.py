"""From a recording to directions."""

import math
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsbl.doa.found import Found
from jaxsbl.doa.manifold import Manifold
from jaxsbl.doa.region import Limits, search_region
from jaxsbl.doa.search import check_data, check_geometry, check_spread, search
from jaxsbl.doa.spectra import bin_coherences, blur_of
from jaxsbl.linalg import is_traced
from jaxsbl.model.arrays import as_given
from jaxsbl.model.masks import keep, unmasked_along
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.status import report_if_direct

# A frame gives about this many bins in the band, and lasts this many crossings of the array.
_BINS, _CROSSINGS = 48, 16


@picks_precision
def locate_wideband(
    signal: ArrayLike,
    sample_rate: float,
    positions: ArrayLike,
    *,
    band: tuple[float, float],
    carrier: float = 0.0,
    speed: ArrayLike = 343.0,
    sources: int | None = None,
    azimuth: Limits = None,
    elevation: Limits = None,
    distance: tuple[float, float] | None = None,
    init: Found | None = None,
    max_sources: int | None = None,
    grid: int | None = None,
    frame: int | None = None,
) -> Found:
    """`locate` on a recording, for sources that each have their own spectrum, in a room or not.

    Each channel is scaled to unit power in each frequency bin. So ``power`` is a source's mean
    share of a bin's power, and ``noise`` the share of each bin's noise and reverberation.

    Parameters
    ----------
    signal
        Real or complex samples, of shape (sensors, samples). They are read in pieces, and so may be
        memory-mapped. In a masked array, a sensor that is masked throughout is left out, and so is
        every frame that holds another masked sample.
    sample_rate, band
        In Hz. The band (low, high) should be one that the sources fill.
    carrier
        For baseband samples, the frequency in Hz that was mixed down to 0. The band is relative to
        it, and for complex samples may be negative.
    speed
        Of the waves, in the unit of ``positions`` a second.
    frame
        Samples in a frame of the short-time Fourier transform. By default, enough for about 48 bins
        in the band and for 16 crossings of the array.
    """
    positions, speed = check_geometry(positions, "speed", speed, distance is not None)
    samples = signal if isinstance(signal, np.memmap) else as_given("signal", signal)
    if samples.ndim != 2 or len(samples) != len(positions):
        raise ValueError(f"signal must have shape ({len(positions)}, samples), not {samples.shape}")
    measured = unmasked_along(samples, 0)
    check_spread(used := keep(positions, measured, 0))
    numbers = isinstance(sample_rate, Real) and isinstance(carrier, Real) and not np.ndim(speed)
    if not numbers or not 0 <= carrier < math.inf or np.shape(band) != (2,):
        raise ValueError(
            "sample_rate, speed and carrier must be numbers that are not negative, and band a pair"
        )
    lowest = max(-sample_rate / 2, -carrier) if np.iscomplexobj(samples) and carrier else 0
    if not lowest <= band[0] < band[1] <= sample_rate / 2:
        raise ValueError(
            f"band must ascend within [{lowest:g}, {sample_rate / 2:g}] Hz"
            f"{' of the carrier' if carrier else ''}, not {band!r}"
        )

    if frame is None:
        frame = min(_usual_frame(sample_rate, band, used, speed), samples.shape[1] // 4)
    if not isinstance(frame, Integral) or not 4 <= int(frame) <= samples.shape[1]:
        raise ValueError(f"frames of {frame!r} do not fit a signal of shape {samples.shape}")
    offsets = np.fft.fftfreq(int(frame), 1 / sample_rate)
    is_inside = (band[0] <= offsets) & (offsets <= band[1]) & (2 * np.abs(offsets) < sample_rate)
    (bins,) = np.nonzero(is_inside & (offsets != 0) & (carrier + offsets > 0))
    if not len(bins):
        raise ValueError(f"frames of {frame} samples have no frequency in the band {band!r}")
    bins = bins[np.argsort(offsets[bins])]

    wavelengths = speed / (carrier + offsets[bins])
    region = search_region(used, wavelengths, azimuth, elevation, grid, distance)
    measured = np.ones(len(samples), bool) if measured is None else measured
    coherence, status = bin_coherences(samples, measured, int(frame), bins)
    inputs = replace(check_data(coherence, None, positions, wavelengths), measured=measured)
    array, blur = (
        Manifold(positions, wavelengths, region),
        blur_of(used * sample_rate / speed / frame),
    )
    found = search(inputs, array, sources, max_sources, init, blur)
    if is_traced(status):
        found = replace(found, status=jnp.maximum(found.status, status))
    report_if_direct(found, found.status, "the search", stacklevel=4)
    return found


def _usual_frame(sample_rate: float, band: tuple[float, float], positions: Any, speed: Any) -> int:
    wanted = _BINS * sample_rate / (band[1] - band[0])
    if not is_traced((positions, speed)):
        crossing = np.linalg.norm(np.ptp(positions, axis=0)) / speed * sample_rate
        wanted = max(wanted, _CROSSINGS * crossing)
    return 2 ** math.ceil(math.log2(wanted))
