"""Batches on a CPU run one member at a time.

That is faster for an iterative solver, which then neither waits for the slowest trial nor runs
both sides of each branch. It is also what makes ``vmap`` safe. jaxlib 0.10 spreads a batched
LAPACK call over the thread pool and blocks until it ends, so two independent calls can each wait
for the thread that the other holds. An unbatched call never waits.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import jax
from jax import lax

R = TypeVar("R")


def sequential_on_cpu(function: Callable[..., R]) -> Callable[..., R]:
    """Make ``vmap`` of a function of pytrees a loop on a CPU. Derivatives stop at its inputs."""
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
            results = lax.platform_dependent(
                cpu=lambda: lax.map(lambda rows: member(batchable, rows), stacks),
                default=lambda: jax.vmap(lambda rows: member(function, rows))(stacks),
            )
        return results, jax.tree.map(lambda _: True, results)

    return wraps(function)(lambda *args: batchable(*lax.stop_gradient(args)))
