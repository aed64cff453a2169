"""Threads for compiled work that a later call need not wait for, if Ctrl-C abandons it.

A program cannot be stopped once it runs. JAX's CPU client makes the next program wait for it in
two cases: if the same thread started both, and if every thread in the client's own pool, which has
one for each core, is busy. So the work is started from other threads, and is kept out of that pool.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxsbl.linalg import single_threaded_lapack

_tasks: dict[int, Callable[[], None]] = {}
_tickets = count()


@contextmanager
def workers(threads: int) -> Iterator[Callable[..., Future]]:
    """Give ``submit(function, *args)``. Leaving cancels what has not started, and does not wait."""
    pool = ThreadPoolExecutor(threads)
    # A new thread does not inherit this setting, and a user's host callback depends on it.
    x64 = jax.config.read("jax_enable_x64")
    try:
        with single_threaded_lapack():
            yield lambda function, *args: pool.submit(_run, function, args, x64)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _run(function: Callable, args: tuple, x64: bool) -> Any:
    """``function(*args)``, computed on this thread if the device is a CPU."""
    outcome: Future = Future()

    def task() -> None:
        # JAX would replace an exception that left a callback by one of its own type.
        try:
            with jax.enable_x64(x64):
                outcome.set_result(jax.block_until_ready(function(*args)))
        except BaseException as error:
            outcome.set_exception(error)

    if jax.default_backend() == "cpu":
        ticket = next(_tickets) % 2**31
        _tasks[ticket] = task
        _run_in_callback(np.int32(ticket)).block_until_ready()
    else:
        task()
    return outcome.result()


@jax.jit
def _run_in_callback(ticket: Array) -> Array:
    """Run a task from a host callback, where the CPU client uses the caller's thread, not its pool.

    A callback in the task's own program would do the same, but JAX keeps no such program in its
    cache on disk.
    """

    def callback(ticket: Array) -> Array:
        _tasks.pop(int(ticket))()
        return ticket

    return jax.pure_callback(callback, jax.ShapeDtypeStruct((), np.int32), ticket)
