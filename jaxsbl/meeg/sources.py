"""A few dipoles in whitened data, and their likelihood.

The model is Σ = I + A Aᵀ, with the cost log|Σ| + tr(Σ⁻¹ S) of `jaxsbl.fit`. Each column of A is an
*atom*: the field of one source along one of its moments. A source that keeps its orientation has
one atom, and one that rotates has two or three. The sizes change at every step of a search and
are small, so NumPy is quicker here than compiling.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxsbl.meeg.fields import LeadFields

# An orientation whose field has less than this share of the strongest one's power is silent, as
# the radial one is for MEG in a sphere. All that it could fit is the error of the interpolation.
_SILENT = 1e-4


class Sources(NamedTuple):
    locations: np.ndarray
    """The nearest vertex to each."""
    positions: np.ndarray
    """In metres, of shape (sources, 3)."""
    moments: np.ndarray
    """Root mean square moments, of shape (sources, atoms, orientations); 0 for an unused atom."""

    @property
    def size(self) -> int:
        return len(self.locations)

    def take(self, which: np.ndarray | list[int]) -> "Sources":
        return Sources(*(values[which] for values in self))

    def without(self, source: int) -> "Sources":
        return self.take(np.arange(self.size) != source)

    def joined(self, other: "Sources") -> "Sources":
        return Sources(*map(np.concatenate, zip(self, other, strict=True)))


def no_sources(orientations: int) -> Sources:
    return Sources(np.zeros(0, int), np.zeros((0, 3)), np.zeros((0, orientations, orientations)))


class Visible(NamedTuple):
    """Whitened lead fields, in orthonormal form."""

    fields: np.ndarray
    """Of shape (locations, orientations, rank), with zeros for silent orientations."""
    moments: np.ndarray
    """The moment that gives each of those fields."""


def visible(fields: np.ndarray) -> Visible:
    powers, axes = np.linalg.eigh(fields @ fields.mT)
    powers = np.where(powers > _SILENT * powers[:, -1:], powers, np.inf)
    moments = axes.mT / np.sqrt(powers)[..., None]
    return Visible(moments @ fields, moments)


class Scene:
    """Data and lead fields under one whitener. The data is a root of S: S = data dataᵀ."""

    def __init__(self, lead_fields: LeadFields, whitener: np.ndarray, root: np.ndarray) -> None:
        self.lead_fields, self.whitener, self.data = lead_fields, whitener, whitener @ root

    def whiten(self, fields: np.ndarray) -> np.ndarray:
        rows = fields.reshape(-1, fields.shape[-1]) @ self.whitener.T
        return rows.reshape(*fields.shape[:-1], len(self.whitener))

    @cached_property
    def scanned(self) -> Visible:
        return visible(self.whiten(self.lead_fields.scanned_gain))

    @cached_property
    def sensitivity(self) -> np.ndarray:
        """Rows R for which Rᵀ R is the sum of the projectors on the scanned lead fields."""
        fields = self.scanned.fields.reshape(-1, len(self.whitener))
        values, vectors = np.linalg.eigh(fields.T @ fields)
        kept = values > 1e-4 * values[-1]
        return (vectors[:, kept] * np.sqrt(values[kept])).T

    def state(self, sources: Sources) -> "State":
        fields = self.whiten(self.lead_fields.at(sources.locations, sources.positions))
        seen = visible(fields[:, 0])
        # This projects on the orientations that are not silent.
        heard = fields[:, 0] @ seen.fields.mT @ seen.moments
        moments = sources.moments @ heard
        return State(self, sources._replace(moments=moments), heard[:, None] @ fields)


class State:
    """Sources in a scene, with the factors of their Σ."""

    def __init__(self, scene: Scene, sources: Sources, fields: np.ndarray) -> None:
        self.scene, self.sources, self.fields = scene, sources, fields
        self.is_used = sources.moments.any(axis=2)
        self.owners = np.nonzero(self.is_used)[0]
        """The source of each atom."""
        self.atoms = (sources.moments @ fields[:, 0])[self.is_used].T
        self.axes, self.powers, self.paired = self._factor()

    def _factor(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The eigenvectors and eigenvalues of A P Aᵀ, and A P, for the atoms' covariance P = I."""
        axes, strengths, _ = np.linalg.svd(self.atoms, full_matrices=False)
        return axes, strengths**2, self.atoms

    def felt(self, changes: np.ndarray) -> np.ndarray:
        """The part of some changes of the atoms that P cannot make up for."""
        return changes

    def at(self, sources: Sources) -> "State":
        """The same model, for other sources."""
        moved = self.scene.state(sources)
        return moved if type(self) is State else type(self)(self.scene, moved.sources, moved.fields)

    def without(self, source: int) -> "State":
        return State(self.scene, self.sources.without(source), np.delete(self.fields, source, 0))

    def with_data(self, root: np.ndarray) -> "State":
        # A shallow copy keeps the whitened lead fields.
        scene = copy(self.scene)
        scene.data = scene.whitener @ root
        return State(scene, self.sources, self.fields)

    def power_of(self, exponent: float, columns: np.ndarray) -> np.ndarray:
        """Σ to a power, times some columns."""
        change = (1 + self.powers) ** exponent - 1
        return columns + self.axes @ (change[:, None] * (self.axes.T @ columns))

    @cached_property
    def cost(self) -> float:
        return float(np.log1p(self.powers).sum() + np.sum(self.whitened_data**2))

    @cached_property
    def whitened_data(self) -> np.ndarray:
        """Σ^(−1/2) times the data."""
        return self.power_of(-0.5, self.scene.data)

    @cached_property
    def residual(self) -> np.ndarray:
        """The data less the posterior mean of the sources' fields, which is Σ⁻¹ times the data."""
        return self.power_of(-1, self.scene.data)

    @cached_property
    def courses(self) -> np.ndarray:
        """The posterior mean of each atom's time course, times the norm of its field."""
        return (self.paired * np.linalg.norm(self.atoms, axis=0)).T @ self.residual

    @cached_property
    def sensor_atoms(self) -> np.ndarray:
        """The atoms before whitening."""
        fields = self.scene.lead_fields.at(self.sources.locations, self.sources.positions)[:, 0]
        return (self.sources.moments @ fields)[self.is_used].T

    def coherence(self, source: int, others: np.ndarray) -> float:
        """The largest share of a source's time courses that one of some others' explains."""
        own, courses = self.courses[self.owners == source], self.courses[others[self.owners]]
        shares = np.sum((own @ courses.T) ** 2, axis=0) / np.sum(courses**2, axis=1)
        return float(shares.max(initial=0) / np.sum(own**2))


class CorrelatedState(State):
    """Sources whose atoms have the covariance P that fits the data best, so Σ = I + A P Aᵀ."""

    def _factor(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._basis, triangle = np.linalg.qr(self.atoms)
        inside = self._basis.T @ self.scene.data
        ratios, vectors = np.linalg.eigh(inside @ inside.T)
        axes, powers = self._basis @ vectors, np.maximum(ratios - 1, 0)
        return axes, powers, axes * powers @ np.linalg.lstsq(triangle, vectors)[0].T

    def felt(self, changes: np.ndarray) -> np.ndarray:
        return changes - self._basis @ (self._basis.T @ changes)


def gain_of(ratios: np.ndarray | float) -> np.ndarray:
    """The cost saved by an atom along which the data has this ratio to the model's power."""
    ratios = np.maximum(ratios, 1)
    return ratios - 1 - np.log(ratios)
