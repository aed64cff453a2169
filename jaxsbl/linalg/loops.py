"""Loops that say how an accelerator should run them. On a CPU each is a plain ``while_loop``.

`lockstep` merges nested loops into one, and has to be told which to merge and at what pace. It
works on a traced program, so the pace travels as the name of the value that the loop tests.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr

from jaxsbl.linalg.devices import is_for_batch, on_accelerator
from jaxsbl.linalg.products import select

T = TypeVar("T")

_PACE = "jaxsbl_pace_"


def pace_of(test: Jaxpr) -> int | None:
    """The pace that `paced_loop` recorded in the traced test of a loop, if any."""
    names = (str(eqn.params["name"]) for eqn in test.eqns if eqn.primitive.name == "name")
    return next((int(name.removeprefix(_PACE)) for name in names if name.startswith(_PACE)), None)


def paced_loop(
    unfinished: Callable[[T], Any], advance: Callable[[T], T], first: T, pace: int | None
) -> T:
    """``lax.while_loop``, which in a batch on an accelerator merges into the loop around it.

    It then takes ``pace`` turns in each turn of that loop, whether or not they are needed. So the
    pace should be about the number of turns that cost as much as the rest of the outer turn, and no
    more than are usual. With None it stays apart, and the batch waits there for its slowest member.
    """
    if pace is None or not is_for_batch():
        return lax.while_loop(unfinished, advance, first)
    return lax.while_loop(
        lambda state: checkpoint_name(unfinished(state), f"{_PACE}{pace}"), advance, first
    )


def brief_loop(
    unfinished: Callable[[T], Any], advance: Callable[[T], T], first: T, usual: int, pace: int
) -> T:
    """`paced_loop`, for an innermost loop that seldom takes fewer than its ``usual`` turns.

    Outside a batch, an accelerator takes those without waiting for the host to test them.
    """

    def unless_finished(_turn: Array, state: T) -> T:
        return select(unfinished(state), advance(state), state)

    if on_accelerator() and not is_for_batch():
        first = lax.fori_loop(0, usual, unless_finished, first)
    return paced_loop(unfinished, advance, first, pace)


@jax.custom_batching.custom_vmap
def in_any_member(flag: Array) -> Array:
    """Whether a flag is set in any member of the enclosing ``vmap``s, or else the flag itself.

    The result is not batched, so a ``cond`` on it stays a branch, and does not run both sides.
    """
    return flag


@in_any_member.def_vmap
def _over_members(size: int, mapped: list, flags: Array) -> tuple[Array, bool]:
    return in_any_member(jnp.any(flags)), False
