"""What users pass, checked for shape and brought to one layout. `scaling` checks the values."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import is_traced
from jaxsbl.model.priors import Blocks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Covariance:
    """A covariance matrix in place of snapshots.

    Parameters
    ----------
    matrix
        S = Y Yᴴ / n, of shape (sensors, sensors) or (bins, sensors, sensors).
    snapshots
        The number n of independent snapshots behind it. Only judgements of significance use it:
        estimating the noise, pruning, and counting sources.
    """

    matrix: ArrayLike
    snapshots: float = field(metadata={"static": True})

    def __post_init__(self) -> None:
        if not isinstance(self.snapshots, Real) or not 1 <= self.snapshots < math.inf:
            raise ValueError(f"snapshots must be a number of at least 1, not {self.snapshots!r}")


Data = ArrayLike | Covariance


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Inputs:
    """A user's arguments as arrays. Only the dictionary is not yet in the working dtype."""

    dictionary: Array
    data: Array
    noise: Array | None
    rho: Array | None
    """None where the atoms of a block are known, before compiling, to be uncorrelated."""
    size: int = field(metadata={"static": True})
    snapshots: float = field(metadata={"static": True})
    is_covariance: bool = field(metadata={"static": True})
    learn_rho: bool = field(metadata={"static": True})
    independence: float | Array = 1.0
    """Independent snapshots over ``snapshots``. A new value does not compile again."""

    @property
    def bin_shape(self) -> tuple[int, ...]:
        return self.dictionary.shape[:-2]

    @property
    def blocks(self) -> int:
        return self.dictionary.shape[-1] // self.size

    @property
    def real_dtype(self) -> np.dtype:
        return np.finfo(self.data.dtype).dtype

    def add_bins(self, array: Array) -> Array:
        """Give a leading bins axis to an array that has one only if the dictionary does."""
        return array if self.bin_shape else array[None]

    def drop_bins(self, array: Array) -> Array:
        """Undo `add_bins`."""
        return array if self.bin_shape else array[0]


# Learning ρ starts here, between independent and strongly correlated.
_FIRST_RHO = 0.5


def as_array(name: str, value: Any) -> Array:
    """``value`` as an array of numbers. What is on the host stays there, for ``jit`` to move."""
    if type(value) is np.ndarray and value.dtype in (np.float32, np.complex64):
        return cast(Array, value)
    if isinstance(value, jax.Array):
        return value
    try:
        if is_traced(value if isinstance(value, list | tuple) else None):
            return jnp.asarray(value)
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        raise ValueError(f"{name} must be an array of numbers, not of {array.dtype}")
    # Wide integers would wrap round in 32 bits. An overflow to inf is reported with other values.
    dtype = float if array.dtype in (np.int64, np.uint64) else array.dtype.newbyteorder("=")
    with np.errstate(over="ignore"):
        return cast(Array, array.astype(jax.dtypes.canonicalize_dtype(dtype), copy=False))


def as_real(name: str, value: Any) -> Array:
    """``value`` as a JAX array of floats with at least 32 bits."""
    array = as_array(name, value)
    if _is_complex(array):
        raise ValueError(f"{name} must be real, not {array.dtype}")
    return _cast(array, working_dtype(array))


def check_dictionary(dictionary: ArrayLike) -> Array:
    """The dictionary as an array."""
    array = as_array("dictionary", dictionary)
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(
            "dictionary must have shape (sensors, atoms) or (bins, sensors, atoms), with no "
            f"empty axis, not {array.shape}"
        )
    return array


