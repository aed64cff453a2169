"""Choosing the sources: add them one at a time, then drop those that are not needed.

A source is judged against the misfit that remains beside it, and not against the nominal noise. So
an error in the array's response raises the threshold by itself.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.doa.descent import Fitting, Refined, refine, unrefined
from jaxsbl.linalg import loop_until_stopped, select

_ADD, _DROP, _POLISH, _DONE = range(4)
# Of several equal sources, only the last explains much of what remains. So adding goes on past this
# many that are not significant, and for as long as the model is `Prospect.is_far_off`.
_PATIENCE = 2
_MOST_RESTARTS = 12


class Prospect(NamedTuple):
    """Whether a model is worth enlarging."""

    has_room: Array
    may_hide: Array
    """Whether what it leaves may be more than noise."""
    is_far_off: Array
    """Whether that is much of the signal."""


class Method(Fitting, Protocol):
    """A model of the sources, whose ``size`` is the number of its places that are in use."""

    def is_significant(self, smaller: Refined, larger: Refined) -> Array: ...
    def must_shrink(self, refined: Refined) -> ArrayLike: ...
    def prospect(self, refined: Refined) -> Prospect: ...
    def is_lost(self, refined: Refined) -> ArrayLike:
        """Whether the search seems to have gone astray, and is worth starting again."""

    def with_another(self, refined: Refined, attempt: Array) -> Any: ...
    def without_weakest(self, refined: Refined) -> Any: ...
    def to_polish(self, refined: Refined) -> Any:
        """The start of the last refinement."""

    def settled(self, refined: Refined) -> Refined:
        """After any choices that a refinement holds fixed have been made anew."""


class _Search(NamedTuple):
    candidate: Any
    phase: Array
    """Of the round that refines the candidate."""
    attempt: Array
    """How many times adding has started again from no sources."""
    previous: Refined
    best: Refined


def choose_sources(method: Method, empty: Any, is_wanted: ArrayLike = True) -> Refined:
    """The largest model whose weakest source is significant, or at once the empty one."""

    def advance(state: _Search) -> _Search:
        is_adding, is_last = state.phase == _ADD, state.phase == _POLISH
        trial = method.settled(refine(method, state.candidate, is_last))
        is_taken = _is_preferred(method, state, trial)
        best = select(is_taken, trial, state.best)

        has_room, may_hide, is_far_off = method.prospect(trial)
        is_patient = is_far_off | (trial.model.size <= best.model.size + _PATIENCE)
        adds = is_adding & has_room & (is_taken | (may_hide & is_patient))
        restarts = is_adding & ~adds & method.is_lost(best) & (state.attempt < _MOST_RESTARTS)
        drops = jnp.where(is_last, method.must_shrink(best), is_adding | is_taken)
        drops &= best.model.size > 0
        phase = jnp.select([adds | restarts, drops, is_last], [_ADD, _DROP, _DONE], _POLISH)

        def without_adding() -> Any:
            smaller = select(drops, method.without_weakest(best), method.to_polish(best))
            return select(restarts, empty, smaller)

        larger = partial(method.with_another, trial, state.attempt)
        candidate = lax.cond(adds, larger, without_adding)
        return _Search(candidate, phase.astype(jnp.int32), state.attempt + restarts, trial, best)

    nothing, phase = unrefined(method, empty), jnp.where(is_wanted, _ADD, _DONE).astype(jnp.int32)
    first, stop = _Search(empty, phase, jnp.int32(0), nothing, nothing), method.scene.problem.stop
    return loop_until_stopped(stop, lambda state: state.phase != _DONE, advance, first).best


def _is_preferred(method: Method, state: _Search, trial: Refined) -> Array:
    """Whether the model of a round replaces the best."""
    is_adding, best = state.phase == _ADD, state.best
    is_needed = method.is_significant(*select(is_adding, (state.previous, trial), (trial, best)))
    is_better = jnp.where(
        trial.model.size > best.model.size,
        method.is_significant(best, trial),
        method.is_lost(best) & jnp.logical_not(method.is_lost(trial)),
    )
    is_added = jnp.where(trial.model.size == 0, state.attempt == 0, is_needed & is_better)
    is_spared = ~is_needed | method.must_shrink(best)
    return jnp.where(is_adding, is_added, is_spared | (state.phase == _POLISH))
