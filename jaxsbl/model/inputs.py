"""What users pass, checked for shape and brought to one layout. `scaling` checks the values."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.model.arrays import as_array, as_given, cast_to, is_complex, working_dtype
from jaxsbl.model.masks import Measured, remove_unmeasured, restore
from jaxsbl.model.precision import is_single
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
    measured: Measured = field(default_factory=Measured)
    is_stored_single: bool = field(default=False, metadata={"static": True})
    """Whether the user's own data has only single precision, however it has been widened since."""

    @property
    def bin_shape(self) -> tuple[int, ...]:
        return self.dictionary.shape[:-2]

    @property
    def blocks(self) -> int:
        return self.dictionary.shape[-1] // self.size

    @property
    def real_dtype(self) -> np.dtype:
        return np.finfo(self.data.dtype).dtype

    @property
    def is_single(self) -> bool:
        """Whether the work is done in single precision."""
        return is_single(self.data)

    @property
    def is_rounded(self) -> bool:
        """Whether the user's data has digits that this precision drops."""
        return self.is_single and not self.is_stored_single

    @property
    def data_rounding(self) -> float:
        """The relative error of the data's entries."""
        return float(np.finfo(np.float32 if self.is_stored_single else self.real_dtype).eps)

    @property
    def eigenvalue_rounding(self) -> float:
        """Relative rounding in the eigenvalues of S, of which snapshots hold twice the digits."""
        return 8 * self.data_rounding if self.is_covariance else (16 * self.data_rounding) ** 2

    @property
    def resolution(self) -> float:
        """The least noise that can be resolved, as a share of the data's power.

        From snapshots, rounding moves q/s by about epsilon / √resolution. That is 3e-4 in single
        precision, and 1e-6 in double, which so has room for targets that are mostly an offset.
        """
        if self.is_covariance:
            return self.data_rounding
        return float(np.finfo(self.real_dtype).eps) ** (1 if self.is_single else 1.25)

    @property
    def is_coarse(self) -> bool:
        """Whether real signals may lie below `resolution`. In double precision none does."""
        return self.is_single or (self.is_covariance and self.is_stored_single)

    def add_bins(self, array: Array) -> Array:
        """Give a leading bins axis to an array that has one only if the dictionary does."""
        return array if self.bin_shape else array[None]

    def drop_bins(self, array: Array) -> Array:
        """Undo `add_bins`."""
        return array if self.bin_shape else array[0]

    def restore_noise(self, noise: Array) -> Array:
        """A noise with a bins axis, as the user gave it: with any sensors that were masked."""
        noise, (kept, _, whole) = self.drop_bins(noise), self.measured
        if whole is None:
            return noise
        sensor_axes = range(len(self.bin_shape), noise.ndim)
        for axis in sensor_axes:
            noise = restore(noise, kept, axis)
        kept = kept if len(sensor_axes) == 1 else kept & kept[:, None]
        return jnp.where(kept, noise, whole.astype(noise.dtype))


# Learning ρ starts here, between independent and strongly correlated.
_FIRST_RHO = 0.5


def check_dictionary(dictionary: ArrayLike) -> Array:
    """The dictionary as an array, with all its digits and any mask."""
    array = as_given("dictionary", dictionary)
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
    samples, is_covariance = check_data(atoms.shape, data), isinstance(data, Covariance)
    level = None if noise is None else check_noise(atoms.shape, noise)
    is_stored_single = samples.dtype.char in "efF"
    atoms, samples, level, measured = remove_unmeasured(
        atoms, samples, level, atoms.ndim - 2, is_covariance
    )
    atoms, samples = as_array("dictionary", atoms), as_array("data", samples)
    level = None if level is None else as_array("noise", level)
    columns = samples.size // math.prod(atoms.shape[:-1])

    dtype = working_dtype(atoms, samples)
    if level is not None and is_complex(level):
        dtype = jnp.promote_types(dtype, jnp.complex64)
    real = np.finfo(dtype).dtype
    rho = _check_rho(prior)
    return Inputs(
        dictionary=atoms,
        data=cast_to(samples, dtype),
        noise=None if level is None else cast_to(level, dtype if is_complex(level) else real),
        rho=None if rho is None else cast_to(rho, real),
        size=int(prior.size),
        snapshots=data.snapshots if isinstance(data, Covariance) else columns,
        is_covariance=is_covariance,
        learn_rho=prior.rho is None and rho is not None,
        measured=measured,
        is_stored_single=is_stored_single,
    )


def check_data(shape: tuple[int, ...], data: Data) -> Any:
    """The data of a dictionary of the given shape, with all its digits and any mask."""
    rows = shape[:-1]
    if isinstance(data, Covariance):
        matrix = as_given("data", data.matrix)
        if matrix.shape != (*rows, rows[-1]):
            raise ValueError(
                f"a Covariance for a dictionary of shape {shape} must have shape "
                f"{(*rows, rows[-1])}, not {matrix.shape}"
            )
        return matrix
    samples = as_given("data", data)
    if rows not in (samples.shape, samples.shape[:-1]) or samples.size == 0:
        raise ValueError(
            f"data for a dictionary of shape {shape} must have shape {rows} or "
            f"({', '.join(map(str, rows))}, snapshots) with at least one snapshot, "
            f"not {samples.shape}"
        )
    return samples


def check_gamma(name: str, gamma: ArrayLike, inputs: Inputs) -> Array:
    """One real variance for each block."""
    array = as_array(name, gamma)
    if array.shape != (inputs.blocks,) or is_complex(array):
        raise ValueError(
            f"{name} must be real with shape ({inputs.blocks},), one for each block of a "
            f"dictionary of shape {inputs.dictionary.shape}, not {array.dtype} with {array.shape}"
        )
    return cast_to(array, inputs.real_dtype)


def check_noise(shape: tuple[int, ...], noise: ArrayLike) -> Array:
    """The noise of a dictionary of the given shape, with all its digits and any mask."""
    array = as_given("noise", noise)
    allowed = list(dict.fromkeys([(), shape[:-2], shape[:-1], (*shape[:-1], shape[-2])]))
    if array.shape not in allowed:
        raise ValueError(
            f"noise for a dictionary of shape {shape} must have one of the shapes {allowed}, "
            f"not {array.shape}"
        )
    if is_complex(array) and array.shape != allowed[-1]:
        raise ValueError(f"noise variances must be real, not {array.dtype}")
    return array


def _check_rho(prior: Blocks) -> Array | None:
    if prior.rho is None:
        return None if prior.size == 1 else as_array("rho", _FIRST_RHO)
    if isinstance(prior.rho, Real) and prior.rho == 0:
        return None
    rho = as_array("rho", prior.rho)
    if rho.shape or is_complex(rho):
        raise ValueError(f"rho must be one real number, not {rho.dtype} with shape {rho.shape}")
    return rho
