"""Simulated scenes, the best accuracy that they allow, and the error of an estimate."""

from functools import partial
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.doa.uncorrelated import derivatives
from jaxsbl.doa.waves import (
    arcs_between,
    check_directions,
    check_positions,
    match,
    phase_rounding,
    plane_waves,
    unit_vectors,
)
from jaxsbl.linalg import (
    abs2,
    adjoint,
    cholesky_whitener,
    correlation_spectrum,
    diagonal,
    epsilon,
    follow_root,
    follow_whitener,
    gram,
    identity_like,
    inner,
    invert_positive,
    matmul,
    pseudo_inverse,
    safe_sqrt,
    times_adjoint,
)
from jaxsbl.model.arrays import as_array, as_real, cast_to, working_dtype
from jaxsbl.model.precision import picks_precision, retry_in_double
from jaxsbl.model.status import Status, checked, first_fault, rounding_status
from jaxsbl.model.whitening import is_covariance


class _Scene(NamedTuple):
    positions: Array
    azimuth: Array
    elevation: Array
    power: Array
    wavelength: Array
    correlation: Array
    """One number, or a matrix."""
    snr: Array

    @property
    def noise(self) -> Array:
        return abs2(self.source_root).sum() * 10 ** (-self.snr / 10)

    @property
    def source_root(self) -> Array:
        """A root of the sources' covariance."""
        if self.correlation.ndim:
            root = follow_root(correlation_spectrum(self.correlation).root(), self.correlation)
        else:
            # Each source has a waveform of its own, and all share one more.
            own = safe_sqrt(1 - self.correlation) * identity_like(self.power[:, None])
            root = jnp.column_stack([own, safe_sqrt(self.correlation) * jnp.ones_like(self.power)])
        return safe_sqrt(self.power)[:, None] * root

    @property
    def status(self) -> Array:
        placed = jnp.isfinite(self.response().sum()) & (self.wavelength > 0)
        if self.correlation.ndim:
            valid = is_covariance(self.correlation, correlation_spectrum(self.correlation))
        else:
            valid = (self.correlation >= 0) & (self.correlation <= 1)
        valid &= jnp.all(self.power >= 0) & jnp.isfinite(self.noise)
        rounding = rounding_status(phase_rounding(self.positions, self.wavelength))
        return first_fault(
            (~placed, Status.BAD_GEOMETRY), (~valid, Status.BAD_SCENE), (True, rounding)
        )

    def response(self) -> Array:
        units = unit_vectors(self.azimuth, self.elevation)
        return plane_waves(self.positions, units, self.wavelength)


@picks_precision
def simulate(
    key: Array,
    positions: ArrayLike,
    azimuth: ArrayLike,
    elevation: ArrayLike = 0.0,
    *,
    wavelength: ArrayLike = 1.0,
    power: ArrayLike = 1.0,
    correlation: ArrayLike = 0.0,
    snr: ArrayLike = 10.0,
    snapshots: int = 200,
) -> Array:
    """Snapshots, of shape (sensors, snapshots), of complex Gaussian sources in white noise.

    Parameters
    ----------
    key
        From ``jax.random.key``.
    positions, azimuth, elevation, wavelength
        As for `steering`, with one wavelength.
    power
        Of each source, or of all.
    correlation
        Between each two sources, in [0, 1]. A complex matrix of shape (sources, sources) is their
        covariance E[s sᴴ] where ``power`` is 1, and ``power`` scales each source.
    snr
        The summed power of the sources over the noise's variance at one sensor, in dB.
    """
    scene = _check_scene(positions, azimuth, elevation, power, wavelength, correlation, snr)
    if not isinstance(snapshots, Integral) or snapshots < 1:
        raise ValueError(f"snapshots must be a positive integer, not {snapshots!r}")
    return _simulate(key, scene, snapshots=snapshots)


@partial(checked, static="snapshots")
def _simulate(key: Array, scene: _Scene, snapshots: int) -> tuple[Array, Array]:
    signal = matmul(scene.response(), scene.source_root)
    sensors, waveforms = signal.shape
    draws = jax.random.normal(key, (sensors + waveforms, snapshots), signal.dtype)
    return matmul(signal, draws[sensors:]) + jnp.sqrt(scene.noise) * draws[:sensors], scene.status


@picks_precision
def cramer_rao(
    positions: ArrayLike,
    azimuth: ArrayLike,
    elevation: ArrayLike | None = None,
    *,
    wavelength: ArrayLike = 1.0,
    power: ArrayLike = 1.0,
    correlation: ArrayLike = 0.0,
    snr: ArrayLike = 10.0,
    snapshots: ArrayLike = 200,
) -> Array:
    """The stochastic Cramér-Rao bound on each source's RMS `angular_error`, in degrees.

    The arguments are `simulate`'s. The sources' covariance and the noise count as unknown. So do
    the elevations, if given; otherwise they are known to be 0, as they must be for a line array.

    With at least as many sources as sensors, only their powers count as unknown, and their
    correlation as known. The bound is infinite if the array cannot identify so many.
    """
    # Close sources cancel many digits, and double precision costs nothing at this size.
    retry_in_double()
    level = 0.0 if elevation is None else elevation
    scene = _check_scene(positions, azimuth, level, power, wavelength, correlation, snr)
    return _cramer_rao(scene, as_real("snapshots", snapshots), angles=1 + (elevation is not None))


