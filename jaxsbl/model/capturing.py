"""Tracing a user's function with the values that it reads now.

``jax.jit`` remembers a function by its identity, and so misses a change to a global, a closure or
an attribute. Here the function is traced on every call, which is quick because the package's own
functions stay cached. The numbers that it read become arguments, and what remains is compiled only
if no recent function had the same operations.
"""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxsbl.model.parts import STATIC, pytree

_JITTED = type(jax.jit(lambda: None))

# These operations carry rules for grad or vmap, as functions that are new in every trace. Nothing
# transforms a finished program, so the rules cannot change what it computes.
_WITH_RULES = "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"

_jaxpr_keys: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()


@pytree
class Captured:
    """A function as a pytree, whose leaves are the numbers that it read when it was captured."""

    values: list
    operations: "_Operations" = field(metadata=STATIC)

    def __call__(self, *args: Any) -> Any:
        (result,) = jax.core.eval_jaxpr(self.operations.jaxpr, [], *self.values, *args)
        return result

    @property
    def input(self) -> Any:
        """The shape and dtype of its last argument."""
        return self.operations.jaxpr.invars[-1].aval

    @property
    def output(self) -> Any:
        """The shape and dtype of its result."""
        return self.operations.jaxpr.outvars[0].aval


@dataclass(frozen=True)
class _Operations:
    key: Hashable
    jaxpr: Jaxpr = field(compare=False)


def capture(function: Callable, *args: Any) -> tuple[Captured, Any]:
    """A function of arrays like ``args`` that gives one array, and the shape of that."""
    jaxpr, values, shape = trace_current(without_jit(function), args)
    return Captured(values, _Operations(program_key(jaxpr), jaxpr)), shape


def trace_current(function: Callable, args: tuple) -> tuple[Jaxpr, list, Any]:
    """A jaxpr whose first inputs are the numbers read, those numbers, and the output's shapes."""
    # JAX has never seen this wrapper, so it has no old trace of it.
    traced, output_shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    return *_numbers_as_inputs(traced), output_shapes


def without_jit(function: Callable) -> Callable:
    """The function inside a ``jax.jit``, which would otherwise answer with its first trace."""
    while isinstance(function, _JITTED):
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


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


def program_key(value: Any) -> Hashable:
    """A key for a jaxpr or any part of one. Parts with equal keys compute the same."""
    if isinstance(value, ClosedJaxpr):
        return _jaxpr_key(value.jaxpr), program_key(value.consts)
    if isinstance(value, Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, tuple | list):
        return type(value), *map(program_key, value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value.dtype, program_key(jax.random.key_data(value))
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
            (
                x.aval,
                program_key(x.val)
                if isinstance(x, Literal)
                else numbers.setdefault(x, len(numbers)),
            )
            for x in atoms
        )

    parts: list = [operands(jaxpr.constvars), operands(jaxpr.invars)]
    for eqn in jaxpr.eqns:
        params = sorted(eqn.params.items())
        if eqn.primitive.name in _WITH_RULES:
            params = [(name, x) for name, x in params if isinstance(x, Jaxpr | ClosedJaxpr)]
        parts += (
            eqn.primitive,
            eqn.ctx,
            program_key(params),
            operands(eqn.invars),
            operands(eqn.outvars),
        )
    # A frozenset remembers its hash, which a tuple would compute again for every lookup.
    _jaxpr_keys[jaxpr] = frozenset([(*parts, operands(jaxpr.outvars))])
    return _jaxpr_keys[jaxpr]
