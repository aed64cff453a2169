"""The search for significant sources, in turn with learning the noise.

After a generous start, which also shows any artefacts, each round weights the data in time, learns
the noise, moves the sources, adds some and drops some. The rounds end when the count stays.
"""

from typing import Any, NamedTuple

import mne
import numpy as np
from scipy.fft import dct

from jaxsbl.linalg.threads import single_threaded_lapack
from jaxsbl.meeg.artefacts import Artefact, strongest_artefact, without_misfit
from jaxsbl.meeg.fields import LeadFields
from jaxsbl.meeg.model import HeadModel
from jaxsbl.meeg.noise import Noise, NoiseModel
from jaxsbl.meeg.recordings import Measured, shortened
from jaxsbl.meeg.refinement import correlated, refit, reoriented
from jaxsbl.meeg.selection import grown, pruned
from jaxsbl.meeg.sensors import describe_sensors
from jaxsbl.meeg.significance import Counts, Leftover, leftover
from jaxsbl.meeg.sources import Scene, State
from jaxsbl.meeg.spectrum import frequency_weights
from jaxsbl.meeg.start import generous_start

# The rounds after which only more sources are a reason to go on, and after which nothing is.
_USUAL_ROUNDS, _MOST_ROUNDS = 4, 8
_MOST_ARTEFACTS = 5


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


# The matrices are small, and the idle threads of NumPy's and SciPy's BLAS would slow each other.
@single_threaded_lapack()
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
        noise, state = generous_start(lead_fields, model, weighted, counts)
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
        noise = model.learn(noise, weighted, state.sensor_atoms)
        before = state.sources.size
        state = Scene(lead_fields, model.whitener(noise), weighted).state(state.sources)
        left = leftover(state, counts)
        state = grown(refit(state, left.turning_ratio, left.tol), left)
        state, left = pruned(state, counts, model.full_covariance)
        change = state.sources.size - before
        if (change == 0 and done > 1) or (change < 0 and done >= _USUAL_ROUNDS):
            break

    state = refit(state, left.turning_ratio, left.tol / 100)
    root = shortened(measured.root)
    as_given = reoriented(state.with_data(root), left.turning_ratio)
    if artefacts:
        patterns = [each.pattern(measured.root, as_given, left) for each in artefacts]
        sensors = sensors.without(np.transpose(patterns))
        model = NoiseModel(sensors, lead_fields.scanned_gain, root, counts.most)
    noise = model.learn(noise, root, as_given.sensor_atoms)
    return Found(correlated(state, left.samples, left.tol / 100), left, model, noise)
