"""Compiling the package's entry points."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import jax
from jax.extend.core import get_opaque_trace_state

from jaxsbl.linalg.batching import single_threaded_lapack
from jaxsbl.linalg.memory import largest_array, require_memory

R = TypeVar("R")

# On a CPU, jaxlib 0.10's older code generator makes code as fast, in two thirds of the time and a
# sixth of the memory. Later versions have only the new one.
COMPILER_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    """Whether a transformation is passing through any of the arrays."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _direct_options() -> dict[str, Any]:
    """Direct calls mostly wait for the compiler, and lighter optimisation takes a quarter less."""
    if jax.default_backend() != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return COMPILER_OPTIONS
    return COMPILER_OPTIONS | {"xla_backend_optimization_level": 1}


def entry_point(function: Callable[..., R], static: str | tuple = ()) -> Callable[..., R]:
    """``jax.jit``, with a check of size and the settings that only a direct call can choose."""
    traced_once = jax.jit(function, static_argnames=static, inline=True)

    @wraps(function)
    def sized(*args: Any, **options: Any) -> R:
        # An accelerator's allocator refuses by itself.
        if jax.default_backend() == "cpu":
            program = traced_once.trace(*args, **options).jaxpr.jaxpr
            require_memory(largest_array(program), "the largest array of this call")
        return traced_once(*args, **options)

    nested = jax.jit(sized, static_argnames=static)

    # Asking for the backend starts it, which importing must not do.
    @cache
    def direct() -> Callable[..., R]:
        return jax.jit(sized, static_argnames=static, compiler_options=_direct_options())

    @wraps(function)
    def call(*args: Any, **options: Any) -> R:
        if get_opaque_trace_state() != _UNTRANSFORMED:
            return nested(*args, **options)
        with single_threaded_lapack():
            return jax.block_until_ready(direct()(*args, **options))

    return call
