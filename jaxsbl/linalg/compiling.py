"""Compiling the package's entry points."""

import inspect
from collections.abc import Callable, Hashable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxsbl.linalg.memory import (
    largest_array,
    may_exceed_memory,
    require_traced_memory,
    require_working_memory,
    return_freed_memory,
)
from jaxsbl.linalg.threads import single_threaded_lapack

R = TypeVar("R")

# On a CPU, jaxlib 0.10's older code generator makes code as fast, in two thirds of the time and a
# sixth of the memory. Later versions have only the new one.
COMPILER_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)

# A compiled fit holds about 17 MB and 200 memory maps, of which Linux allows a process 65,530.
_MOST_PROGRAMS = 48
# From this size of array, running a program takes about as much memory as compiling it.
_LARGE_BYTES = 2**25

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_direct() -> bool:
    """Whether the caller is outside every transformation, such as ``jit``, ``vmap`` or ``grad``."""
    return get_opaque_trace_state() == _UNTRANSFORMED


def is_traced(tree: Any) -> bool:
    """Whether a transformation is passing through any of the arrays."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(leaf: Any) -> bool:
    """Whether a result's field holds numbers, and not a tracer, a shape or an axis for ``vmap``."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and not is_traced(leaf)


def _direct_options(is_hasty: bool) -> dict[str, Any]:
    """Direct calls mostly wait for the compiler, whose time grows with the number of kernels."""
    if jax.default_backend() != "cpu":
        return COMPILER_OPTIONS
    # This pass splits each sum of more than 32 terms into several kernels.
    options = COMPILER_OPTIONS | {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
    if jax.config.read("jax_disable_most_optimizations"):
        return options
    return options | {"xla_backend_optimization_level": 0 if is_hasty else 1}


def entry_point(
    function: Callable[..., R], static: str | tuple = (), compiles_hastily: bool = False
) -> Callable[..., R]:
    """``jax.jit``, with a check of memory and the settings that only a direct call can choose.

    ``static`` names the arguments that are not arrays. A direct call that ``compiles_hastily``
    waits a third less at first on a CPU, and its elementwise work then takes several times as long.
    """
    parameters = list(inspect.signature(function).parameters)
    static_names = (static,) if isinstance(static, str) else static

    def with_check(settings: tuple, arrays: dict) -> R:
        program = _jit(function, settings, inline=True)
        require_traced_memory(program, arrays, largest_array(program.trace(arrays).jaxpr.jaxpr))
        return program(arrays)

    with_check.__name__ = function.__name__
    nested = jax.jit(with_check, static_argnums=0)

    @wraps(function)
    def call(*args: Any, **options: Any) -> R:
        arrays = dict(zip(parameters, args, strict=False)) | options
        settings = tuple((name, arrays.pop(name)) for name in static_names)
        if not is_direct():
            return nested(settings, arrays)
        leaves, structure = jax.tree.flatten(arrays)
        layout = structure, *map(jax.typeof, leaves)
        return _program(function, settings, compiles_hastily, *layout).run(arrays)

    return call


def _jit(function: Callable, settings: tuple, **options: Any) -> Any:
    """A new jitted function of one dict of arrays. What JAX caches for it is freed with it."""

    def with_settings(arrays: dict) -> Any:
        return function(**arrays, **dict(settings))

    with_settings.__name__ = function.__name__
    return jax.jit(with_settings, **options)


class _Program:
    """An entry point, for direct calls with arguments of one set of shapes and dtypes."""

    def __init__(self, function: Callable, settings: tuple, is_hasty: bool) -> None:
        self.jitted = _jit(function, settings, compiler_options=_direct_options(is_hasty))
        self.largest: int | None = None

    def run(self, arrays: dict) -> Any:
        if self.largest is None:
            self.largest = largest_array(self.jitted.trace(arrays).jaxpr.jaxpr)
            if self.largest > _LARGE_BYTES:
                # The compiler's scratch space would otherwise add to the peak of the run.
                self.jitted.lower(arrays).compile()
                return_freed_memory()
        if may_exceed_memory(self.largest):
            require_working_memory(self.jitted.lower(arrays).compile())
        with single_threaded_lapack():
            return jax.block_until_ready(self.jitted(arrays))


@lru_cache(_MOST_PROGRAMS)
def _program(function: Callable, settings: tuple, is_hasty: bool, *_layout: Hashable) -> _Program:
    return _Program(function, settings, is_hasty)
