"""The search for significant sources, in turn with learning the noise.

It starts from too many sources and too low a noise. The other way round, the noise would absorb the
weaker sources, and so raise the threshold that they must pass.
"""

import warnings
from typing import Any, NamedTuple

import mne
import numpy as np
from scipy.fft import dct

from jaxsbl.meeg.artefacts import Artefact, strongest_artefact, without_misfit
from jaxsbl.meeg.fields import LeadFields
from jaxsbl.meeg.model import HeadModel
from jaxsbl.meeg.noise import Noise, NoiseModel
from jaxsbl.meeg.recordings import Measured, shortened
from jaxsbl.meeg.refinement import correlated, refit, reoriented, with_best_source
from jaxsbl.meeg.sensors import describe_sensors
from jaxsbl.meeg.significance import Counts, Leftover, baseline_excess, leftover, worth
from jaxsbl.meeg.sources import Scene, Sources, State, gain_of, no_sources
from jaxsbl.meeg.spectrum import frequency_weights
from jaxsbl.meeg.variances import fit_variances
from jaxsbl.model.status import ConvergenceWarning
from jaxsbl.solvers.newton import Newton

_ADDED_AT_ONCE = 8
# The rounds after which only more sources are a reason to go on, and after which nothing is.
_USUAL_ROUNDS, _MOST_ROUNDS = 4, 8
_MOST_ARTEFACTS = 5
# The start keeps this share of a background that has absorbed the sources.
_FIRST_BACKGROUND = 0.3
# A source with the time course of a clear source needs only this share of the gain, since chance
# has had no time course to choose. A clear source has this many times the gain that it needs.
_COHERENT, _CLEAR = 0.55, 4
# Each other source that is not clear may be a peak of the noise, without which the leftover looks
# too even. It raises the gain that is needed by this share.
_DOUBTFUL = 0.12
# Dividing a source that is significant in two is a far smaller search than adding one, and needs
# this share of the gain. Without its other half, a source moves by this share of their distance.
_DIVIDING, _MERGING = 0.55, 0.2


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
        if artefact.is_overwhelming:
            sensors = sensors.without(data @ artefact.course[:, None])
        artefacts, data = [*artefacts, artefact], artefact.weighted(data)

    left = leftover(state, counts)
    for done in range(1, _MOST_ROUNDS + 1):
        weighted = without_misfit(state, left, data)
        if measured.is_in_order:
            weighted = dct(weighted, norm="ortho")
            weighted *= frequency_weights(left.probes @ state.scene.whitener @ weighted)
        weighted = shortened(weighted)
        state = reoriented(state.with_data(weighted), left.turning_ratio)
        noise = model.learn(noise, weighted, _atoms(state))
        before = state.sources.size
        state = Scene(lead_fields, model.whitener(noise), weighted).state(state.sources)
        left = leftover(state, counts)
        state = _grown(refit(state, left.turning_ratio, left.tol), left)
        state, left = _pruned(state, counts, model.full_covariance)
        change = state.sources.size - before
        if (change == 0 and done > 1) or (change < 0 and done >= _USUAL_ROUNDS):
            break

    state = refit(state, left.turning_ratio, left.tol / 100)
    root = shortened(measured.root)
    as_given = reoriented(state.with_data(root), left.turning_ratio)
    if artefacts:
        patterns = [
            each.pattern(measured.root, _atoms(as_given), as_given, left) for each in artefacts
        ]
        sensors = sensors.without(np.transpose(patterns))
        model = NoiseModel(sensors, lead_fields.scanned_gain, root, counts.most)
    noise = model.learn(noise, root, _atoms(as_given))
    return Found(correlated(state, left.samples, left.tol / 100), left, model, noise)


def _start(
    lead_fields: LeadFields, model: NoiseModel, root: np.ndarray, counts: Counts
) -> tuple[Noise, State]:
    """The noise as if there were no sources, and every source that might be one."""
    noise = model.learn(model.first_guess(), root, root[:, :0])
    sources = no_sources(lead_fields.model.orientations)
    while True:
        whitener = model.whitener(noise.with_background(_FIRST_BACKGROUND))
        state = Scene(lead_fields, whitener, root).state(sources)
        # The sources are still in the leftover, so its own level and samples would hide them.
        hopeful = leftover(state, counts)._replace(level=1, samples=min(counts.most, len(root)))
        if not lead_fields.is_movable(lead_fields.allowed).all():
            state = min(state, _dense_start(state.scene, hopeful), key=lambda x: x.cost)
        state = _grown(refit(state, hopeful.turning_ratio, hopeful.tol), hopeful)
        # The background falls as sources leave it, which may uncover more. Real noise always has
        # more to uncover, so after a few sources it takes a crowded background to go on.
        is_few = state.sources.size < _ADDED_AT_ONCE
        if state.sources.size <= sources.size or not (is_few or model.is_crowded(noise)):
            return noise, state
        noise, sources = model.learn(noise, root, _atoms(state)), state.sources
        if not (is_few or model.is_crowded(noise)):
            return noise, state


def _dense_start(scene: Scene, left: Leftover) -> State:
    """The strongest sources of a sparse Bayesian fit of all the scanned vertices.

    Adding one source at a time goes wrong for correlated sources unless they can slide into place.
    """
    (fields, moments), data = scene.scanned, scene.data * np.sqrt(scene.data.shape[1])
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        dictionary = fields.reshape(-1, len(data)).T
        gamma = fit_variances(
            dictionary, data, 1.0, fields.shape[1], Newton(0.01), stacklevel=1
        ).gamma
    chosen = np.argsort(-gamma)[: min(2 * _ADDED_AT_ONCE, len(data) // 4)]
    chosen = chosen[gain_of(1 + fields.shape[1] * gamma[chosen]) > left.least_gain]
    locations = scene.lead_fields.scanned[chosen]
    moments = moments[chosen] * np.sqrt(gamma[chosen, None, None])
    sources = Sources(locations, scene.lead_fields.places[locations], moments)
    return reoriented(scene.state(sources), left.turning_ratio)


def _atoms(state: State) -> np.ndarray:
    """The atoms before whitening."""
    sources = state.sources
    fields = state.scene.lead_fields.at(sources.locations, sources.positions)[:, 0]
    return (sources.moments @ fields)[state.is_used].T


def _grown(state: State, left: Leftover) -> State:
    """Add the best sources one at a time, while they might be significant."""
    least = _DIVIDING * left.least_gain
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


def _pruned(state: State, counts: Counts, covariance: np.ndarray) -> tuple[State, Leftover]:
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
            if worth(state, source, without) < needed:
                # What a strong source's satellite fitted is not noise, and must not raise the
                # threshold of the other sources.
                is_misfit |= without.cost - state.cost > _CLEAR * needed
                state, left = without, left if is_misfit else leftover(without, counts)
                break
        else:
            return state, left
