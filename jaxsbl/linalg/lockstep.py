"""Rewriting a solver's nested loops as one flat loop, for a batch on an accelerator.

Under a plain ``vmap``, every loop at every depth runs until its slowest member is done, with a wait
for the host at each turn, and every branch runs both of its sides. Here the function is traced for
one member, and replayed with a flag that says whether the member is at this point of the program:

- A loop with a pace (see `loops`) merges into the loop around it. It takes that many turns, with no
  test. A member that needs more *pauses* there, and resumes in the next outer turn, while the
  others go on. So the batch takes about as many turns as its slowest member would alone.
- Any other loop runs until no member is left in it. Members that are elsewhere do not prolong it.
- A costly side of a branch is skipped if no member takes it, except within a merged loop.

All the arithmetic is still done for every member, and the flags only choose whose results are kept.
So each member gets the result that it would get alone, and the solvers need know nothing of this.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.extend.core.primitives import cond_p, dot_general_p, jit_p, while_p

from jaxsbl.linalg.devices import tracing_for_batch
from jaxsbl.linalg.loops import in_any_member, pace_of
from jaxsbl.linalg.narrowing import loop_over_members
from jaxsbl.linalg.products import select

R = TypeVar("R")


def in_lockstep(function: Callable[..., R], *args: Any) -> R:
    """``function(*args)``, in a form for ``vmap`` on an accelerator. It has no derivative."""
    with tracing_for_batch():
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    inputs = jax.tree.leaves(args)
    whole = _Sequence(program, [True] * len(inputs), _Within.NO_LOOP)
    outputs = whole.visit(inputs, whole.blank(), jnp.array(True)).outputs
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


class _Within(Enum):
    """The kind of the nearest loop around a part of the program."""

    NO_LOOP = auto()
    OWN_LOOP = auto()
    MERGED_LOOP = auto()


class _Visit(NamedTuple):
    outputs: list
    """They are meaningful only if the member ``is_through``."""
    memory: Any
    is_through: Array
    """Whether the member reached the end of the part in this visit."""


class _Part(Protocol):
    """A part of a program that holds a loop or a branch.

    Each is built with a flag for each input, which says whether that is *steady*: the same in
    every turn of the flat loop, and so never in need of being remembered.
    """

    pauses: bool
    """Whether a member can still be inside when a visit ends."""
    needed_later: list[bool]
    """Which inputs a member reads after a pause, so that the caller must keep them as they were."""

    def blank(self) -> Any:
        """The memory of a part that no member is inside."""

    def visit(self, inputs: list, memory: Any, enters: Array) -> _Visit:
        """Advance a member that ``enters`` now, or that paused inside during an earlier visit."""


class _Sequence:
    """The equations of a traced function, in order."""

    def __init__(self, program: ClosedJaxpr, is_steady: Sequence[bool], within: _Within) -> None:
        self.program, jaxpr = program, program.jaxpr
        steady = {
            *jaxpr.constvars,
            *(x for x, yes in zip(jaxpr.invars, is_steady, strict=True) if yes),
        }
        self.parts: dict[int, _Part] = {}
        for number, eqn in enumerate(jaxpr.eqns):
            flags = [isinstance(x, Literal) or x in steady for x in eqn.invars]
            if (part := _part_of(eqn, flags, within)) is not None:
                self.parts[number] = part
            elif all(flags):
                steady.update(eqn.outvars)

        lasting = self._read_after_a_pause()
        self.pauses = any(part.pauses for part in self.parts.values())
        self.needed_later = [x in lasting for x in jaxpr.invars]
        computed = (x for eqn in jaxpr.eqns for x in eqn.outvars)
        kept = (x for x in computed if x in lasting and x not in steady)
        self.slots = {variable: slot for slot, variable in enumerate(kept)}

    def _read_after_a_pause(self) -> set[Var]:
        """The variables that are set before a place where a member can pause, and read after it."""
        jaxpr = self.program.jaxpr
        live, lasting = _variables(jaxpr.outvars), set()
        for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
            live -= set(eqn.outvars)
            if (part := self.parts.get(number)) is not None and part.pauses:
                pairs = zip(eqn.invars, part.needed_later, strict=True)
                lasting |= live | _variables([x for x, is_needed in pairs if is_needed])
            live |= _variables(eqn.invars)
        return lasting

    def blank(self) -> tuple[list, dict]:
        return _zeros(list(self.slots)), {key: part.blank() for key, part in self.parts.items()}

    def visit(self, inputs: list, memory: tuple[list, dict], enters: Array) -> _Visit:
        jaxpr, kept, inner, is_here = self.program.jaxpr, list(memory[0]), dict(memory[1]), enters
        values = dict(zip(jaxpr.constvars, self.program.consts, strict=True))
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for number, eqn in enumerate(jaxpr.eqns):
            operands = [read(x) for x in eqn.invars]
            if number in self.parts:
                results, inner[number], is_here = self.parts[number].visit(
                    operands, inner[number], is_here
                )
            else:
                results = _evaluate(eqn, operands)
            for variable, value in zip(eqn.outvars, results, strict=True):
                if (slot := self.slots.get(variable)) is not None:
                    kept[slot] = jnp.where(is_here, value, kept[slot])
                values[variable] = value if slot is None else kept[slot]
        outputs = [jnp.asarray(read(x), x.aval.dtype) for x in jaxpr.outvars]
        return _Visit(outputs, (kept, inner), is_here)


class _Looping(NamedTuple):
    carry: list
    body: Any
    """The memory of the loop's body."""
    is_inside: Array
    is_at_top: Array
    """Whether the member is about to start a turn, and has not paused in the middle of one."""


