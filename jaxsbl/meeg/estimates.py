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
    columns: np.ndarray
    """Of the forward model, ascending, with every orientation of each location."""
    courses: np.ndarray
    """In A·m, of shape (columns, times)."""

    @property
    def locations(self) -> np.ndarray:
        return self.columns[:: self.model.orientations] // self.model.orientations

    def by_location(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(len(self.locations), self.model.orientations, rows.shape[1])

    @property
    def moments(self) -> np.ndarray:
        """In head coordinates, of shape (locations, 3, times)."""
        axes = self.by_location(self.model.forward["source_nn"][self.columns])
        return axes.mT @ self.by_location(self.courses)

    @property
    def amplitudes(self) -> np.ndarray:
        """Signed for fixed orientations, and otherwise the moments' lengths."""
        return (
            self.courses if self.model.orientations == 1 else np.linalg.norm(self.moments, axis=1)
        )

    def estimate(self, vector: bool) -> Any:
        spaces = self.model.forward["src"]
        starts = np.cumsum([0, *(len(space["vertno"]) for space in spaces)])
        groups = np.split(self.locations, np.searchsorted(self.locations, starts[1:-1]))
        parts = zip(spaces, groups, starts[:-1], strict=True)
        return _CLASSES[spaces.kind][vector](
            self.moments if vector else self.amplitudes,
            [space["vertno"][group - start] for space, group, start in parts],
            tmin=self.evoked.times[0],
            tstep=1 / self.evoked.info["sfreq"],
            subject=spaces[0].get("subject_his_id"),
        )

    def dipoles(self) -> list[mne.Dipole]:
        """Their goodness of fit sums to the whitened variance explained, shared by their power."""
        model, times = self.model, self.evoked.times
        data = model.whitener @ self.evoked.get_data(model.names)
        gain = model.whitener @ model.gain(self.columns)
        explained = 1 - _ratio(np.sum((data - gain @ self.courses) ** 2, 0), np.sum(data**2, 0))
        fields, courses = self.by_location(gain.T), self.by_location(self.courses)
        powers = np.sum(courses * (fields @ fields.mT @ courses), axis=1)
        fits = 100 * explained * _ratio(powers, powers.sum(axis=0))
        directions = _ratio(self.moments, self.amplitudes[:, None]).mT
        places = model.forward["source_rr"][self.locations]
        return [
            mne.Dipole(times, np.tile(place, (len(times), 1)), *rest)
            for place, *rest in zip(places, self.amplitudes, directions, fits, strict=True)
        ]

    def residual(self) -> mne.Evoked:
        residual = self.evoked.copy().pick(self.model.names)
        residual.data = subtract_fields(residual, self.model.gain(self.columns), self.courses)
        return residual


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator == 0, np.inf, denominator)
