"""An array's response as a function of the coordinates that a search moves in."""

from collections.abc import Callable
from dataclasses import field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.doa.region import Region
from jaxsbl.doa.waves import plane_waves, spherical_waves
from jaxsbl.model.capturing import Captured, capture
from jaxsbl.model.parts import STATIC, pytree
from jaxsbl.model.problem import Problem
from jaxsbl.model.whitening import whiten


@pytree
class Manifold:
    """Plane or spherical waves at sensors in free space, or else the user's own response."""

    positions: Array
    wavelengths: Array
    """Of shape (bins,)."""
    region: Region
    function: Captured | None = None

    def response(self, coordinates: Array) -> Array:
        """Of shape (bins, sensors, sources), for coordinates of shape (sources, dimensions)."""
        if self.function is not None:
            place = self.region.report(coordinates)[: 2 + self.region.has_range]
            values = jax.vmap(self.function, out_axes=-1)(*place)
            shape = len(self.wavelengths), len(self.positions), len(coordinates)
            return values.reshape(shape).astype(jnp.result_type(coordinates, 1j))
        directions = self.region.directions(coordinates)
        if self.region.has_range:
            nearness = self.region.nearness(coordinates)
            return spherical_waves(self.positions, directions, nearness, self.wavelengths)
        return plane_waves(self.positions, directions, self.wavelengths)

    def with_slopes(self, coordinates: Array) -> Array:
        """The response, and then its derivative in each coordinate, along a new last axis."""

        def along(unit: Array) -> tuple[Array, Array]:
            tangent = jnp.broadcast_to(unit, coordinates.shape)
            return jax.jvp(self.response, (coordinates,), (tangent,))

        units = jnp.eye(coordinates.shape[1], dtype=coordinates.dtype)
        response, slopes = jax.vmap(along, out_axes=(None, -1))(units)
        return jnp.concatenate([response[..., None], slopes], axis=-1)


def check_manifold(
    function: Callable, region: Region, shape: tuple[int, ...], dtype: np.dtype
) -> Captured:
    """The user's function as it is now, after checking that it gives a response of this shape."""
    if not callable(function):
        raise ValueError(f"manifold must be a function of azimuth and elevation, not {function!r}")
    place = [jax.ShapeDtypeStruct((), dtype)] * (2 + region.has_range)
    captured, response = capture(function, *place)
    # `steering` gives a column for one direction.
    if (found := getattr(response, "shape", response)) not in (shape, (*shape, 1)):
        raise ValueError(
            f"manifold must give an array of shape {shape} for one direction, not {found}"
        )
    return captured


@pytree
class Scene:
    """An array and its data, scaled and whitened by any given noise."""

    problem: Problem
    """Over the grid."""
    manifold: Manifold
    least_noise: Array
    """In each bin: the noise if it is given, and otherwise the least that can be resolved."""
    expected: Array
    """The number of sources that the user gave, or 0."""
    learns_noise: bool = field(metadata=STATIC)
    samples: Array | None = None
    """The user's snapshots of a single bin, if there are enough to tell impulses from the rest."""
    source_unit: ArrayLike = 1.0
    """`Units.source`."""
    diffuse: Array | None = None
    """A root of the covariance of a diffuse field in each bin, if the noise may include one."""
    blur: ArrayLike = 0.0
    """The share of a source's power that the width of a bin may put outside its response."""

    @property
    def region(self) -> Region:
        return self.manifold.region

    @property
    def whitener(self) -> Array:
        """That which takes a response to the units of the data."""
        return jnp.asarray(self.problem.dictionary.whitener)

    def snapshots(self, every: int = 1) -> Array:
        """The samples, in the units of the data."""
        assert self.samples is not None
        samples = self.samples[:, ::every]
        # An invalid trial's NaN would reach the gradient of a whole batch.
        samples = jnp.where(jnp.isfinite(samples), samples, 0)
        return whiten(self.whitener, samples[None] / self.source_unit)[0]
