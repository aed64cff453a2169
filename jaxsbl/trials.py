"""Monte Carlo studies: many trials, in compiled batches, on every core or device."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial, wraps
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from jaxsbl.interruption import keeping
from jaxsbl.linalg import (
    LARGEST_ARRAYS,
    free_memory,
    largest_array,
    on_accelerator,
    require_memory,
    working_memory,
)
from jaxsbl.model.capturing import without_jit
from jaxsbl.programs import Program, compile_current, require_direct_call
from jaxsbl.workers import workers

# The most trials in a CPU's batch, and the most bytes in its largest array. A CPU gains nothing
# from a long batch, which would only delay the progress bar and Ctrl-C.
_CPU_TRIALS, _CPU_BYTES = 64, 2**23
# The longer an accelerator's batch, the less of its time goes to the last few trials. This stays
# below 65,535, which is the most matrices that some of CUDA's batched routines take.
_ACCELERATOR_TRIALS = 2**15
# The share of the free memory that batches may fill. The free memory need not be in one piece.
_USABLE = 0.5


def monte_carlo(
    trial: Callable[..., Any],
    key: Array | int,
    trials: int | range,
    *,
    args: tuple = (),
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """Run ``trial(jax.random.fold_in(key, i), *args)`` for each trial number i.

    Parameters
    ----------
    trial
        A function that JAX can trace, and that returns a pytree of arrays. Each call sees the
        current values of the globals, closure and attributes that it reads.
    key
        A JAX random key, or an integer seed for ``jax.random.key``.
    trials
        How many to run, numbered from 0, or a ``range`` of numbers to continue or split a study.
    args
        Arrays, or pytrees of them, that all trials share. New values do not compile again.
    batch_size
        Trials that run together. By default it follows from the memory that one needs, and the
        memory that the device has free.
    mesh
        Devices, on one host or several, that share each batch. Every process gets every result.
        By default, those of ``jax.set_mesh`` if that is in force.
    progress
        Whether to show a progress bar.

    Returns
    -------
    pytree
        What ``trial`` returns, as NumPy arrays with a leading axis of trials.

    Raises
    ------
    Interrupted
        On Ctrl-C. This and any other exception has the first ``finished`` trials in ``results``,
        which is None if the trial had not yet been compiled.

    Examples
    --------
    >>> import jax, jaxsbl
    >>> def trial(key, scale):
    ...     return {"draw": scale * jax.random.normal(key, (2,))}
    >>> jaxsbl.monte_carlo(trial, jax.random.key(0), 100, args=(3.0,), progress=False)["draw"].shape
    (100, 2)
    """
    results, finished = None, 0
    with keeping(lambda: (jax.tree.map(lambda x: x[:finished], results), finished)):
        require_direct_call()
        numbers = _check_trials(trials)
        if batch_size is not None and not _is_count(batch_size):
            raise ValueError(f"batch_size must be a positive 32-bit integer, not {batch_size!r}")
        key, args = _check_key(key), _check_args(args)
        if mesh is None and not jax.sharding.get_mesh().empty:
            mesh = jax.sharding.get_mesh()
        # One small trial cannot use several cores, but several batches at once can.
        threads = 1 if on_accelerator() or mesh is not None else _cores()
        trial, total = without_jit(trial), len(numbers)

        with jax.set_mesh(mesh):
            shared = _place(mesh, (key, args))
            devices = 1 if mesh is None else mesh.size

            def compile_for(each: int) -> Program:
                batch = _batch_function(trial, devices * each, mesh)
                return compile_current(batch, _span(numbers), *shared, place=partial(_place, mesh))

            if batch_size is None:
                room = int(_USABLE * _free_on_each_device(mesh) / threads)
                each = _device_batch(
                    trial, shared, mesh, math.ceil(total / devices / threads), room
                )
                each, run = _compile_within(room, compile_for, each)
            else:
                each = math.ceil(min(batch_size, total) / devices)
                run = compile_for(each)
            size = devices * each

        shapes = run.output_shapes
        batch_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        require_memory(batch_bytes // size * total, f"keeping the results of {total:,} trials")
        results = jax.tree.map(lambda x: np.empty((total, *x.shape[1:]), x.dtype), shapes)

        def run_from(index: int) -> int:
            outputs = jax.device_get(run(_span(numbers[index:]), *shared))
            count = min(size, total - index)
            for whole, part in zip(*map(jax.tree.leaves, (results, outputs)), strict=True):
                whole[index : index + count] = part[:count]
            return count

        hidden = not progress or jax.process_index() > 0
        with workers(threads) as submit, tqdm(total=total, unit="trial", disable=hidden) as bar:
            futures = (submit(run_from, index) for index in range(0, total, size))
            for count in _in_order(futures, most_unfinished=2 * threads):
                finished += count
                bar.update(count)
    return results


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and 0 < int(value) < 2**31


def _check_trials(trials: Any) -> range:
    numbers = range(trials) if _is_count(trials) else trials
    # fold_in takes an unsigned 32-bit number, so any other would repeat some trial's key.
    if isinstance(numbers, range) and numbers and all(0 <= numbers[i] < 2**32 for i in (0, -1)):
        return numbers
    raise ValueError(
        "trials must be a positive 32-bit integer, or a range of at least one number from 0 to "
        f"2**32 - 1, not {trials!r}"
    )


def _check_key(key: Any) -> Array:
    try:
        if np.ndim(key) == 0 and jnp.issubdtype(getattr(key, "dtype", type(key)), jnp.integer):
            return jax.random.key(key)
        jax.eval_shape(jax.random.fold_in, key, 0)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(
            f"key must be one key, such as jax.random.key(0), or a 64-bit integer seed, not {key!r}"
        ) from None
    return key


def _check_args(args: Any) -> tuple:
    if not isinstance(args, tuple | list):
        raise ValueError(f"args must be a tuple, such as (snr,), not {type(args).__name__}")
    if any(map(np.ma.is_masked, jax.tree.leaves(args))):
        raise ValueError(
            "args has an array with masked entries, and JAX arrays have no mask: pass "
            "array.filled(value), and array.mask as a further argument if the trial needs it"
        )
    return jax.tree.map(lambda x: x.data if np.ma.isMaskedArray(x) else x, tuple(args))


def _place(mesh: Mesh | None, arrays: Any) -> Any:
    """Copy arrays to every device of the mesh, or else to the default device."""
    if mesh is None:
        return jax.device_put(arrays)
    everywhere = NamedSharding(mesh, PartitionSpec())
    if everywhere.is_fully_addressable:
        return jax.device_put(arrays, everywhere)
    # Across hosts, device_put insists that all hold equal values, which a NaN never is.
    return jax.jit(tuple, out_shardings=everywhere)(arrays)


def _on_each_device(mesh: Mesh | None, function: Callable) -> Callable:
    """``function``, run by every device of the mesh on its own copy of the arguments."""
    if mesh is None:
        return function

    @wraps(function)
    def explained(*args: Any) -> Any:
        try:
            return function(*args)
        except NotImplementedError as error:
            if "Closing over inputs to shard_map" not in str(error):
                raise
            raise ValueError(
                "the trial reads an array that lies on an explicit mesh, as those made inside "
                "jax.set_mesh do: pass it through args"
            ) from error

    whole = PartitionSpec()
    return jax.shard_map(explained, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)


def _free_on_each_device(mesh: Mesh | None) -> float:
    """The free bytes of the fullest device. All hosts get one number, and so one size of batch."""
    if mesh is None:
        return free_memory(list(jax.device_put(0).devices()))
    own = np.array([free_memory(mesh.local_devices)], np.float32)
    if not mesh.is_multi_process:
        return own.item()
    spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    each = jax.make_array_from_callback((mesh.size,), spread, lambda _: own)
    return np.asarray(_place(mesh, (each,))[0]).min().item()


def _device_batch(trial: Callable, shared: tuple, mesh: Mesh | None, share: int, room: int) -> int:
    """Trials in one device's batch: at most its ``share``, and as many as should fit in ``room``.

    Rounding down to a power of two lets later calls share the program, though memory has changed.
    """
    # JAX has no old trace of a new lambda.
    one_trial = _on_each_device(mesh, lambda key, args: trial(key, *args))
    largest = largest_array(jax.make_jaxpr(one_trial)(*shared).jaxpr)
    fitting = room // (LARGEST_ARRAYS * largest)
    if on_accelerator():
        return min(_power_of_two(min(fitting, _ACCELERATOR_TRIALS)), share)
    return _power_of_two(min(fitting, _CPU_BYTES // largest, _CPU_TRIALS, share))


def _compile_within(
    room: int, compile_for: Callable[[int], Program], each: int
) -> tuple[int, Program]:
    """Shorten a device's batch until the compiler confirms that it fits, or it has one trial."""
    while (needed := working_memory((run := compile_for(each)).compiled)) > room and each > 1:
        each = _power_of_two(each * room // needed)
    return each, run


def _power_of_two(count: int) -> int:
    """The largest that does not exceed ``count``, or else 1."""
    return 1 << (max(count, 1).bit_length() - 1)


def _span(numbers: range) -> np.ndarray:
    """The start and step of a range. Unsigned sums wrap round, so a negative step works too."""
    return np.array([numbers.start, numbers.step % 2**32], np.uint32)


def _batch_function(trial: Callable, size: int, mesh: Mesh | None) -> Callable:
    """A function that runs the first ``size`` trials of a `_span`."""

    def _batch(span: Array, key: Array, args: tuple) -> Any:
        def run(index: Array) -> Any:
            start, step = span
            return trial(jax.random.fold_in(key, start + step * index.astype(span.dtype)), *args)

        if mesh is None:
            return jax.vmap(run)(jnp.arange(size))
        each = size // mesh.size
        outputs = jax.vmap(run)(each * lax.axis_index(mesh.axis_names) + jnp.arange(each))
        return lax.all_gather(outputs, mesh.axis_names, tiled=True)

    return _on_each_device(mesh, _batch)


def _in_order(futures: Iterator[Future], most_unfinished: int) -> Iterator:
    """The result of each future. Another starts when any ends, so a slow one holds up no other."""
    pending: deque[Future] = deque()
    unfinished: set[Future] = set()
    for future in futures:
        pending.append(future)
        unfinished.add(future)
        if len(unfinished) > most_unfinished:
            unfinished = wait(unfinished, return_when=FIRST_COMPLETED).not_done
        while pending and pending[0].done():
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