class _Loop:
    """A ``while_loop``, which is merged into the loop around it or else runs to its end."""

    def __init__(self, eqn: JaxprEqn, is_steady: Sequence[bool], within: _Within) -> None:
        self.test, self.carried = eqn.params["cond_jaxpr"], eqn.outvars
        self.for_test = eqn.params["cond_nconsts"]
        self.constants = self.for_test + eqn.params["body_nconsts"]
        self.pace = None if within is _Within.NO_LOOP else pace_of(self.test.jaxpr)
        self.pauses = self.pace is not None
        self.needed_later = [number < self.constants for number in range(len(eqn.invars))]
        steady = [x or not self.pauses for x in is_steady[self.for_test : self.constants]]
        self.body = _Sequence(
            eqn.params["body_jaxpr"],
            steady + [False] * len(self.carried),
            _Within.MERGED_LOOP if self.pauses else _Within.OWN_LOOP,
        )

    def _nobody_inside(self) -> _Looping:
        return _Looping(_zeros(self.carried), self.body.blank(), jnp.array(False), jnp.array(False))

    def blank(self) -> _Looping | None:
        return self._nobody_inside() if self.pauses else None

    def _goes_on(self, constants: list, carry: list) -> Array:
        inputs = *constants[: self.for_test], *carry
        return jax.core.eval_jaxpr(self.test.jaxpr, self.test.consts, *inputs)[0]

    def _turn(self, constants: list, state: _Looping) -> _Looping:
        inputs = [*constants[self.for_test :], *state.carry]
        moved, body, has_turned = self.body.visit(inputs, state.body, state.is_at_top)
        carry = select(has_turned, moved, state.carry)
        goes_on = self._goes_on(constants, carry)
        is_inside = state.is_inside & (goes_on | ~has_turned)
        return _Looping(carry, body, is_inside, is_at_top=has_turned & goes_on)

    def visit(self, inputs: list, memory: _Looping | None, enters: Array) -> _Visit:
        inputs = [jnp.asarray(x) for x in inputs]
        constants, first = inputs[: self.constants], inputs[self.constants :]
        starts, before = enters & self._goes_on(constants, first), memory or self._nobody_inside()
        carry = first if memory is None else select(enters, first, before.carry)
        state = _Looping(carry, before.body, before.is_inside | starts, before.is_at_top | starts)

        if self.pace is not None:
            state = _repeat(self.pace, lambda state: self._turn(constants, state), state)
            return _Visit(state.carry, state, (enters | before.is_inside) & ~state.is_inside)
        # Only a flat loop holds enough of the work to be worth compiling at several widths.
        state = loop_over_members(
            lambda state: state.is_inside, self._turn, constants, state, narrows=self.body.pauses
        )
        return _Visit(state.carry, None, enters)


class _Choice:
    """A ``cond`` or a ``switch``."""

    def __init__(self, eqn: JaxprEqn, is_steady: Sequence[bool], within: _Within) -> None:
        programs = eqn.params["branches"]
        self.sides = [_Sequence(program, is_steady[1:], within) for program in programs]
        self.results, self.pauses = eqn.outvars, any(side.pauses for side in self.sides)
        needs = zip(*(side.needed_later for side in self.sides), strict=True)
        self.needed_later = [False, *map(any, needs)]
        # Skipping costs a wait for the host. A merged loop repeats too often to pay for that.
        self.may_skip = [
            within is not _Within.MERGED_LOOP and not side.pauses and _is_costly(program.jaxpr)
            for side, program in zip(self.sides, programs, strict=True)
        ]

    def blank(self) -> list:
        return [side.blank() for side in self.sides]

    def visit(self, inputs: list, memory: list, enters: Array) -> _Visit:
        index, *operands = inputs
        visits = [
            self._visit_side(number, operands, memory[number], enters & (index == number))
            for number in range(len(self.sides))
        ]
        outputs = visits[0].outputs
        for visit in visits[1:]:
            outputs = select(visit.is_through, visit.outputs, outputs)
        is_through = reduce(or_, (visit.is_through for visit in visits)) if self.pauses else enters
        return _Visit(outputs, [visit.memory for visit in visits], is_through)

    def _visit_side(self, number: int, inputs: list, memory: Any, enters: Array) -> _Visit:
        side = self.sides[number]
        if not self.may_skip[number]:
            return side.visit(inputs, memory, enters)
        outputs = lax.cond(
            in_any_member(enters),
            lambda: side.visit(inputs, memory, enters).outputs,
            lambda: _zeros(self.results),
        )
        return _Visit(outputs, memory, enters)


def _part_of(eqn: JaxprEqn, is_steady: Sequence[bool], within: _Within) -> _Part | None:
    """None for an equation that is left to ``vmap``, as a ``scan`` is with all that it holds."""
    if eqn.primitive is while_p:
        return _Loop(eqn, is_steady, within)
    if eqn.primitive is cond_p and not eqn.params.get("branches_platforms"):
        return _Choice(eqn, is_steady, within)
    if eqn.primitive is jit_p:
        called = _Sequence(eqn.params["jaxpr"], is_steady, within)
        return called if called.parts else None
    return None


def _is_costly(jaxpr: Jaxpr) -> bool:
    """Whether a traced function holds a product or a loop."""
    return any(
        eqn.primitive in (dot_general_p, while_p)
        or any(map(_is_costly, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _repeat(times: int, turn: Callable[[R], R], state: R) -> R:
    """A loop whose length is known, and which a device therefore runs without waiting."""
    return turn(state) if times == 1 else lax.fori_loop(0, times, lambda _, x: turn(x), state)


def _evaluate(eqn: JaxprEqn, operands: list) -> list:
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _variables(atoms: Sequence[Any]) -> set[Var]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _zeros(variables: Sequence[Any]) -> list[Array]:
    return [jnp.zeros(x.aval.shape, x.aval.dtype) for x in variables]
