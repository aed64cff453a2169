"""Lead fields at the vertices of a source space and, in a volume, between them.

By reciprocity, a lead field is the electric field that a sensor would induce in the head. Within
one tissue each of its components is therefore a harmonic function of the source's position.
Interpolating with a harmonic kernel uses that, and needs neither the head model nor the sensors.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from jaxsbl.meeg.model import HeadModel

# A vertex inside a cubic grid, and the five shells of vertices around it.
_STENCIL = 57
# The kernel's singularities lie this many times as far away as the stencil's farthest vertex.
_FLATNESS = 2.0
# Every point inside a cubic grid is within √3/2 of its spacing from a vertex.
_REACH = 0.87
# A grid is scanned at about this many of its vertices, since refinement reaches the others.
_SCANNED = 1500
# A source that cannot leave the vertices is tried at this many around its own.
_NEIGHBOURS = 60
# Positions are stored in single precision, so distances this close are equal.
_ALIKE = 1e-3


class _Grid(NamedTuple):
    """A source space whose vertices are evenly spaced in a volume."""

    locations: np.ndarray
    tree: KDTree
    spacing: float
    allowed: np.ndarray
    """The locations that the user has not left out."""
    allowed_tree: KDTree


class _Stencil(NamedTuple):
    """The vertices from which the lead field is interpolated near one of them."""

    radius: float
    """Of the kernel."""
    offsets: np.ndarray
    """From the central vertex, in units of ``radius``, of shape (vertices, 3)."""
    inverse: np.ndarray
    """Of the kernel's matrix."""
    gain: np.ndarray
    """Of shape (vertices, orientations x channels)."""


