"""Choosing between single and double precision.

A direct call first runs at the precision that JAX gives its inputs. If that proves too low, the
whole call runs again in double precision, from the user's own unrounded arguments. A transformed
call cannot be run again, so it reports through its status.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum, auto
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxsbl.linalg import is_direct

P = ParamSpec("P")
R = TypeVar("R")


class _Attempt(Enum):
    FIRST = auto()
    DOUBLE = auto()


class _PrecisionTooLowError(Exception):
    """Ends a first attempt."""


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def picks_precision(function: Callable[P, R]) -> Callable[P, R]:
    """Make a direct call run again in double precision if it calls `retry_in_double`."""

    @wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        if _attempt.get() is not None or not is_direct():
            return function(*args, **options)
        with suppress(_PrecisionTooLowError), _attempting(_Attempt.FIRST):
            return function(*args, **options)
        with jax.enable_x64(), _attempting(_Attempt.DOUBLE):
            result = function(*args, **options)
        # Without x64, JAX would round a 64-bit array of its own at the next use.
        return result if jax.config.read("jax_enable_x64") else jax.device_get(result)

    return call


def retry_in_double() -> None:
    """Give up the first attempt of a direct call. In any other call, do nothing."""
    if _attempt.get() is _Attempt.FIRST:
        raise _PrecisionTooLowError


def keep_double(earlier: Any) -> None:
    """`retry_in_double` if this array, from an earlier result, is in double precision."""
    if getattr(earlier, "dtype", None) in (np.float64, np.complex128):
        retry_in_double()


def is_retrying() -> bool:
    """Whether every input is to be widened to 64 bits."""
    return _attempt.get() is _Attempt.DOUBLE


def is_single(array: Any) -> bool:
    """Whether an array of floats has fewer digits than a retry would give it."""
    return bool(np.finfo(array.dtype).bits < 64)


@contextmanager
def _attempting(attempt: _Attempt) -> Iterator[None]:
    token = _attempt.set(attempt)
    try:
        yield
    finally:
        _attempt.reset(token)