def check_inputs(
    dictionary: ArrayLike, data: Data, noise: ArrayLike | None, prior: Blocks | None
) -> Inputs:
    """Gather the arguments that the public functions share, raising for any wrong shape."""
    atoms = check_dictionary(dictionary)
    prior = Blocks(1) if prior is None else prior
    if not isinstance(prior, Blocks):
        raise ValueError(f"prior must be None or Blocks(size, rho), not {prior!r}")
    if atoms.shape[-1] % prior.size:
        raise ValueError(
            f"the atoms of a dictionary of shape {atoms.shape} do not split into blocks of "
            f"{prior.size}"
        )
    samples, snapshots = check_data(atoms.shape, data)
    level = None if noise is None else _check_noise(atoms.shape, noise)

    dtype = working_dtype(atoms, samples)
    if level is not None and _is_complex(level):
        dtype = jnp.promote_types(dtype, jnp.complex64)
    real = np.finfo(dtype).dtype
    rho = _check_rho(prior)
    return Inputs(
        dictionary=atoms,
        data=_cast(samples, dtype),
        noise=None if level is None else _cast(level, dtype if _is_complex(level) else real),
        rho=None if rho is None else _cast(rho, real),
        size=int(prior.size),
        snapshots=snapshots,
        is_covariance=isinstance(data, Covariance),
        learn_rho=prior.rho is None and rho is not None,
    )


def check_data(shape: tuple[int, ...], data: Data) -> tuple[Array, float]:
    """The data of a dictionary of the given shape as an array, and its count of snapshots."""
    rows = shape[:-1]
    if isinstance(data, Covariance):
        matrix = as_array("data", data.matrix)
        if matrix.shape != (*rows, rows[-1]):
            raise ValueError(
                f"a Covariance for a dictionary of shape {shape} must have shape "
                f"{(*rows, rows[-1])}, not {matrix.shape}"
            )
        return matrix, data.snapshots
    samples = as_array("data", data)
    if rows not in (samples.shape, samples.shape[:-1]) or samples.size == 0:
        raise ValueError(
            f"data for a dictionary of shape {shape} must have shape {rows} or "
            f"({', '.join(map(str, rows))}, snapshots) with at least one snapshot, "
            f"not {samples.shape}"
        )
    return samples, samples.size // math.prod(rows)


def check_gamma(name: str, gamma: ArrayLike, inputs: Inputs) -> Array:
    """One real variance for each block."""
    array = as_array(name, gamma)
    if array.shape != (inputs.blocks,) or _is_complex(array):
        raise ValueError(
            f"{name} must be real with shape ({inputs.blocks},), one for each block of a "
            f"dictionary of shape {inputs.dictionary.shape}, not {array.dtype} with {array.shape}"
        )
    return _cast(array, inputs.real_dtype)


def _check_noise(shape: tuple[int, ...], noise: ArrayLike) -> Array:
    array = as_array("noise", noise)
    allowed = list(dict.fromkeys([(), shape[:-2], shape[:-1], (*shape[:-1], shape[-2])]))
    if array.shape not in allowed:
        raise ValueError(
            f"noise for a dictionary of shape {shape} must have one of the shapes {allowed}, "
            f"not {array.shape}"
        )
    if _is_complex(array) and array.shape != allowed[-1]:
        raise ValueError(f"noise variances must be real, not {array.dtype}")
    return array


def _check_rho(prior: Blocks) -> Array | None:
    if prior.rho is None:
        return None if prior.size == 1 else as_array("rho", _FIRST_RHO)
    if isinstance(prior.rho, Real) and prior.rho == 0:
        return None
    rho = as_array("rho", prior.rho)
    if rho.shape or _is_complex(rho):
        raise ValueError(f"rho must be one real number, not {rho.dtype} with shape {rho.shape}")
    return rho


def _is_complex(array: Array) -> bool:
    # Quicker than JAX's test, and these checks run in every direct call.
    return array.dtype.kind == "c"


def _cast(array: Array, dtype: np.dtype) -> Array:
    """``astype``, without its copy or dispatch when there is nothing to do."""
    unchanged = array.dtype == dtype and not getattr(array, "weak_type", False)
    return array if unchanged else array.astype(dtype)


def working_dtype(*arrays: Array) -> np.dtype:
    """JAX's promotion, with integers as its default float and nothing under 32 bits."""
    first = arrays[0].dtype
    if first.char in "fdFD" and all(array.dtype == first for array in arrays):
        return first
    return jnp.promote_types(jnp.result_type(*arrays, float), jnp.float32)
