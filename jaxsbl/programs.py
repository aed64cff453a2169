"""Compiling a user's function with the values that it reads now, and keeping recent programs."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
from jax.stages import Compiled

from jaxsbl.linalg import COMPILER_OPTIONS, is_direct, require_working_memory
from jaxsbl.model.capturing import program_key, trace_current


@dataclass(frozen=True)
class Program:
    """A compiled function, with the values that it read when it was traced."""

    compiled: Compiled
    constants: list
    input_types: list
    output_shapes: Any

    def accepts(self, *args: Any) -> bool:
        """Whether ``args`` have the shapes, dtypes and devices that it was compiled for."""
        return _types(args) == self.input_types

    def __call__(self, *args: Any) -> Any:
        outputs = self.compiled(*self.constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.output_shapes), outputs)


def compile_current(function: Callable, *args: Any, place: Callable = jax.device_put) -> Program:
    """Trace ``function(*args)``, and compile it unless a recent program is the same.

    ``place`` moves the values that the function reads to the devices that hold ``args``.
    """
    jaxpr, values, output_shapes = trace_current(function, args)
    constants = place(values)
    inputs = [*constants, *jax.tree.leaves(args)]

    # The cache holds no constant. JAX reuses its 32-bit copy of a NumPy array for as long as that
    # copy lives, so keeping one would hide a change made in place.
    slot = _cache_slot(
        (program_key(jaxpr), tuple(_types(inputs)), jax.dtypes.canonicalize_dtype(float))
    )
    if not slot:

        def run(*inputs: Any) -> list:
            return jax.core.eval_jaxpr(jaxpr, [], *inputs)

        # The name appears in profiles and in the log of compilations.
        run.__name__ = getattr(function, "func", function).__name__
        slot.append(jax.jit(run).lower(*inputs).compile(COMPILER_OPTIONS))
    require_working_memory(slot[0])
    return Program(slot[0], constants, _types(args), output_shapes)


def require_direct_call() -> None:
    """Raise under a transformation."""
    if not is_direct():
        raise ValueError(
            "monte_carlo and learn loop in Python, so they cannot run inside jit, vmap, grad or a "
            "trial. Call them outside; for repeats within a trial, use jax.vmap over "
            "jax.random.split(key, repeats)"
        )


@lru_cache(maxsize=16)
def _cache_slot(key: Hashable) -> list[Compiled]:
    """A list for the program with this key, which is empty until that has been compiled."""
    return []


def _types(arrays: Any) -> list:
    leaves = jax.tree.leaves(arrays)
    return [(x.shape, x.dtype, getattr(x, "sharding", None)) for x in leaves]
