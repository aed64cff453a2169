"""The result of a search for sources."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsbl.doa.region import Region
from jaxsbl.doa.waves import arcs_between, match, unit_vectors
from jaxsbl.estimation.implicit import trusted_if
from jaxsbl.estimation.result import describe_noise
from jaxsbl.linalg import (
    diagonal,
    equilibrated,
    invert_positive,
    is_concrete,
    is_traced,
    safe_sqrt,
)
from jaxsbl.model.status import Status, is_invalid

# A source takes over the place of an earlier one within this many beams, or these many degrees.
_GATE_BEAMS, _GATE_DEGREES = 2, (20, 45)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Found:
    """Sources, strongest first, and then NaN. With ``init`` they keep their earlier places instead.

    Attributes
    ----------
    azimuth, elevation
        In degrees. Azimuth lies in [−90, 90] for a line along y, and otherwise in [0, 360).
    power
        Of each source at one sensor, or where a ``manifold`` has a gain of 1.
    count
        The number of significant sources.
    noise
        The noise that was given, or else its mean variance over the sensors that were used.
    status
        A `jaxsbl.Status` code.
    distance
        From the origin. It is infinite unless it was searched.
    azimuth_error, elevation_error, distance_error
        Standard errors, which allow for a response that is a little wrong; 0 if not searched.
    covariance
        E[s sᴴ] of the sources' amplitudes, whose diagonal is ``power``. It is diagonal where they
        had to be taken as uncorrelated: over several bins, and when they outnumber the sensors.
    set_aside
        For each sensor, whether it was left out because it is dead, hisses or contradicts the rest.
    """

    azimuth: Array
    elevation: Array
    power: Array
    count: Array
    noise: Array
    status: Array
    distance: Any = None
    azimuth_error: Any = None
    elevation_error: Any = None
    distance_error: Any = None
    covariance: Any = None
    set_aside: Any = None

    def __setstate__(self, state: dict) -> None:
        vars(self).update(state)
        if "covariance" in state:
            return
        # Version 1 has only far sources, and records none of their errors and no sensors.
        power = np.asarray(state["power"])
        unknown = np.full_like(power, np.nan)
        vars(self).update(
            dict.fromkeys(["azimuth_error", "elevation_error", "distance_error"], unknown),
            distance=np.where(np.isnan(power), power, np.inf),
            covariance=power[..., None] * np.eye(power.shape[-1], dtype=np.complex64),
            set_aside=np.zeros((*power.shape[:-1], 0), bool),
        )

    @property
    def converged(self) -> Array:
        """Whether the inputs were valid and the search ended at a maximum of the likelihood."""
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        if not is_concrete(self.status) or is_traced(self):
            return f"Found(azimuth={self.azimuth!r}, ...)"
        if self.status.ndim:
            counts = f"{np.min(self.count)} to {np.max(self.count)} sources each"
            return (
                f"Found({np.sum(self.converged)} of {self.status.size} trials converged, {counts})"
            )
        length = np.max(np.flatnonzero(~np.isnan(self.azimuth)), initial=-1) + 1

        def listed(name: str, form: str) -> str:
            values = np.asarray(getattr(self, name))[:length]
            return f"{name}=[{', '.join(format(value, form) for value in values)}]"

        has_distance = self.distance is not None and np.isfinite(self.distance).any()
        set_aside = np.flatnonzero(self.set_aside).tolist()
        parts = [
            Status(int(self.status)).name.lower(),
            f"count={self.count}",
            listed("azimuth", "z.2f"),
            listed("elevation", "z.2f"),
            *([listed("distance", ".4g")] if has_distance else []),
            listed("power", ".4g"),
            describe_noise(self.noise),
            *([f"set aside {set_aside}"] if set_aside else []),
        ]
        return f"Found({', '.join(parts)})"


class Sources(NamedTuple):
    """What a search gives, in the units of its scene, with a place for each possible source."""

    coordinates: Array
    present: Array
    covariance: Array
    information: Array
    """Fisher's, on the flattened coordinates."""
    noise: Array
    """For each bin."""
    set_aside: Array
    converged: Array
    is_crowded: Array
    """Whether there are signs of more sources than the method that was used can find."""

    @property
    def power(self) -> Array:
        return diagonal(self.covariance) * self.present


def report(
    sources: Sources, region: Region, length: int, earlier: Array | None, status: Array
) -> Found:
    """The ``length`` strongest sources. ``earlier`` has the azimuths and elevations to follow."""
    place, errors = region.report(sources.coordinates), _standard_errors(sources, region)
    places = len(sources.present)
    order = jnp.argsort(jnp.where(sources.present, -sources.power, 1))[:length]
    # A result that is longer than the search's places ends in one that is past them, and empty.
    order = jnp.pad(order, (0, length - len(order)), constant_values=places)
    present = jnp.append(sources.present, False)
    if earlier is not None:
        directions = unit_vectors(place[0][order], place[1][order])
        order = order[_follow(directions, present[order], earlier, region)]
    present = present[order] & ~is_invalid(status)
    trusted = partial(trusted_if, trusted=status == 0, status=status)

    def listed(values: Array) -> Array:
        # Each field is guarded apart, so that the derivatives of those not used are never compiled.
        return jnp.where(present, trusted(values[..., order]), jnp.nan)

    azimuth, elevation, distance = listed(jnp.stack(place))
    azimuth_error, elevation_error, distance_error = listed(errors)
    covariance = sources.covariance[order]
    covariance = jax.lax.complex(*listed(jnp.stack([covariance.real, covariance.imag])))
    return Found(
        azimuth=azimuth,
        elevation=elevation,
        power=listed(sources.power),
        count=present.sum(),
        noise=jnp.where(is_invalid(status), jnp.nan, trusted(sources.noise)),
        status=status,
        distance=distance,
        azimuth_error=azimuth_error,
        elevation_error=elevation_error,
        distance_error=distance_error,
        covariance=jnp.where(present[:, None], covariance, jnp.nan),
        set_aside=sources.set_aside,
    )


def _standard_errors(sources: Sources, region: Region) -> Array:
    """Of the azimuth, the elevation and the distance, from the inverse of the information."""
    places, axes = sources.coordinates.shape
    matrix, scale = equilibrated(sources.information)
    covariance = invert_positive(matrix) * scale * scale.T
    own = jnp.diagonal(covariance.reshape(places, axes, places, axes), 0, 0, 2)
    slopes = jax.vmap(jax.jacfwd(lambda x: jnp.stack(region.report(x))), out_axes=-1)
    jacobian = slopes(sources.coordinates)
    return safe_sqrt(jnp.sum(jacobian[:, :, None] * own * jacobian[:, None], axis=(1, 2)))


def _follow(directions: Array, present: Array, earlier: Array, region: Region) -> Array:
    """For each place, the source that is to have it. A new source takes the first empty one."""
    was_present = ~jnp.isnan(earlier[0])
    arcs = jnp.degrees(arcs_between(unit_vectors(*jnp.nan_to_num(earlier)), directions))
    gate = jnp.clip(_GATE_BEAMS * region.beam, *_GATE_DEGREES)
    # An empty place costs a source as much as one at the gate. Strong sources prefer early places.
    ranks = jnp.arange(len(present)) / len(present)
    vacancy = 1 + 1e-2 * ranks[:, None] * (1 - ranks)
    squares = (arcs / gate) ** 2
    return match(present * jnp.where(was_present[:, None], 2 * squares / (1 + squares), vacancy))
