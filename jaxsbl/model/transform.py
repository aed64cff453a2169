"""An `Operator` or a sparse matrix, checked, and made dense if it is small."""

from dataclasses import field, replace
from enum import IntEnum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.sparse import issparse

from jaxsbl.linalg import inner
from jaxsbl.model.arrays import as_array, as_given, is_complex, is_sparse, working_dtype
from jaxsbl.model.operator import Operator
from jaxsbl.model.parts import STATIC, pytree
from jaxsbl.model.status import Status, checked, first_fault
from jaxsbl.model.unequal import Layout

# A dictionary is small if it has no more entries than the first number, and its Gram matrix takes
# no more products than the second. The dense fit is exact, and then takes a few seconds at most.
_MOST_ENTRIES, _MOST_PRODUCTS = 2**23, 2**30
# The relative error that rounding inside a linear function can explain.
_ROUNDING = 2e-3


@pytree
class Transform:
    """A matrix that is known by its products. Vectors are rows, so that each is contiguous."""

    function: Any
    """A pytree that can be called on one vector."""
    shape: tuple[int, int] = field(metadata=STATIC)
    dtype: np.dtype = field(metadata=STATIC)
    domain: np.dtype = field(metadata=STATIC)
    """Of the vectors that the function takes."""
    places: Any = None
    """Where the user's atoms lie among those of `filled_up`."""

    def filled_up(self, layout: Layout | None) -> "Transform":
        """With atoms of zeros that make the blocks equal, as `Layout.spread` adds to a matrix."""
        if layout is None:
            return self
        places = np.flatnonzero(layout.is_given).astype(np.int32)
        return replace(self, shape=(self.shape[0], len(layout.is_given)), places=places)

    def apply(self, amplitudes: Array) -> Array:
        """Φ x for each row x."""
        if is_complex(amplitudes) and self.domain.kind != "c":
            parts = jnp.concatenate([amplitudes.real, amplitudes.imag])
            real, imaginary = jnp.split(self._on_rows(parts).astype(amplitudes.dtype), 2)
            return real + 1j * imaginary
        return self._on_rows(amplitudes).astype(amplitudes.dtype)

    def adjoint(self, data: Array) -> Array:
        """Φᴴ y for each row y."""
        zeros = jnp.zeros((len(data), self.shape[1]), data.dtype)
        return jax.vjp(self.apply, zeros)[1](data.conj())[0].conj()

    def _on_rows(self, rows: Array) -> Array:
        rows = rows if self.places is None else rows[:, self.places]
        if len(rows) == 1:
            return self.function(rows[0].astype(self.domain))[None]
        return jax.vmap(self.function)(rows.astype(self.domain))

    def tried(self) -> tuple[Array, Array]:
        """Whether it is finite and linear, and the size of its atoms, from a few random vectors."""
        sensors, atoms = self.shape
        numbers = jax.random.normal(fixed_key(Purpose.CHECK), (1, 2 * atoms + sensors), self.dtype)
        first, second, data = jnp.split(numbers, [atoms, 2 * atoms], axis=1)
        factor = -3 + 2j if self.dtype.kind == "c" else -3
        inputs = jnp.stack([first, second, factor * first + second])
        images, scores = jax.lax.map(self.apply, inputs), self.adjoint(data)
        size = jnp.abs(images[0]).max()
        is_additive = jnp.abs(factor * images[0] + images[1] - images[2]) <= 4 * _ROUNDING * size
        # A function that rounds, or stops a gradient, is not the linear map that JAX transposes.
        gap = inner(images[0], data).sum() - inner(first, scores).sum()
        has_adjoint = jnp.abs(gap) <= _ROUNDING * size * sensors**0.5
        status = first_fault(
            (~jnp.isfinite(images).all(), Status.BAD_DICTIONARY),
            (~(is_additive.all() & has_adjoint), Status.NOT_LINEAR),
        )
        return status, jnp.abs(scores).max()


class Purpose(IntEnum):
    """What random numbers are for. Those for different purposes are independent."""

    CHECK = auto()
    NORMS = auto()
    NOISE = auto()
    WEIGHTS = auto()
    HOLDING_OUT = auto()


def fixed_key(purpose: Purpose, number: ArrayLike = 0) -> Array:
    """The key of a random probe, whatever generator the user has chosen."""
    # Threefry gives unrelated numbers for any two keys, and splitting would be slow to compile.
    return jax.random.wrap_key_data(jnp.array([purpose, number], jnp.uint32), impl="threefry2x32")


def matrix_or_transform(dictionary: Any, data: Any, needs_matrix: str | None) -> Any:
    """A `Transform` if the dictionary is a large operator or sparse matrix, and otherwise an array.

    ``needs_matrix`` names what in the call cannot work with a `Transform`, if anything.
    """
    if is_sparse(dictionary) and dictionary.ndim == 2:
        is_dense = needs_matrix or _is_small(*dictionary.shape)
        return dictionary if is_dense else _of_sparse(dictionary)
    if not isinstance(dictionary, Operator):
        return dictionary
    function = dictionary.captured()
    shape = sensors, _ = function.output.shape[0], int(dictionary.atoms)
    given = as_given("data", getattr(data, "matrix", data)).shape
    if given[:1] != (sensors,):
        raise ValueError(
            f"the output of the Operator, of shape ({sensors},), does not match data of shape "
            f"{given}, which must be (sensors,) or (sensors, snapshots)"
        )
    transform = Transform(function, shape, working_dtype(function.output), function.input.dtype)
    if _is_small(*shape):
        return _as_matrix(transform)
    if needs_matrix:
        raise ValueError(
            f"{needs_matrix} needs the dictionary as a matrix, and an Operator of shape {shape} is "
            "too large to be made into one"
        )
    return transform


def _is_small(sensors: int, atoms: int) -> bool:
    entries = int(sensors) * int(atoms)
    return entries <= _MOST_ENTRIES and entries * int(min(sensors, atoms)) <= _MOST_PRODUCTS


@checked
def _as_matrix(transform: Transform) -> tuple[Array, Array]:
    identity = jnp.eye(min(transform.shape), dtype=transform.dtype)
    is_tall = transform.shape[1] == len(identity)
    matrix = transform.apply(identity).T if is_tall else transform.adjoint(identity).conj()
    return matrix, jax.lax.stop_gradient(transform).tried()[0]


def _of_sparse(matrix: Any) -> Transform:
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    if issparse(matrix):
        entries = matrix.tocoo()
        values = as_array("dictionary", entries.data)
        places = entries.row.astype(np.int32), entries.col.astype(np.int32)
        function: Any = _Entries(values, *places, shape[0])
        dtype = working_dtype(values)
    else:
        function, dtype = jax.tree_util.Partial(_times, matrix), working_dtype(matrix.data)
    return Transform(function, shape, dtype, dtype)


def _times(matrix: Any, vector: Array) -> Array:
    return matrix @ vector


@pytree
class _Entries:
    """A sparse matrix, as a function."""

    values: Array
    rows: Array
    columns: Array
    sensors: int = field(metadata=STATIC)

    def __call__(self, vector: Array) -> Array:
        terms = self.values.astype(vector.dtype) * vector[self.columns]
        return jax.ops.segment_sum(terms, self.rows, self.sensors)
