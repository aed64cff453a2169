"""Strong patterns that no source explains, such as blinks.

An artefact is noise with a time course of its own. The search gives that time course a lower weight,
and does not remove it, because a real source may share it. Once the sources are known, what they
leave along it is the artefact's pattern, which is projected out as a signal-space projector is.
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
_DIPOLAR = 0.85


class Artefact(NamedTuple):
    course: np.ndarray
    """Of unit norm, with an entry for each column of the data."""
    weight: float
    """The factor that makes it as weak as the noise."""

    def weighted(self, data: np.ndarray) -> np.ndarray:
        return data - (1 - self.weight) * np.outer(data @ self.course, self.course)

    def pattern(
        self, data: np.ndarray, atoms: np.ndarray, state: State, left: Leftover
    ) -> np.ndarray:
        """The data along the time course, less the posterior mean of some sources' fields.

        ``atoms`` are those of ``state`` before whitening.
        """
        along = data @ self.course
        whitened = state.scene.whitener @ along
        # Each time course has 1 / samples of an atom's power, and the probes measure this one's noise.
        ridge = left.samples * np.sum((left.probes @ whitened) ** 2) * np.eye(len(state.owners))
        return along - atoms @ np.linalg.solve(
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
        if (
            seen[index] > _OUTSTANDING * typical
            and strengths[index] ** 2 > _UNEXPLAINED * np.sum((scene.data @ courses[index]) ** 2)
            and np.sum((dipoles @ patterns[:, index]) ** 2, axis=1).max() < _DIPOLAR
        ):
            return Artefact(courses[index], np.sqrt(typical / seen[index]))
    return None


def _outstanding(powers: np.ndarray, rank: int) -> int:
    """How many of some principal components are far above the edge of the noise that follows."""
    for count in range(min(_MOST, len(powers) - 1), 0, -1):
        rest = powers[count:]
        spread = np.sum(rest**2) / (rest.sum() ** 2 or 1)
        # This is Marchenko and Pastur's edge, for noise whose eigenvalues have that spread.
        edge = rest.sum() * (rank**-0.5 + max(spread - 1 / rank, 0) ** 0.5) ** 2
        if 0 < spread < 1 / _LEAST_SAMPLES and powers[count - 1] > _OUTSTANDING * edge:
            return count
    return 0
