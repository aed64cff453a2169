"""Stopping a compiled loop whose caller has gone, as after Ctrl-C.

JAX cannot cancel a running program, and the thread's next program waits for it. So the long loops
read a flag on every turn, from memory that a CPU shares with NumPy. A host callback could do the
same, but it is slow, and a program that has one cannot be kept in JAX's cache on disk.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.linalg.compiling import is_direct

T = TypeVar("T")

# XLA copies an array that does not start at a multiple of this many bytes.
_ALIGNMENT = 64


@contextmanager
def stop_flag() -> Iterator[Array | None]:
    """A flag for `loop_until_stopped`, which is raised when the block ends.

    By then the result is ready or has been abandoned, so that no one sees a loop cut short. Only a
    direct call on a CPU has a flag.
    """
    if not is_direct() or jax.default_backend() != "cpu":
        yield None
        return
    spare = np.zeros(2 * _ALIGNMENT, bool)
    flag = spare[-spare.ctypes.data % _ALIGNMENT :][:2]
    try:
        yield jax.device_put(flag, may_alias=True)
    finally:
        flag[:] = True


def loop_until_stopped(
    stop: Array | None, unfinished: Callable[[T], Any], advance: Callable[[T], T], first: T
) -> T:
    """``lax.while_loop``, which also ends once the flag ``stop`` is raised."""
    if stop is None:
        return lax.while_loop(unfinished, advance, first)

    # Reading the flag's two entries in turn keeps XLA from reading it once, before the loop.
    def running(carry: tuple[T, Array]) -> Array:
        state, turn = carry
        return unfinished(state) & ~lax.dynamic_index_in_dim(stop, turn, keepdims=False)

    def take_turn(carry: tuple[T, Array]) -> tuple[T, Array]:
        state, turn = carry
        return advance(state), 1 - turn

    return lax.while_loop(running, take_turn, (first, jnp.uint8(0)))[0]
