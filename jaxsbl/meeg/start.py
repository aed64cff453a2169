"""The start of the search: too many sources, and too low a noise.

The other way round, the noise would absorb the weaker sources, and so raise the threshold that they
must pass.
"""

import warnings

import numpy as np

from jaxsbl.meeg.fields import LeadFields
from jaxsbl.meeg.noise import Noise, NoiseModel
from jaxsbl.meeg.refinement import refit, reoriented
from jaxsbl.meeg.selection import ADDED_AT_ONCE, grown
from jaxsbl.meeg.significance import Counts, Leftover, leftover
from jaxsbl.meeg.sources import Scene, Sources, State, gain_of, no_sources
from jaxsbl.meeg.variances import fit_variances
from jaxsbl.model.status import ConvergenceWarning
from jaxsbl.solvers.newton import Newton

# The start keeps this share of a background that has absorbed the sources.
_FIRST_BACKGROUND = 0.3


def generous_start(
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
        state = grown(refit(state, hopeful.turning_ratio, hopeful.tol), hopeful)
        # The background falls as sources leave it, which may uncover more. Real noise always has
        # more to uncover, so after a few sources it takes a crowded background to go on.
        is_few = state.sources.size < ADDED_AT_ONCE
        if state.sources.size <= sources.size or not (is_few or model.is_crowded(noise)):
            return noise, state
        noise, sources = model.learn(noise, root, state.sensor_atoms), state.sources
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
    chosen = np.argsort(-gamma)[: min(2 * ADDED_AT_ONCE, len(data) // 4)]
    chosen = chosen[gain_of(1 + fields.shape[1] * gamma[chosen]) > left.least_gain]
    locations = scene.lead_fields.scanned[chosen]
    moments = moments[chosen] * np.sqrt(gamma[chosen, None, None])
    sources = Sources(locations, scene.lead_fields.places[locations], moments)
    return reoriented(scene.state(sources), left.turning_ratio)
