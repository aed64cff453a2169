"""Strong patterns that no source explains, such as blinks.

An artefact is noise with a time course of its own. The search gives that time course a lower
weight, and does not remove it, because a real source may share it. Once the sources are known, what
they leave along it is the artefact's pattern, which is removed as by a signal-space projector.
"""

from typing import NamedTuple

import numpy as np

from jaxsbl.meeg.significance import Leftover
from jaxsbl.meeg.sources import State, visible

_MOST = 4
# An artefact has this many times the power that noise gives its strongest principal component.
_OUTSTANDING = 5
# With fewer independent samples of noise than this, any of them may stand out.
_LEAST_SAMPLES = 4
# Sources leave at least this share of an artefact's power. A wrong head model leaves far less.
_UNEXPLAINED = 0.25
# A pattern is a source's if one dipole explains this share of it.
_DIPOLAR = 0.93
# A source whose time course is weighted down keeps this many times the power of the noise.
_KEPT = 100
# An overwhelming artefact has a weight below the first, and an unexplained share above the second.
_FAINT, _ALONE = 0.15, 0.8


class Artefact(NamedTuple):
    course: np.ndarray
    """Of unit norm, with an entry for each column of the data."""
    weight: float
    """The factor that makes it as weak as the noise."""
    is_overwhelming: bool
    """Whether it hides the sources. Their fields then leak into its time course, so its pattern
    must be removed before the search."""

    def weighted(self, data: np.ndarray) -> np.ndarray:
        return data - (1 - self.weight) * np.outer(data @ self.course, self.course)

    def pattern(self, data: np.ndarray, state: State, left: Leftover) -> np.ndarray:
        """The data along the time course, less the posterior mean of the sources' fields."""
        along = data @ self.course
        whitened = state.scene.whitener @ along
        # A time course has 1 / samples of an atom's power. The probes measure this one's noise.
        ridge = left.samples * np.sum((left.probes @ whitened) ** 2) * np.eye(len(state.owners))
        return along - state.sensor_atoms @ np.linalg.solve(
            state.atoms.T @ state.atoms + ridge, state.atoms.T @ whitened
        )


def strongest_artefact(state: State) -> Artefact | None:
    """Given a generous fit of sources.

    A field from outside the source space is imitated by several dipoles that press against its
    boundary, so those do not count as an explanation.
    """
    scene, sources = state.scene, state.sources
    is_inside = ~scene.lead_fields.is_at_boundary(sources.locations, sources.positions)
    atoms = state.atoms[:, is_inside[state.owners]]
    left = scene.data - atoms @ (atoms.T @ state.residual)
    patterns, strengths, courses = np.linalg.svd(left, full_matrices=False)
    count = _outstanding(strengths**2, len(left))
    # Only the part of an artefact that lead fields can see is a danger to the sources.
    seen = np.sum((scene.sensitivity @ patterns) ** 2, axis=0) * strengths**2
    dipoles = np.concatenate([scene.scanned.fields, visible(state.fields[:, 0]).fields])
    for index in range(count):
        typical = np.average(seen[count:], weights=strengths[count:] ** 2)
        whole = scene.data @ courses[index]
        unexplained = strengths[index] ** 2 / (whole @ whole)
        both = np.column_stack([patterns[:, index], whole / np.linalg.norm(whole)])
        # If what is left is nearly all of the pattern, or more, the sources inside only correct
        # those at the boundary, and the whole pattern is the one to judge.
        of_left, of_whole = np.sum((dipoles @ both) ** 2, axis=1).max(axis=0)
        dipolarity = of_whole if unexplained > _ALONE else max(of_left, of_whole)
        is_strong = seen[index] > _OUTSTANDING * typical
        if is_strong and unexplained > _UNEXPLAINED and dipolarity < _DIPOLAR:
            weight = np.sqrt(typical / seen[index])
            return Artefact(courses[index], weight, weight < _FAINT and unexplained > _ALONE)
    return None


def without_misfit(state: State, left: Leftover, data: np.ndarray) -> np.ndarray:
    """The data, with less weight on time courses along which the sources leave far too much.

    What a strong source leaves, if its lead field is a little wrong, would otherwise set the
    threshold for sources that have nothing in common with it.
    """
    whitened = state.scene.whitener @ data
    _, strengths, courses = np.linalg.svd(left.probes @ whitened, full_matrices=False)
    count = _outstanding(strengths**2, left.directions)
    powers, rest, courses = strengths[:count] ** 2, strengths[count:] ** 2, courses[:count]
    signals = np.sum((whitened @ courses.T) ** 2, axis=0)
    squares = np.maximum(rest.max(initial=0) / powers, _KEPT * max(rest.sum(), 1) / signals).clip(
        max=1
    )
    return data - data @ courses.T * (1 - np.sqrt(squares)) @ courses


def _outstanding(powers: np.ndarray, rank: float) -> int:
    """How many of some principal components are far above the edge of the noise that follows."""
    for count in range(min(_MOST, len(powers) - 1), 0, -1):
        rest = powers[count:]
        spread = np.sum(rest**2) / (rest.sum() ** 2 or 1)
        # This is Marchenko and Pastur's edge, for noise whose eigenvalues have that spread.
        edge = rest.sum() * (rank**-0.5 + max(spread - 1 / rank, 0) ** 0.5) ** 2
        if 0 < spread < 1 / _LEAST_SAMPLES and powers[count - 1] > _OUTSTANDING * edge:
            return count
    return 0