class LeadFields:
    """The fields of unit dipoles. A *location* is a vertex's index in the forward model."""

    def __init__(self, model: HeadModel) -> None:
        self.model, self.places = model, model.forward["source_rr"].astype(float)
        self.is_free = model.weights.reshape(len(self.places), -1) > 0
        """Which orientations each location may use."""
        self.allowed = np.flatnonzero(self.is_free.any(axis=1))
        self._tree = KDTree(self.places[self.allowed])
        self._grids: list[_Grid] = []
        self._grid_of = np.full(len(self.places), -1)
        self._stencils: dict[int, _Stencil] = {}
        self._find_grids()
        self.scanned = self._thinned()
        """The locations at which to look for a new source."""
        self.scanned_gain = self.at_vertices(self.scanned)

    def is_movable(self, locations: np.ndarray) -> np.ndarray:
        return self._grid_of[locations] >= 0

    def spacings(self, locations: np.ndarray) -> np.ndarray:
        """Of the grid that each is on, or infinity."""
        return np.array([*(grid.spacing for grid in self._grids), np.inf])[self._grid_of[locations]]

    def is_at_boundary(self, locations: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Which sources have left their grid as far as they may."""
        offsets = np.linalg.norm(positions - self.places[locations], axis=1)
        return offsets > (1 - _ALIKE) * _REACH * self.spacings(locations)

    def neighbours(self, location: int) -> np.ndarray:
        return self.allowed[_nearest(self._tree, self.places[location], _NEIGHBOURS)]

    def at_vertices(self, locations: np.ndarray) -> np.ndarray:
        """Of shape (locations, orientations, channels), and 0 for an orientation not allowed."""
        return self._gain(locations) * self.is_free[locations, :, None]

    def at(self, locations: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Fields and their three derivatives, of shape (sources, 4, orientations, channels)."""
        fields = np.zeros((len(locations), 4, *self.scanned_gain.shape[1:]))
        is_movable = self.is_movable(locations)
        fields[~is_movable, 0] = self._gain(locations[~is_movable])
        for source in np.flatnonzero(is_movable):
            stencil = self._stencil(locations[source])
            offset = (positions[source] - self.places[locations[source]]) / stencil.radius
            values = _kernel(offset[None], stencil.offsets)
            squares = np.sum(stencil.offsets**2, axis=1)
            slopes = values**3 * (stencil.offsets.T - np.outer(offset, squares)) / stencil.radius
            weights = np.vstack([values, slopes]) @ stencil.inverse
            fields[source] = (weights @ stencil.gain).reshape(fields.shape[1:])
        return fields * self.is_free[locations, None, :, None]

    def confine(self, location: int, position: np.ndarray) -> tuple[int, np.ndarray]:
        """The nearest allowed vertex of a location's grid, and the position within its reach."""
        grid = self._grids[self._grid_of[location]]
        nearest = grid.allowed[grid.allowed_tree.query(position)[1]]
        offset, reach = position - self.places[nearest], _REACH * grid.spacing
        return nearest, self.places[nearest] + offset * reach / max(np.linalg.norm(offset), reach)

    def _gain(self, locations: np.ndarray) -> np.ndarray:
        gain = self.model.gain(self.model.columns(locations)).T
        return gain.reshape(len(locations), self.model.orientations, gain.shape[1]).astype(float)

    def _find_grids(self) -> None:
        # MNE calls a grid "discrete" if it was made without an MRI, so the type does not tell.
        spaces = self.model.forward["src"]
        axes = self.model.forward["source_nn"].reshape(len(self.places), -1)
        ends = np.cumsum([len(space["vertno"]) for space in spaces])
        for space, locations in zip(spaces, np.split(np.arange(ends[-1]), ends[:-1]), strict=True):
            if space["type"] == "surf" or len(locations) < 8:
                continue
            tree = KDTree(self.places[locations])
            gaps = tree.query(tree.data, [2])[0]
            spacing = float(np.median(gaps))
            is_even = np.mean(abs(gaps - spacing) < _ALIKE * spacing) > 0.9
            if is_even and np.ptp(axes[locations], axis=0).max() < _ALIKE:
                self._grid_of[locations] = len(self._grids)
                allowed = np.intersect1d(locations, self.allowed)
                grid = _Grid(locations, tree, spacing, allowed, KDTree(self.places[allowed]))
                self._grids.append(grid)

    def _thinned(self) -> np.ndarray:
        """Every allowed location off the grids, and one in each cell of a coarser grid on them."""
        kept = [self.allowed[~self.is_movable(self.allowed)]]
        coarseness = max(np.count_nonzero(self.is_movable(self.allowed)) / _SCANNED, 1) ** (1 / 3)
        for grid in self._grids:
            locations = grid.allowed
            if coarseness > 1:
                cells = (self.places[locations] - grid.tree.mins) / (coarseness * grid.spacing)
                order = np.argsort(np.linalg.norm(cells - np.rint(cells), axis=1), kind="stable")
                central = np.unique(np.rint(cells[order]).astype(int), axis=0, return_index=True)[1]
                locations = locations[order[central]]
            kept.append(locations)
        return np.sort(np.concatenate(kept))

    def _stencil(self, location: int) -> _Stencil:
        if location not in self._stencils:
            grid, centre = self._grids[self._grid_of[location]], self.places[location]
            members = grid.locations[_nearest(grid.tree, centre, _STENCIL)]
            offsets = self.places[members] - centre
            radius = _FLATNESS * np.linalg.norm(offsets[-1])
            offsets /= radius
            inverse = np.linalg.pinv(_kernel(offsets, offsets), rtol=1e-12, hermitian=True)
            gain = self._gain(members).reshape(len(members), -1)
            self._stencils[location] = _Stencil(radius, offsets, inverse, gain)
        return self._stencils[location]


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Σ_l |x|^l |y|^l P_l(cos θ), for each pair of points x and y in the unit ball."""
    squares = np.outer(np.sum(first**2, axis=1), np.sum(second**2, axis=1))
    return (1 - 2 * first @ second.T + squares) ** -0.5


def _nearest(tree: KDTree, position: np.ndarray, count: int) -> np.ndarray:
    return np.atleast_1d(tree.query(position, min(count, tree.n))[1])
