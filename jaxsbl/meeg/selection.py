"""Adding the sources that may be significant, and dropping those that are not."""

import numpy as np

from jaxsbl.meeg.refinement import refit, with_best_source
from jaxsbl.meeg.significance import Counts, Leftover, baseline_excess, leftover, worth
from jaxsbl.meeg.sources import State

ADDED_AT_ONCE = 8
# A source with the time course of a clear source needs only this share of the gain, since chance
# has had no time course to choose. A clear source has this many times the gain that it needs.
_COHERENT, _CLEAR = 0.55, 4
# Each other source that is not clear may be a peak of the noise, without which the leftover looks
# too even. It raises the gain that is needed by this share.
_DOUBTFUL = 0.12
# Dividing a source that is significant in two is a far smaller search than adding one, and needs
# this share of the gain. Without its other half, a source moves by this share of their distance.
_DIVIDING, _MERGING = 0.55, 0.2


def grown(state: State, left: Leftover) -> State:
    """Add the best sources one at a time, while they might be significant."""
    least = _DIVIDING * left.least_gain
    for _ in range(ADDED_AT_ONCE):
        # The noise must keep most directions, or nothing would be left to judge the sources by.
        if 2 * (len(state.owners) + 1) > len(state.scene.data):
            break
        trial = with_best_source(state, left.turning_ratio)
        saved = state.cost - trial.cost
        if saved < least / 2:
            break
        # It is wasteful to polish what the next source will change.
        trial = refit(trial, left.turning_ratio, max(left.tol, saved / 20))
        if state.cost - trial.cost < least:
            break
        state = trial
    return state


def _is_division(state: State, source: int, without: State, left: Leftover) -> bool:
    """Whether dropping a source has merged it with another, into one that is clearly there."""
    before, after = state.sources.without(source).positions, without.sources.positions
    if not len(after) or len(after) != len(before):
        return False
    distances = np.linalg.norm(before - state.sources.positions[source], axis=1)
    nearest = int(np.argmin(distances))
    has_moved = np.linalg.norm(after[nearest] - before[nearest]) > _MERGING * distances[nearest]
    gain = without.without(nearest).cost - without.cost
    return bool(has_moved and gain > _CLEAR / 2 * left.least_gain)


def pruned(state: State, counts: Counts, covariance: np.ndarray) -> tuple[State, Leftover]:
    """Drop sources one at a time, weakest first, until all are significant."""
    left, is_misfit = leftover(state, counts), False
    while True:
        others = [state.without(source) for source in range(state.sources.size)]
        gains = np.array([other.cost for other in others]) - state.cost
        is_doubtful = gains < _CLEAR * left.least_gain
        for source in np.argsort(gains):
            without = refit(others[source], left.turning_ratio, max(left.tol, gains[source] / 1000))
            needed = left.with_excess(baseline_excess(state, source, left, covariance)).least_gain
            if _is_division(state, source, without, left):
                needed *= _DIVIDING
            else:
                is_clear = ~is_doubtful & (gains > gains[source])
                needed *= 1 - (1 - _COHERENT) * state.coherence(source, is_clear)
                needed *= 1 + _DOUBTFUL * np.count_nonzero(np.delete(is_doubtful, source))
            if worth(state, source, without, left) < needed:
                # What a strong source's satellite fitted is not noise, and must not raise the
                # threshold of the other sources.
                is_misfit |= without.cost - state.cost > _CLEAR * needed
                state, left = without, left if is_misfit else leftover(without, counts)
                break
        else:
            return state, left
