"""Arrays that span several devices."""

import jax
from jax import Array, lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def shard_automatically(array: Array) -> Array:
    """The array where it is, with XLA left to place whatever is computed from it."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes:
        return array
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return lax.with_sharding_constraint(array, NamedSharding(mesh, sharding.spec))


def is_sharded(array: Array) -> bool:
    """Whether XLA may have split the array, so that slicing it in a loop would gather it."""
    mesh = jax.typeof(array).sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def replicated(array: Array, beside: Array) -> Array:
    """The whole array on each device that holds a part of ``beside``."""
    if not is_sharded(beside):
        return array
    mesh = jax.typeof(beside).sharding.mesh
    return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
