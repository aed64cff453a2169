"""Simulated scenes, the best accuracy that they allow, and the error of an estimate."""

from functools import partial
from numbers import Integral
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.doa.waves import (
    check_directions,
    check_positions,
    phase_rounding,
    plane_waves,
    unit_vectors,
)
from jaxsbl.linalg import (
    adjoint,
    diagonal,
    gram,
    identity_like,
    inner,
    invert_positive,
    matmul,
    pseudo_inverse,
    safe_sqrt,
    times_adjoint,
)
from jaxsbl.model.arrays import as_real
from jaxsbl.model.precision import picks_precision, retry_in_double
from jaxsbl.model.status import Status, checked, first_fault, rounding_status


class _Scene(NamedTuple):
    positions: Array
    azimuth: Array
    elevation: Array
    power: Array
    wavelength: Array
    correlation: Array
    snr: Array

    @property
    def noise(self) -> Array:
        return self.power.sum() * 10 ** (-self.snr / 10)

    @property
    def source_root(self) -> Array:
        """A root of the sources' covariance: one waveform of their own each, and one shared."""
        own = safe_sqrt(1 - self.correlation) * jnp.eye(len(self.power), dtype=self.power.dtype)
        shared = safe_sqrt(self.correlation) * jnp.ones_like(self.power)
        return safe_sqrt(self.power)[:, None] * jnp.column_stack([own, shared])

    @property
    def status(self) -> Array:
        placed = jnp.isfinite(self.response().sum()) & (self.wavelength > 0)
        valid = jnp.all(self.power >= 0) & (self.correlation >= 0) & (self.correlation <= 1)
        valid &= jnp.isfinite(self.noise)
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
        Between each two sources, in [0, 1].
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

    The arguments are `simulate`'s. The sources' covariance and the noise count as unknown, so there
    must be fewer sources than sensors. So do the elevations, if given; otherwise they are known to
    be 0, as they must be for a line array.
    """
    # Close sources cancel many digits, and double precision costs nothing at this size.
    retry_in_double()
    level = 0.0 if elevation is None else elevation
    scene = _check_scene(positions, azimuth, level, power, wavelength, correlation, snr)
    if len(scene.azimuth) >= len(scene.positions):
        raise ValueError(
            f"the bound needs fewer sources than sensors, not {len(scene.azimuth)} on "
            f"{len(scene.positions)}"
        )
    return _cramer_rao(scene, as_real("snapshots", snapshots), angles=1 + (elevation is not None))


@partial(checked, static="angles")
def _cramer_rao(scene: _Scene, snapshots: Array, angles: int) -> tuple[Array, Array]:
    """The closed form of Stoica and Nehorai (1990), for arcs along and up from the horizon."""
    response = scene.response()
    along = unit_vectors(scene.azimuth + 90, 0 * scene.elevation)
    up = unit_vectors(scene.azimuth, scene.elevation + 90)
    leads = matmul(scene.positions, jnp.concatenate([along, up][:angles]).T)
    slopes = 2j * jnp.pi * leads / scene.wavelength * jnp.tile(response, angles)
    inverse = pseudo_inverse(gram(adjoint(response)))
    slopes -= matmul(response, matmul(inverse, matmul(adjoint(response), slopes)))

    root = scene.source_root.astype(response.dtype)
    signal = matmul(response, root)
    # P Aᴴ Σ⁻¹ A P, by the inversion lemma, which leaves only a small matrix to invert.
    reach = gram(adjoint(signal))
    passed = identity_like(reach) - scene.noise * invert_positive(
        reach + scene.noise * identity_like(reach)
    )
    weights = jnp.tile(matmul(root, times_adjoint(passed, root)), (angles, angles))
    fisher = 2 * snapshots / scene.noise * inner(gram(adjoint(slopes)), weights)
    variances = diagonal(invert_positive(fisher)).reshape(angles, -1).sum(axis=0)
    status = first_fault((~(snapshots > 0), Status.BAD_SCENE), (True, scene.status))
    return jnp.degrees(jnp.sqrt(jnp.where(jnp.isnan(variances), jnp.inf, variances))), status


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
    apart, together = (
        safe_sqrt(jnp.sum((truth[:, None] + sign * found) ** 2, -1)) for sign in (-1, 1)
    )
    arcs = 2 * jnp.arctan2(apart, together)
    # A constant price for a missing estimate, above that of any arc, cannot bend the matching.
    prices = jnp.where(known, arcs**2, 10.0)
    rows, columns = optax.assignment.hungarian_algorithm(
        jax.lax.stop_gradient(jnp.nan_to_num(prices))
    )
    errors = jnp.where(known[columns], jnp.degrees(arcs[rows, columns]), jnp.nan)
    return jnp.zeros_like(errors).at[rows].set(errors)


def _check_scene(
    positions: ArrayLike,
    azimuth: ArrayLike,
    elevation: ArrayLike,
    power: ArrayLike,
    *rest: ArrayLike,
) -> _Scene:
    numbers = []
    for name, value in zip(("wavelength", "correlation", "snr"), rest, strict=True):
        numbers.append(as_real(name, value))
        if numbers[-1].shape:
            raise ValueError(f"{name} must be one number, not of shape {numbers[-1].shape}")
    return _Scene(
        check_positions(positions), *check_directions(azimuth, elevation, power), *numbers
    )
