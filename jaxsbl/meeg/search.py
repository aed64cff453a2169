"""The search for significant sources, in turn with learning the noise.

It starts from too many sources and too low a noise. The other way round, the noise would absorb the
weaker sources, and so raise the threshold that they must pass.
"""

from typing import Any, NamedTuple

import mne
import numpy as np
from scipy.fft import dct

from jaxsbl.meeg.artefacts import Artefact, strongest_artefact
from jaxsbl.meeg.fields import LeadFields
from jaxsbl.meeg.model import HeadModel
from jaxsbl.meeg.noise import Noise, NoiseModel
from jaxsbl.meeg.recordings import Measured, shortened
from jaxsbl.meeg.sensors import describe_sensors
from jaxsbl.meeg.significance import Counts, Leftover, baseline_excess, leftover, worth
from jaxsbl.meeg.sources import Scene, State, no_sources, refit, reoriented, with_best_source
from jaxsbl.meeg.spectrum import frequency_weights

_ADDED_AT_ONCE = 8
# The rounds after which only more sources are a reason to go on, and after which nothing is.
_USUAL_ROUNDS, _MOST_ROUNDS = 3, 8
_MOST_ARTEFACTS = 5
# The start keeps this share of a background that has absorbed the sources.
_FIRST_BACKGROUND = 0.3
# A source with the time course of a clear source needs only this share of the gain, since chance
# has had no time course to choose. A clear source has this many times the gain that it needs.
_COHERENT, _CLEAR = 0.55, 4
# Each other source that is not clear may be a peak of the noise, without which the leftover looks
# too even. It raises the gain that is needed by this share.
_DOUBTFUL = 0.12


class Found(NamedTuple):
    state: State
    """Of the data whose frequencies are weighted."""
    leftover: Leftover
    noise_model: NoiseModel
    noise: Noise
    """Of the data as it was given."""

    @property
    def set_aside(self) -> np.ndarray:
        """Which channels are flat, or contradict the rest."""
        return self.noise.is_bad | self.noise_model.sensors.flat


def find_sources(
    head: HeadModel, measured: Measured, noise_cov: mne.Covariance | None, rank: Any
) -> Found:
    """The significant sources, and the noise that they leave."""
    lead_fields, sensors = LeadFields(head), describe_sensors(head.info, measured, noise_cov, rank)
    counts = Counts(measured.samples, sensors.nfree)
    artefacts: list[Artefact] = []
    data = measured.root
    while True:
        weighted = shortened(data)
        model = NoiseModel(sensors, lead_fields.scanned_gain, weighted, counts.most)
        noise, state = _start(lead_fields, model, weighted, counts)
        artefact = strongest_artefact(state.with_data(data))
        if artefact is None or len(artefacts) == _MOST_ARTEFACTS:
            break
        artefacts, data = [*artefacts, artefact], artefact.weighted(data)

    left = leftover(state, counts)
    transform = dct(data, norm="ortho") if measured.is_in_order else None
    for done in range(1, _MOST_ROUNDS + 1):
        if transform is not None and done < _USUAL_ROUNDS:
            weights = frequency_weights(left.probes @ state.scene.whitener @ transform)
            weighted = shortened(transform * weights)
            state = reoriented(state.with_data(weighted), left.turning_ratio)
        noise = model.learn(noise, weighted, _atoms(state))
        before = state.sources.size
        state = Scene(lead_fields, model.whitener(noise), weighted).state(state.sources)
        left = leftover(state, counts)
        state = _grown(refit(state, left.turning_ratio, left.tol), left)
        state, left = _pruned(state, counts, model.full_covariance)
        if DEBUG:
            show(state, left, noise)
        change = state.sources.size - before
        if (change == 0 and done > 1) or (change < 0 and done >= _USUAL_ROUNDS):
            break

    state = refit(state, left.turning_ratio, left.tol / 100)
    root = shortened(measured.root)
    as_given = reoriented(state.with_data(shortened(data)), left.turning_ratio)
    if artefacts:
        patterns = [
            each.pattern(measured.root, _atoms(as_given), as_given, left) for each in artefacts
        ]
        sensors = sensors.without(np.transpose(patterns))
        model = NoiseModel(sensors, lead_fields.scanned_gain, root, counts.most)
    return Found(state, left, model, model.learn(noise, root, _atoms(as_given)))


def _start(
    lead_fields: LeadFields, model: NoiseModel, root: np.ndarray, counts: Counts
) -> tuple[Noise, State]:
    """The noise as if there were no sources, and every source that might be one."""
    noise = model.learn(model.first_guess(), root, root[:, :0])
    scene = Scene(lead_fields, model.whitener(noise.with_background(_FIRST_BACKGROUND)), root)
    state = scene.state(no_sources(lead_fields.model.orientations))
    # The sources are still in the leftover, so its own level and samples would hide them.
    hopeful = leftover(state, counts)._replace(level=1, samples=min(counts.most, len(root)))
    return noise, _grown(state, hopeful)


def _atoms(state: State) -> np.ndarray:
    """The atoms before whitening."""
    sources = state.sources
    fields = state.scene.lead_fields.at(sources.locations, sources.positions)[:, 0]
    return (sources.moments @ fields)[state.is_used].T


def _grown(state: State, left: Leftover) -> State:
    """Add the best sources one at a time, while they might be significant."""
    least = _COHERENT * left.least_gain
    for _ in range(_ADDED_AT_ONCE):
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


def _pruned(state: State, counts: Counts, covariance: np.ndarray) -> tuple[State, Leftover]:
    """Drop sources one at a time, weakest first, until all are significant."""
    while True:
        left = leftover(state, counts)
        others = [state.without(source) for source in range(state.sources.size)]
        gains = np.array([other.cost for other in others]) - state.cost
        is_doubtful = gains < _CLEAR * left.least_gain
        for source in np.argsort(gains):
            is_clear = ~is_doubtful & (gains > gains[source])
            needed = left.with_excess(baseline_excess(state, source, left, covariance)).least_gain
            needed *= (1 - (1 - _COHERENT) * state.coherence(source, is_clear))
            needed *= 1 + _DOUBTFUL * np.count_nonzero(np.delete(is_doubtful, source))
            without = refit(others[source], left.turning_ratio, max(left.tol, gains[source] / 1000))
            if DEBUG and worth(state, source, without) < 1.5*needed: print('  try',np.round(1e3*state.sources.positions[source]),'loo %.2f refit %.2f worth %.2f need %.2f thr %.2f'%(gains[source],without.cost-state.cost,worth(state,source,without),needed,left.least_gain))
            if worth(state, source, without) < needed:
                state = without
                break
        else:
            return state, left


DEBUG = False


def show(state, left, noise):
    print(
        noise.levels,
        "n %.1f d %.1f level %.2f gain %.2f"
        % (left.samples, left.directions, left.level, left.least_gain),
    )
    for k in range(state.sources.size):
        print(
            "    ",
            np.round(1e3 * state.sources.positions[k]),
            state.is_used[k].sum(),
            "%.1f nAm" % (1e9 * np.linalg.norm(state.sources.moments[k])),
            "%.2f" % (state.without(k).cost - state.cost),
        )
