"""From narrowband snapshots to directions."""

from collections.abc import Callable

from jax.typing import ArrayLike

from jaxsbl.doa.found import Found
from jaxsbl.doa.manifold import Manifold, check_manifold
from jaxsbl.doa.region import Limits, search_region
from jaxsbl.doa.search import check_data, check_geometry, check_spread, search
from jaxsbl.model.inputs import Data
from jaxsbl.model.masks import keep
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.status import report_if_direct

# Version 1 of a pickled `Found` names this module.
__all__ = ["Found", "locate"]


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
    distance: tuple[float, float] | None = None,
    manifold: Callable[..., ArrayLike] | None = None,
    init: Found | None = None,
    max_sources: int | None = None,
    grid: int | None = None,
) -> Found:
    """Count the sources, and find their directions off the grid.

    Parameters
    ----------
    data, noise
        As for `jaxsbl.fit`, with a leading bins axis if ``wavelength`` has one.
    positions, wavelength
        As for `steering`.
    sources
        The number of sources, if known. It takes less evidence to reach that number than any other,
        but a source that the data does not support is still NaN.
    azimuth, elevation
        A range (low, high) to search, or a known angle, in degrees. By default the search covers
        what the array can tell apart: half a circle for a line, a hemisphere for a plane, and
        otherwise the sphere.
    distance
        A range (low, high) of distances from the origin to search too. ``high`` may be infinite.
    manifold
        The array's response, in place of `steering`'s: a JAX function of one azimuth, one elevation
        and, if that is searched, one distance. It gives an array of shape (sensors,), with a
        leading bins axis if ``wavelength`` has one. ``positions`` then only choose the grid.
    init
        The result for an earlier block of data. Each source then has the place of the nearest
        earlier one, the place of a source that has gone is NaN, and a new one takes a free place.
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
    positions, wavelength = check_geometry(
        positions, "wavelength", wavelength, distance is not None
    )
    inputs = check_data(data, noise, positions, wavelength)
    measured = keep(positions, inputs.measured, 0)
    check_spread(measured)
    region = search_region(measured, wavelength, azimuth, elevation, grid, distance)
    function = None
    if manifold is not None:
        function = check_manifold(manifold, region, inputs.dictionary.shape[:-1], inputs.real_dtype)
    array = Manifold(positions, wavelength.reshape(-1), region, function)
    found = search(inputs, array, sources, max_sources, init)
    report_if_direct(found, found.status, "the search", stacklevel=4)
    return found
