"""Choosing the sources: add them one at a time, then drop those that are not needed.

A source is judged against the misfit that remains beside it, and not against the nominal noise. So
an error in the array's response raises the threshold by itself.
"""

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
    def with_another(self, refined: Refined) -> Any: ...
    def without_weakest(self, refined: Refined) -> Any: ...
    def to_polish(self, refined: Refined) -> Any:
        """The start of the last refinement."""

    def settled(self, refined: Refined) -> Refined:
        """After any choices that a refinement holds fixed have been made anew."""


class _Search(NamedTuple):
    candidate: Any
    phase: Array
    """Of the round that refines the candidate."""
    previous: Refined
    best: Refined


def choose_sources(method: Method, empty: Any, is_wanted: ArrayLike = True) -> Refined:
    """The largest model whose weakest source is significant, or at once the empty one."""

    def advance(state: _Search) -> _Search:
        is_adding, is_last = state.phase == _ADD, state.phase == _POLISH
        trial = method.settled(refine(method, state.candidate, is_last))
        pair = select(is_adding, (state.previous, trial), (trial, state.best))
        is_needed = method.is_significant(*pair)
        is_better = is_needed & method.is_significant(state.best, trial)
        is_spared = ~is_needed | method.must_shrink(state.best)
        is_taken = jnp.where(is_adding, (trial.model.size == 0) | is_better, is_spared | is_last)
        best = select(is_taken, trial, state.best)

        has_room, may_hide, is_far_off = method.prospect(trial)
        is_patient = is_far_off | (trial.model.size <= best.model.size + _PATIENCE)
        adds = is_adding & has_room & (is_taken | (may_hide & is_patient))
        drops = jnp.where(is_last, method.must_shrink(best), is_adding | is_taken)
        drops &= best.model.size > 0
        phase = jnp.select([adds, drops, is_last], [_ADD, _DROP, _DONE], _POLISH)
        candidate = lax.cond(
            phase == _ADD,
            lambda: method.with_another(trial),
            lambda: select(phase == _DROP, method.without_weakest(best), method.to_polish(best)),
        )
        return _Search(candidate, phase.astype(jnp.int32), trial, best)

    nothing = unrefined(method, empty)
    phase = jnp.where(is_wanted, _ADD, _DONE).astype(jnp.int32)
    first, stop = _Search(empty, phase, nothing, nothing), method.scene.problem.stop
    return loop_until_stopped(stop, lambda state: state.phase != _DONE, advance, first).best
