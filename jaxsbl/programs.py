"""Compiling a user's function with the values that it reads now.

``jax.jit`` remembers a function by its identity, and so misses a change to a global, a closure or
an attribute. Here the function is traced on every call, which is quick because the package's own
functions stay cached. The numbers that it read become arguments, and what remains is compiled only
if no recent function had the same operations.
"""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.stages import Compiled

from jaxsbl.linalg import COMPILER_OPTIONS, is_direct, require_working_memory
from jaxsbl.model.parts import STATIC, pytree

_JITTED = type(jax.jit(lambda: None))

# These operations carry rules for grad or vmap, as functions that are new in every trace. Nothing
# transforms a finished program, so the rules cannot change what it computes.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"

_jaxpr_keys: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()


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
    jaxpr, values, output_shapes = _trace(function, args)
    constants = place(values)
    inputs = [*constants, *jax.tree.leaves(args)]

    # The cache holds no constant. JAX reuses its 32-bit copy of a NumPy array for as long as that
    # copy lives, so keeping one would hide a change made in place.
    slot = _cache_slot((_key(jaxpr), tuple(_types(inputs)), jax.dtypes.canonicalize_dtype(float)))
    if not slot:

        def run(*inputs: Any) -> list:
            return jax.core.eval_jaxpr(jaxpr, [], *inputs)

        # The name appears in profiles and in the log of compilations.
        run.__name__ = getattr(function, "func", function).__name__
        slot.append(jax.jit(run).lower(*inputs).compile(COMPILER_OPTIONS))
    require_working_memory(slot[0])
    return Program(slot[0], constants, _types(args), output_shapes)


@pytree
class Captured:
    """A function as a pytree, whose leaves are the numbers that it read when it was captured."""

    values: list
    operations: "_Operations" = field(metadata=STATIC)

    def __call__(self, *args: Any) -> Any:
        (result,) = jax.core.eval_jaxpr(self.operations.jaxpr, [], *self.values, *args)
        return result


@dataclass(frozen=True)
class _Operations:
    key: Hashable
    jaxpr: Jaxpr = field(compare=False)


def capture(function: Callable, *args: Any) -> tuple[Captured, Any]:
    """A function of arrays like ``args`` that gives one array, and the shape of that."""
    jaxpr, values, shape = _trace(without_jit(function), args)
    return Captured(values, _Operations(_key(jaxpr), jaxpr)), shape


def _trace(function: Callable, args: tuple) -> tuple[Jaxpr, list, Any]:
    # JAX has never seen this wrapper, so it has no old trace of it.
    traced, output_shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    return *_numbers_as_inputs(traced), output_shapes


def without_jit(function: Callable) -> Callable:
    """The function inside a ``jax.jit``, which would otherwise answer with its first trace."""
    while isinstance(function, _JITTED):
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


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


def _numbers_as_inputs(traced: ClosedJaxpr) -> tuple[Jaxpr, list]:
    """A jaxpr whose first inputs replace the constants and outermost scalars, and their values."""
    jaxpr = traced.jaxpr
    variables, values = list(jaxpr.constvars), list(traced.consts)

    def as_variable(operand: Any) -> Any:
        if not isinstance(operand, Literal) or not _is_number(operand.aval):
            return operand
        variables.append(Var(operand.aval))
        values.append(operand.val)
        return variables[-1]

    equations = [eqn.replace(invars=list(map(as_variable, eqn.invars))) for eqn in jaxpr.eqns]
    outputs = list(map(as_variable, jaxpr.outvars))
    inputs = [*variables, *jaxpr.invars]
    debug_info = jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], inputs, outputs, equations, jaxpr.effects, debug_info), values


def _is_number(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.number)


def _key(value: Any) -> Hashable:
    """A key for a jaxpr or any part of one. Parts with equal keys compute the same."""
    if isinstance(value, ClosedJaxpr):
        return _jaxpr_key(value.jaxpr), _key(value.consts)
    if isinstance(value, Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, tuple | list):
        return type(value), *map(_key, value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, _key(jax.random.key_data(value))
    if isinstance(value, jax.Array | np.ndarray | np.generic | float | complex):
        # Compare bytes, since 0.0 == -0.0 and NaN != NaN.
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        # What cannot be compared equals nothing, so that its program is compiled again.
        return object()
    # A host callback ends here, and so matches only a callback to the same function object.
    return value.__class__, value


def _jaxpr_key(jaxpr: Jaxpr) -> Hashable:
    # The large jaxprs, such as that of a fit, are the same objects in every trace.
    if jaxpr in _jaxpr_keys:
        return _jaxpr_keys[jaxpr]
    numbers: dict[Var, int] = {}

    def operands(atoms: Any) -> tuple:
        return tuple(
            (x.aval, _key(x.val) if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)))
            for x in atoms
        )

    parts: list = [operands(jaxpr.constvars), operands(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params = sorted(eqn.params.items())
        if eqn.primitive.name in _WITH_RULES:
            params = [(name, x) for name, x in params if isinstance(x, Jaxpr | ClosedJaxpr)]
        parts += eqn.primitive, eqn.ctx, _key(params), operands(eqn.invars), operands(eqn.outvars)
    # A frozenset remembers its hash, which a tuple would compute again for every lookup.
    _jaxpr_keys[jaxpr] = frozenset([(*parts, operands(jaxpr.outvars))])
    return _jaxpr_keys[jaxpr]
