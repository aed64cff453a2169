"""A loop over a batch that sheds its finished members, so that a few slow ones cost little."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg.loops import in_any_member
from jaxsbl.linalg.products import largest

T = TypeVar("T")

# Shapes are static, so each width of the batch compiles the loop's body again. The widths
# are therefore few and far apart.
_NARROWER, _MOST_WIDTHS = 8, 3
# With a state of fewer bytes, a turn takes as long as launching its kernels, whatever the width.
_LEAST_BYTES = 2**23


def loop_over_members(
    is_running: Callable[[T], Array],
    turn: Callable[[Any, T], T],
    fixed: Any,
    first: T,
    narrows: bool,
) -> T:
    """Repeat ``turn(fixed, state)`` while any member runs. It must leave the others as they are."""

    def until_all_finish(fixed: Any, state: T) -> T:
        return lax.while_loop(
            lambda state: in_any_member(is_running(state)), lambda state: turn(fixed, state), state
        )

    if not narrows:
        return until_all_finish(fixed, first)
    batchable = jax.custom_batching.custom_vmap(until_all_finish)

    @batchable.def_vmap
    def narrowing(size: int, mapped: list, fixed: Any, state: T) -> tuple[T, Any]:
        def for_each_member(is_mapped: bool, array: Array) -> Array:
            return array if is_mapped else jnp.broadcast_to(array, (size, *jnp.shape(array)))

        state = jax.tree.map(for_each_member, mapped[1], state)
        batch_turn = jax.vmap(turn, (jax.tree.map(lambda x: 0 if x else None, mapped[0]), 0))

        def finish(fixed: Any, state: T, narrower: list[int]) -> T:
            most_left = narrower[0] if narrower else 0
            state = lax.while_loop(
                lambda state: in_any_member(is_running(state).sum() > most_left),
                lambda state: batch_turn(fixed, state),
                state,
            )
            if not narrower:
                return state
            left = largest(is_running(state), most_left)
            own = jax.tree.map(lambda is_mapped, x: x[left] if is_mapped else x, mapped[0], fixed)
            rest = finish(own, jax.tree.map(lambda x: x[left], state), narrower[1:])
            return jax.tree.map(lambda x, y: x.at[left].set(y, unique_indices=True), state, rest)

        state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        last = finish(fixed, state, _narrower_widths(size, state_bytes))
        return last, jax.tree.map(lambda _: True, last)

    return batchable(fixed, first)


def _narrower_widths(size: int, state_bytes: int) -> list[int]:
    """The numbers of members to which a batch shrinks in turn."""
    factors = [_NARROWER**times for times in range(_MOST_WIDTHS - 1)]
    worthwhile = [x for x in factors if state_bytes > x * _LEAST_BYTES and size >= x * _NARROWER]
    return [size // (x * _NARROWER) for x in worthwhile]
