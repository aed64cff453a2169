"""A few dipoles in whitened data: their likelihood, where to add one, and how to move them.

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
_MOST_STEPS = 40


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
        self.axes, strengths, _ = np.linalg.svd(self.atoms, full_matrices=False)
        self.powers = strengths**2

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
        return (self.atoms * np.linalg.norm(self.atoms, axis=0)).T @ self.residual

    def coherence(self, source: int, others: np.ndarray) -> float:
        """The largest share of a source's time courses that one of some others' explains."""
        own, courses = self.courses[self.owners == source], self.courses[others[self.owners]]
        shares = np.sum((own @ courses.T) ** 2, axis=0) / np.sum(courses**2, axis=1)
        return float(shares.max(initial=0) / np.sum(own**2))


def gain_of(ratios: np.ndarray | float) -> np.ndarray:
    """The cost saved by an atom along which the data has this ratio to the model's power."""
    ratios = np.maximum(ratios, 1)
    return ratios - 1 - np.log(ratios)


def best_addition(state: State, candidates: Visible, least_ratio: float) -> tuple[int, np.ndarray]:
    """Which candidate lowers the cost most, and its moments.

    With s = Φᵀ Σ⁻¹ Φ and q = Φᵀ Σ⁻¹ S Σ⁻¹ Φ, the best atoms are the eigenvectors of q against s.
    Those after the first are used only if their eigenvalue, the ratio, exceeds ``least_ratio``.
    """
    count, size, rank = candidates.fields.shape
    products = candidates.fields.reshape(-1, rank) @ np.hstack([state.axes, state.residual])
    overlaps, filtered = np.split(products.reshape(count, size, -1), [len(state.powers)], axis=2)
    # The last factor keeps s positive where a candidate repeats a source that is very strong.
    explained = state.powers / (1 + state.powers) * (1 - 1e-12)
    whitener = np.linalg.inv(np.linalg.cholesky(np.eye(size) - overlaps * explained @ overlaps.mT))
    whitened = whitener @ (filtered @ filtered.mT) @ whitener.mT
    # A trace is at least the largest eigenvalue and at most `size` times it, and is far cheaper.
    shortlist = np.argsort(-np.trace(whitened, axis1=1, axis2=2))[: 50 + count // 10]
    ratios, axes = np.linalg.eigh(whitened[shortlist])
    ratios[:, :-1] *= ratios[:, :-1] > least_ratio
    best = np.argmax(gain_of(ratios).sum(axis=1))
    winner, strengths = shortlist[best], np.sqrt(np.maximum(ratios[best] - 1, 0))
    moments = (axes[best] * strengths).T @ whitener[winner] @ candidates.moments[winner]
    return winner, moments


def with_best_source(state: State, least_ratio: float) -> State:
    """With one more source, at the best of the scanned vertices."""
    scene, lead_fields = state.scene, state.scene.lead_fields
    best, moments = best_addition(state, scene.scanned, least_ratio)
    location = lead_fields.scanned[[best]]
    added = Sources(location, lead_fields.places[location], moments[None])
    return scene.state(state.sources.joined(added))


def refit(state: State, least_ratio: float, tol: float) -> State:
    """Adjust every source's atoms and position, until the cost falls by less than ``tol``."""
    for _ in range(_MOST_STEPS):
        before, state = state, _descend(reoriented(state, least_ratio), tol)
        is_settled = np.array_equal(before.is_used, state.is_used) and np.all(
            state.scene.lead_fields.is_movable(state.sources.locations)
        )
        if is_settled or before.cost - state.cost < tol:
            break
    return state


def reoriented(state: State, least_ratio: float) -> State:
    """Give each source in turn its best atoms and, if it cannot move freely, its best vertex."""
    scene, lead_fields = state.scene, state.scene.lead_fields
    for source in range(state.sources.size):
        sources, fields = Sources(*map(np.copy, state.sources)), state.fields.copy()
        location, others = sources.locations[source], state.without(source)
        if lead_fields.is_movable(location):
            candidates = visible(fields[[source], 0])
            sources.moments[source] = best_addition(others, candidates, least_ratio)[1]
        else:
            near = lead_fields.neighbours(location)
            near_fields = scene.whiten(lead_fields.at_vertices(near))
            best, sources.moments[source] = best_addition(others, visible(near_fields), least_ratio)
            sources.locations[source], fields[source, 0] = near[best], near_fields[best]
            sources.positions[source] = lead_fields.places[near[best]]
        state = State(scene, sources, fields)
    is_alive = state.is_used.any(axis=1)
    return State(scene, state.sources.take(is_alive), state.fields[is_alive])


def slopes(state: State) -> tuple[np.ndarray, np.ndarray]:
    """The cost's gradient and Fisher information: in every position, then in every atom's moment."""
    sources, owners, fields = state.sources, state.owners, state.fields
    atoms, size, rank = len(owners), *fields.shape[2:]
    by_position = np.einsum("ao,axor->axr", sources.moments[state.is_used], fields[owners, 1:])
    # Each of these is the derivative d of one atom a, which changes Σ by d aᵀ + a dᵀ.
    changes = np.vstack([by_position.reshape(-1, rank), fields[owners, 0].reshape(-1, rank)])
    changed = np.concatenate([np.arange(atoms).repeat(3), np.arange(atoms).repeat(size)])
    d, a = state.power_of(-0.5, changes.T), state.power_of(-0.5, state.atoms)
    data, across = state.whitened_data, (d.T @ a)[:, changed]
    gradient = 2 * np.sum(d * (a - data @ (data.T @ a))[:, changed], axis=0)
    information = 2 * (d.T @ d * (a.T @ a)[np.ix_(changed, changed)] + across * across.T)

    # The atoms of a source share its position.
    parameters = np.concatenate(
        [(3 * owners[:, None] + np.arange(3)).ravel(), 3 * sources.size + np.arange(atoms * size)]
    )
    tied = np.eye(3 * sources.size + atoms * size)[parameters]
    return gradient @ tied, tied.T @ information @ tied


def _descend(state: State, tol: float) -> State:
    """Fisher scoring, with the damping of Levenberg and Marquardt."""
    damping = 1e-4
    for _ in range(_MOST_STEPS if state.sources.size else 0):
        gradient, information = slopes(state)
        # The components of one vector share a scale, so the path does not depend on the axes.
        sizes = np.repeat([3, state.fields.shape[2]], [state.sources.size, len(state.owners)])
        scales = np.add.reduceat(information.diagonal(), sizes.cumsum() - sizes).repeat(sizes)
        scales = np.where(scales > 0, scales, np.inf) ** -0.5
        information *= np.outer(scales, scales)
        while True:
            damped = information + damping * np.eye(len(scales))
            step = -scales * np.linalg.solve(damped, scales * gradient)
            if -gradient @ step < tol:
                return state
            trial = state.scene.state(_moved(state, step))
            if trial.cost < state.cost:
                break
            damping = max(10 * damping, 1e-3)
        state, saved, damping = trial, state.cost - trial.cost, max(damping / 10, 1e-9)
        if saved < tol:
            break
    return state


def _moved(state: State, step: np.ndarray) -> Sources:
    sources, lead_fields = Sources(*map(np.copy, state.sources)), state.scene.lead_fields
    shifts, turns = np.split(step, [3 * sources.size])
    sources.moments[state.is_used] += turns.reshape(len(state.owners), -1)
    for source in np.flatnonzero(lead_fields.is_movable(sources.locations)):
        sources.locations[source], sources.positions[source] = lead_fields.confine(
            sources.locations[source], sources.positions[source] + shifts.reshape(-1, 3)[source]
        )
    return sources
