"""How a computation ended, and how a direct call reports that."""

import warnings
from collections.abc import Callable
from enum import IntEnum
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import entry_point, is_traced
from jaxsbl.model.precision import is_single, retry_in_double

R = TypeVar("R")

# A relative error from rounding that is worth double precision, and one that leaves no answer.
DOUBTFUL, LOST = 1e-3, 0.03


class ConvergenceWarning(UserWarning):
    """A direct call stopped short of its tolerance."""


class Status(IntEnum):
    """The outcome of one trial. ``Status(code).message`` says what to try next."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NEEDS_64_BITS = 3
    TOO_MANY_TO_PRUNE = 4
    TOO_MANY_SOURCES = 5
    COARSE_GRID = 6
    OUT_OF_RANGE = 7
    NEEDS_LOADING = 10
    BAD_DICTIONARY = 20
    BAD_DATA = 21
    BARE_COVARIANCE = 22
    BAD_COVARIANCE = 23
    BAD_NOISE = 24
    BAD_RHO = 25
    BAD_GAMMA = 26
    BAD_LOADING = 27
    BAD_GEOMETRY = 28
    BAD_SCENE = 29
    BAD_SHARES = 30
    BAD_INIT = 40
    BAD_ROWS = 41
    NOT_LINEAR = 42

    @property
    def message(self) -> str:
        return _MESSAGES[self]


PRECISION_FAULTS = Status.STALLED, Status.NEEDS_64_BITS, Status.OUT_OF_RANGE

_USE_64_BITS = (
    "use double precision: a direct call does so by itself, and a transformed one needs 64-bit "
    "inputs after jax.config.update('jax_enable_x64', True)"
)
_MESSAGES = {
    Status.CONVERGED: "converged",
    Status.MAX_STEPS: "the solver ran out of steps: raise max_steps or tol, or use Newton()",
    Status.STALLED: f"no step lowers the cost at this precision: raise tol, or {_USE_64_BITS}",
    Status.NEEDS_64_BITS: (
        "the noise is too small for this precision, beside the data or beside atoms that cancel. "
        f"For data without noise, fit with noise=0. Otherwise {_USE_64_BITS}. A Covariance must "
        "also have been computed in 64 bits"
    ),
    Status.TOO_MANY_TO_PRUNE: (
        "this stored fit comes from a release whose pruning lost the weakest blocks: fit again"
    ),
    Status.TOO_MANY_SOURCES: (
        "more sources are significant than the result holds, so it has the strongest: raise "
        "max_sources, or give their number"
    ),
    Status.COARSE_GRID: "the grid is too coarse for the aperture: raise grid",
    Status.OUT_OF_RANGE: (
        "the powers are too small, too large or too far apart for the dtype: rescale the data or "
        f"the dictionary, or {_USE_64_BITS}"
    ),
    Status.NEEDS_LOADING: (
        "the covariance of the data is singular, as it is with fewer snapshots than sensors: "
        "mvab needs loading, such as loading=0.05"
    ),
    Status.BAD_DICTIONARY: "dictionary must be finite",
    Status.NOT_LINEAR: (
        "the function of an Operator must be linear, and this one is not. Subtract any constant "
        "term from the data. If it gives complex numbers, it must also be linear in complex "
        "amplitudes: for real ones, return its real and imaginary parts as one real vector"
    ),
    Status.BAD_DATA: "data must be finite",
    Status.BARE_COVARIANCE: (
        "data is a square Hermitian matrix: pass a covariance as Covariance(matrix, snapshots)"
    ),
    Status.BAD_COVARIANCE: "data: a Covariance must be Hermitian and positive semidefinite",
    Status.BAD_NOISE: (
        "noise must be finite, and either non-negative variances or a Hermitian positive "
        "semidefinite covariance; the shape of a ScaledNoise must also not be all zeros"
    ),
    Status.BAD_RHO: (
        "rho must be a number of modulus at most 1, or a correlation matrix that is Hermitian and "
        "positive semidefinite, not indefinite. For PCSBL it must be 0: KCSBL and Newton handle "
        "correlated blocks"
    ),
    Status.BAD_GAMMA: "gamma (init, for a fit) must be finite and non-negative",
    Status.BAD_INIT: "init must be finite: it comes from a call that failed",
    Status.BAD_ROWS: "rows must be finite",
    Status.BAD_LOADING: "loading must be finite and non-negative",
    Status.BAD_SHARES: "shares must be positive and sum to 1",
    Status.BAD_GEOMETRY: (
        "positions and angles must be finite, wavelength and distance positive, and no source may "
        "sit on a sensor"
    ),
    Status.BAD_SCENE: (
        "power must be finite and non-negative, correlation in [0, 1] or a Hermitian positive "
        "semidefinite matrix, snr a number of decibels, and snapshots positive"
    ),
}


def first_fault(*faults: tuple[ArrayLike, ArrayLike]) -> Array:
    """The status of the first ``(happened, status)`` pair that happened, or 0."""
    status = jnp.int32(Status.CONVERGED)
    for happened, code in reversed(faults):
        status = jnp.where(happened, jnp.int32(code), status)
    return status


def rounding_status(error: Array) -> Array:
    """The status of a result in which rounding may have made this relative error."""
    return first_fault(
        (~jnp.all(error < LOST), Status.OUT_OF_RANGE),
        (jnp.any(error > DOUBTFUL), Status.NEEDS_64_BITS),
    )


def is_invalid(status: Array) -> Array:
    """Whether the inputs had no meaning, so that the result has none."""
    return status >= Status.BAD_DICTIONARY


def blank_if(blank: Array, result: Any) -> Any:
    """Set every array of a result to NaN."""
    to_nan = partial(jax.tree.map, lambda x: jnp.where(blank, jnp.nan, x))
    # Selecting alone would copy a large result.
    return lax.cond(blank, to_nan, lambda valid: valid, result)


def raise_if_direct(result: Any, status: Array) -> Status | None:
    """In a direct call, raise for bad input, and retry what double precision would mend.

    Returns the status, or None under a transformation.
    """
    if is_traced((result, status)):
        return None
    outcome = Status(np.asarray(status).item())
    if outcome >= Status.NEEDS_LOADING:
        raise ValueError(outcome.message)
    if outcome in PRECISION_FAULTS and is_single(jax.tree.leaves(result)[0]):
        retry_in_double()
    return outcome


def report_if_direct(result: Any, status: Array, subject: str, stacklevel: int) -> None:
    """`raise_if_direct`, and warn if a direct call stopped short."""
    if outcome := raise_if_direct(result, status):
        message = f"{subject} did not converge: {outcome.message}"
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)


def checked(kernel: Callable[..., tuple[R, Array]], static: str | tuple = ()) -> Callable[..., R]:
    """Compile a function that returns a result and a status into one that returns the result.

    Invalid values, and a result that the dtype cannot hold, raise in a direct call and give NaN
    under a transformation. ``static`` names the arguments that are not arrays.
    """

    @partial(entry_point, static=static)
    @wraps(kernel)
    def compiled(*args: Any, **options: Any) -> tuple[R, Array]:
        result, status = kernel(*args, **options)
        return blank_if(is_invalid(status) | (status == Status.OUT_OF_RANGE), result), status

    def call(*args: Any, **options: Any) -> R:
        result, status = compiled(*args, **options)
        if raise_if_direct(result, status) is Status.OUT_OF_RANGE:
            raise ValueError(Status.OUT_OF_RANGE.message)
        return result

    return call
