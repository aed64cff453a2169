"""The time courses of a few sources, as MNE's estimates, dipoles and residuals."""

from typing import Any, NamedTuple

import mne
import numpy as np

from jaxsbl.meeg.model import HeadModel
from jaxsbl.meeg.references import subtract_fields

# For each kind of source space, the class of a scalar estimate and that of a vector one.
_CLASSES = {
    "surface": (mne.SourceEstimate, mne.VectorSourceEstimate),
    "volume": (mne.VolSourceEstimate, mne.VolVectorSourceEstimate),
    "discrete": (mne.VolSourceEstimate, mne.VolVectorSourceEstimate),
    "mixed": (mne.MixedSourceEstimate, mne.MixedVectorSourceEstimate),
}


class Activity(NamedTuple):
    """The sources found in an evoked response."""

    evoked: mne.Evoked
    model: HeadModel
    whitener: np.ndarray
    locations: np.ndarray
    """The vertex nearest to each source, as an ascending index in the forward model."""
    positions: np.ndarray
    gain: np.ndarray
    """Their lead fields, of shape (channels, sources x orientations)."""
    courses: np.ndarray
    """In A·m, with a row for each column of ``gain``."""

    def by_source(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(self.locations), self.model.orientations, rows.shape[1])

    @property
    def moments(self) -> np.ndarray:
        """In head coordinates, of shape (sources, 3, times)."""
        axes = self.by_source(self.model.forward["source_nn"][self.model.columns(self.locations)])
        return axes.mT @ self.by_source(self.courses)

    @property
    def amplitudes(self) -> np.ndarray:
        """Signed for fixed orientations, and otherwise the moments' lengths."""
        return (
            self.courses if self.model.orientations == 1 else np.linalg.norm(self.moments, axis=1)
        )

    @property
    def orientations(self) -> np.ndarray:
        """Of shape (sources, times, 3)."""
        return _ratio(self.moments, self.amplitudes[:, None]).mT

    def _on_vertices(self) -> "Activity":
        """With the sources that are nearest to the same vertex added together."""
        locations, first = np.unique(self.locations, return_index=True)
        courses = np.add.reduceat(self.by_source(self.courses), first).reshape(
            -1, len(self.evoked.times)
        )
        return self._replace(locations=locations, courses=courses)

    def estimate(self, vector: bool) -> Any:
        merged = self._on_vertices()
        spaces = self.model.forward["src"]
        starts = np.cumsum([0, *(len(space["vertno"]) for space in spaces)])
        groups = np.split(merged.locations, np.searchsorted(merged.locations, starts[1:-1]))
        parts = zip(spaces, groups, starts[:-1], strict=True)
        return _CLASSES[spaces.kind][vector](
            merged.moments if vector else merged.amplitudes,
            [space["vertno"][group - start] for space, group, start in parts],
            tmin=self.evoked.times[0],
            tstep=1 / self.evoked.info["sfreq"],
            subject=spaces[0].get("subject_his_id"),
        )

    def dipoles(self, limits: list[dict | None]) -> list[mne.Dipole]:
        """Their goodness of fit sums to the whitened variance explained, shared by their power."""
        times, gain = self.evoked.times, self.whitener @ self.gain
        data = self.whitener @ self.evoked.get_data(self.model.names)
        explained = 1 - _ratio(np.sum((data - gain @ self.courses) ** 2, 0), np.sum(data**2, 0))
        fields, courses = self.by_source(gain.T), self.by_source(self.courses)
        powers = np.sum(courses * (fields @ fields.mT @ courses), axis=1)
        fits = 100 * explained * _ratio(powers, powers.sum(axis=0))
        parts = zip(self.positions, self.amplitudes, self.orientations, fits, limits, strict=True)
        return [
            mne.Dipole(times, np.tile(position, (len(times), 1)), *rest, conf=conf)
            for position, *rest, conf in parts
        ]

    def residual(self) -> mne.Evoked:
        residual = self.evoked.copy().pick(self.model.names)
        residual.data = subtract_fields(residual, self.gain, self.courses)
        return residual


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator == 0, np.inf, denominator)