@partial(checked, static="angles")
def _cramer_rao(scene: _Scene, snapshots: Array, angles: int) -> tuple[Array, Array]:
    """For arcs along and up from the horizon."""
    response = scene.response()
    along = unit_vectors(scene.azimuth + 90, 0 * scene.elevation)
    up = unit_vectors(scene.azimuth, scene.elevation + 90)
    leads = matmul(scene.positions, jnp.concatenate([along, up][:angles]).T)
    slopes = 2j * jnp.pi * leads / scene.wavelength * jnp.tile(response, angles)
    sensors, sources = response.shape
    bound = _with_any_covariance if sources < sensors else _with_known_correlation
    variances = bound(scene, response, slopes).reshape(angles, -1).sum(axis=0) / snapshots
    status = first_fault((~(snapshots > 0), Status.BAD_SCENE), (True, scene.status))
    return jnp.degrees(jnp.sqrt(jnp.where(jnp.isnan(variances), jnp.inf, variances))), status


def _with_any_covariance(scene: _Scene, response: Array, slopes: Array) -> Array:
    """The variances from one snapshot, in the closed form of Stoica and Nehorai (1990)."""
    inverse = pseudo_inverse(gram(adjoint(response)))
    slopes -= matmul(response, matmul(inverse, matmul(adjoint(response), slopes)))
    root, angles = scene.source_root.astype(response.dtype), slopes.shape[1] // response.shape[1]
    # P Aᴴ Σ⁻¹ A P, by the inversion lemma, which leaves only a small matrix to invert.
    reach = gram(adjoint(matmul(response, root)))
    noise = scene.noise * identity_like(reach)
    passed = identity_like(reach) - scene.noise * invert_positive(reach + noise)
    weights = jnp.tile(matmul(root, times_adjoint(passed, root)), (angles, angles))
    return diagonal(invert_positive(2 / scene.noise * inner(gram(adjoint(slopes)), weights)))


def _with_known_correlation(scene: _Scene, response: Array, slopes: Array) -> Array:
    """The variances from one snapshot, from the information on the angles, powers and noise."""
    root, places = scene.source_root.astype(response.dtype), response.shape[1]
    signal = matmul(response, root)
    covariance = gram(signal) + scene.noise * identity_like(signal)
    whitener = follow_whitener(cholesky_whitener(covariance), covariance).matrix
    columns = response, slopes, times_adjoint(signal, root)
    atoms, slopes, partners = (matmul(whitener, x)[None] for x in columns)
    # `derivatives` lists each source's angles together.
    by_source = np.arange(slopes.shape[-1]).reshape(-1, places).T.ravel()
    noise = scene.noise * gram(whitener)[None]
    information = derivatives(atoms, partners, slopes[..., by_source], [noise], noise)[1][0]
    variances = diagonal(invert_positive(information))
    is_identified = jnp.all(variances * diagonal(information) * epsilon(variances) < 1e-3)
    return jnp.where(is_identified, variances[places + 1 :][by_source.argsort()], jnp.inf)


def angular_error(
    azimuth: ArrayLike,
    true_azimuth: ArrayLike,
    elevation: ArrayLike = 0.0,
    true_elevation: ArrayLike = 0.0,
) -> Array:
    """The angle from each true direction to the estimate matched to it, in degrees.

    The matching is one to one, with the least sum of squares. Estimates of NaN are ignored, and a
    source left without an estimate has an error of NaN.

    Examples
    --------
    >>> from jaxsbl import doa
    >>> doa.angular_error([30.5, 359.0], [1.0, 30.0]).round(2).tolist()
    [2.0, 0.5]
    """
    found = check_directions(azimuth, elevation, 0.0)[:2]
    return _angular_error(*found, *check_directions(true_azimuth, true_elevation, 0.0)[:2])


@jax.jit
def _angular_error(*angles: Array) -> Array:
    found, truth = unit_vectors(*angles[:2]), unit_vectors(*angles[2:])
    found = jnp.pad(found, ((0, max(0, len(truth) - len(found))), (0, 0)), constant_values=jnp.nan)
    known = ~jnp.isnan(found).any(axis=-1)
    found = jnp.where(known[:, None], found, 0)
    arcs = arcs_between(truth, found)
    # A constant price for a missing estimate, above that of any arc, cannot bend the matching.
    columns = match(jnp.where(known, arcs**2, 10.0))
    return jnp.where(known[columns], jnp.degrees(arcs[np.arange(len(truth)), columns]), jnp.nan)


def _check_scene(
    positions: ArrayLike,
    azimuth: ArrayLike,
    elevation: ArrayLike,
    power: ArrayLike,
    wavelength: ArrayLike,
    correlation: ArrayLike,
    snr: ArrayLike,
) -> _Scene:
    directions = check_directions(azimuth, elevation, power)
    wavelength, snr = as_real("wavelength", wavelength), as_real("snr", snr)
    for name, number in ("wavelength", wavelength), ("snr", snr):
        if number.shape:
            raise ValueError(f"{name} must be one number, not of shape {number.shape}")
    matrix, square = as_array("correlation", correlation), 2 * directions[0].shape
    if matrix.shape not in ((), square):
        raise ValueError(
            f"correlation must be one number or have shape {square}, not {matrix.shape}"
        )
    matrix = (
        cast_to(matrix, working_dtype(matrix)) if matrix.ndim else as_real("correlation", matrix)
    )
    azimuth, elevation, power = directions
    return _Scene(check_positions(positions), azimuth, elevation, power, wavelength, matrix, snr)
