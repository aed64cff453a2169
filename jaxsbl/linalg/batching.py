"""What ``vmap`` means on each device. On a CPU, a batch runs one member at a time.

That is faster for an iterative solver, which then neither waits for the slowest trial nor runs
both sides of each branch. It is also what makes ``vmap`` safe. jaxlib 0.10 spreads a batched
LAPACK call over the thread pool and blocks until it ends, so two independent calls can each wait
for the thread that the other holds. An unbatched call never waits.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

import jax
from jax import lax

from jaxsbl.linalg.devices import is_switched, on_accelerator
from jaxsbl.linalg.lockstep import in_lockstep

R = TypeVar("R")


class _Batch(NamedTuple):
    """A call of a function under ``vmap``, and two ways to make it."""

    size: int
    args: tuple
    in_turn: Callable[[], Any]
    """Runs the function on one member after another."""
    together: Callable[[Callable], Any]
    """Runs the plain ``vmap`` of any function of the same arguments."""


def sequential_on_cpu(function: Callable[..., R]) -> Callable[..., R]:
    """Make ``vmap`` of a function of pytrees a loop on a CPU, and `lockstep` on an accelerator.

    Derivatives stop at its inputs.
    """

    def over_batch(batch: _Batch) -> Any:
        in_turn, in_step = batch.in_turn, partial(batch.together, partial(in_lockstep, function))
        if not on_accelerator():
            return in_turn()
        # A machine that has an accelerator can still be told to run a program on its CPU.
        return in_step() if is_switched() else lax.platform_dependent(cpu=in_turn, default=in_step)

    return _with_batch_rule(function, over_batch)


def sequential_lapack(
    kernel: Callable[..., R], substitute_for: Callable[..., Callable[..., R] | None]
) -> Callable[..., R]:
    """Make ``vmap`` of a factorisation a loop wherever a CPU runs it, even `as_accelerator`.

    On an accelerator, ``substitute_for(members, *shape of the first matrix)`` may give a function
    to batch in its place.
    """

    def over_batch(batch: _Batch) -> Any:
        substitute = substitute_for(batch.size, *batch.args[0].shape[-2:])
        if substitute is not None and on_accelerator():
            return batch.together(substitute)
        return lax.platform_dependent(cpu=batch.in_turn, default=partial(batch.together, kernel))

    return _with_batch_rule(kernel, over_batch)


def _with_batch_rule(function: Callable[..., R], over_batch: Callable) -> Callable[..., R]:
    """``function``, whose ``vmap`` is left to ``over_batch`` if there are several members."""
    batchable = jax.custom_batching.custom_vmap(function)

    @batchable.def_vmap
    def over_axis(size: int, mapped: list, *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(mapped)
        stacks = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]

        def member(run: Callable, rows: list) -> Any:
            pairs = zip(rows, leaves, strict=True)
            own = [leaf if row is None else row for row, leaf in pairs]
            return run(*jax.tree.unflatten(structure, own))

        if size == 1:
            only = member(batchable, jax.tree.map(lambda stack: stack[0], stacks))
            results = jax.tree.map(lambda result: result[None], only)
        else:
            batch = _Batch(
                size,
                args,
                in_turn=lambda: lax.map(partial(member, batchable), stacks),
                together=lambda run: jax.vmap(partial(member, run))(stacks),
            )
            results = over_batch(batch)
        return results, jax.tree.map(lambda _: True, results)

    return wraps(function)(lambda *args: batchable(*lax.stop_gradient(args)))
