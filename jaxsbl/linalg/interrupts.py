"""Stopping a compiled loop whose caller has gone, as after Ctrl-C.

JAX cannot cancel a running program, and the thread's next program waits for it. So the long loops
read a flag on every turn, from memory that a CPU shares with NumPy. A host callback could do the
same, but it is slow, and a program that has one cannot be kept in JAX's cache on disk.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.linalg.compiling import is_direct
from jaxsbl.linalg.devices import on_accelerator
from jaxsbl.linalg.loops import paced_loop

T = TypeVar("T")

# XLA copies an array that does not start at a multiple of this many bytes.
_ALIGNMENT = 64


class _Flag(threading.local):
    """Each thread's flag, as NumPy writes it and as JAX reads it."""

    def __init__(self) -> None:
        spare = np.zeros(2 * _ALIGNMENT, bool)
        self.written = spare[-spare.ctypes.data % _ALIGNMENT :][:2]
        self.read = jax.device_put(self.written, may_alias=True)


# Making a flag starts JAX's backend, which importing must not do.
_flag = cache(_Flag)


@contextmanager
def stop_flag() -> Iterator[Array | None]:
    """A flag for `loop_until_stopped`, which is raised if an exception ends the block.

    The result has then been abandoned, so no one sees a loop cut short. Only a direct call on a
    CPU has a flag.
    """
    if not is_direct() or on_accelerator() or jax.default_backend() != "cpu":
        yield None
        return
    flag = _flag()
    try:
        yield flag.read
    except BaseException:
        flag.written[:] = True
        # The abandoned program has yet to see that, so later calls need another.
        _flag.cache_clear()
        raise


def loop_until_stopped(
    stop: Array | None,
    unfinished: Callable[[T], Any],
    advance: Callable[[T], T],
    first: T,
    pace: int | None = None,
) -> T:
    """`paced_loop`, which also ends once the flag ``stop`` is raised."""
    if stop is None:
        return paced_loop(unfinished, advance, first, pace)

    # Reading the flag's two entries in turn keeps XLA from reading it once, before the loop.
    def running(carry: tuple[T, Array]) -> Array:
        state, turn = carry
        return unfinished(state) & ~lax.dynamic_index_in_dim(stop, turn, keepdims=False)

    def take_turn(carry: tuple[T, Array]) -> tuple[T, Array]:
        state, turn = carry
        return advance(state), 1 - turn

    return lax.while_loop(running, take_turn, (first, jnp.uint8(0)))[0]
