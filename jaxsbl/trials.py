"""Monte Carlo studies: many trials, in compiled batches, on every core or device."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from jaxsbl.linalg import COMPILER_OPTIONS, largest_array, require_memory, single_threaded_lapack

# The most trials in one device's batch, and the most bytes in the batch's largest array. A CPU
# gains nothing from a long batch, which would only delay the progress bar and Ctrl-C.
_CPU_LIMITS = 64, 2**23
_ACCELERATOR_LIMITS = 16_384, 2**29


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in `monte_carlo`. ``results`` holds the first ``finished`` trials."""

    def __init__(self, results: Any, finished: int) -> None:
        super().__init__(f"{finished} trials had finished, and are in this exception's .results")
        self.results, self.finished = results, finished


def monte_carlo(
    trial: Callable[..., Any],
    key: Array,
    trials: int,
    *,
    args: tuple = (),
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """Run ``trial(jax.random.fold_in(key, i), *args)`` for each i below ``trials``.

    Parameters
    ----------
    trial
        A function that JAX can trace, and that returns a pytree of arrays.
    args
        Arrays, or pytrees of them, that all trials share. New values do not compile again.
    batch_size
        Trials that run together. By default it follows from the memory that one needs.
    mesh
        Devices, on one host or several, that share each batch. Every process gets every result.
    progress
        Whether to show a progress bar.

    Returns
    -------
    pytree
        What ``trial`` returns, as NumPy arrays with a leading axis of length ``trials``.

    Raises
    ------
    Interrupted
        On Ctrl-C, with the finished trials.

    Examples
    --------
    >>> import jax, jaxsbl
    >>> def trial(key, scale):
    ...     return {"draw": scale * jax.random.normal(key, (2,))}
    >>> jaxsbl.monte_carlo(trial, jax.random.key(0), 100, args=(3.0,), progress=False)["draw"].shape
    (100, 2)
    """
    for name, count in ("trials", trials), ("batch_size", 1 if batch_size is None else batch_size):
        if not isinstance(count, Integral) or not 0 < count < 2**31:
            raise ValueError(f"{name} must be a positive 32-bit integer, not {count!r}")
    if not isinstance(args, tuple | list):
        raise ValueError(f"args must be a tuple, such as (snr,), not {type(args).__name__}")

    on_cpu, devices = jax.default_backend() == "cpu", 1 if mesh is None else mesh.size
    # One small trial cannot use several cores, but several batches at once can.
    threads = _cores() if on_cpu and mesh is None else 1
    shared = jax.device_put((key, tuple(args)))
    if mesh is not None:
        mesh = Mesh(mesh.devices.ravel(), "trials", axis_types=(AxisType.Auto,))
        shared = jax.jit(tuple, out_shardings=NamedSharding(mesh, PartitionSpec()))(shared)
    if batch_size is None:
        most, memory = _CPU_LIMITS if on_cpu else _ACCELERATOR_LIMITS
        largest = largest_array(jax.make_jaxpr(trial)(shared[0], *shared[1]).jaxpr)
        each = min(most, max(1, memory // largest), math.ceil(trials / devices / threads))
        batch_size = devices << (each.bit_length() - 1)
    size = devices * math.ceil(min(batch_size, trials) / devices)

    run = _batch.lower(trial, size, mesh, np.uint32(0), *shared).compile(COMPILER_OPTIONS)
    batch_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(run.out_info))
    require_memory(batch_bytes // size * trials, f"keeping the results of {trials:,} trials")
    results = jax.tree.map(lambda x: np.empty((trials, *x.shape[1:]), x.dtype), run.out_info)
    batches = _in_order(
        lambda start: jax.device_get(run(np.uint32(start), *shared)),
        range(0, trials, size),
        threads,
    )
    finished = 0
    hidden = not progress or jax.process_index() > 0
    try:
        with single_threaded_lapack(), tqdm(total=trials, unit="trial", disable=hidden) as bar:
            for batch in batches:
                count = min(size, trials - finished)
                for whole, part in zip(*map(jax.tree.leaves, (results, batch)), strict=True):
                    whole[finished : finished + count] = part[:count]
                finished += count
                bar.update(count)
    except KeyboardInterrupt:
        raise Interrupted(jax.tree.map(lambda x: x[:finished], results), finished) from None
    return results


@partial(jax.jit, static_argnums=(0, 1, 2))
def _batch(
    trial: Callable, size: int, mesh: Mesh | None, start: Array, key: Array, args: tuple
) -> Any:
    def run(numbers: Array, key: Array, args: tuple) -> Any:
        return jax.vmap(lambda number: trial(jax.random.fold_in(key, number), *args))(numbers)

    numbers = start + jnp.arange(size, dtype=start.dtype)
    if mesh is None:
        return run(numbers, key, args)
    split, whole = PartitionSpec("trials"), PartitionSpec()
    spread = jax.shard_map(
        run, mesh=mesh, in_specs=(split, whole, whole), out_specs=split, check_vma=False
    )
    return jax.lax.with_sharding_constraint(spread(numbers, key, args), NamedSharding(mesh, whole))


def _in_order(function: Callable, items: range, threads: int) -> Iterator:
    """``Executor.map``, but only a few items ahead, so that memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
